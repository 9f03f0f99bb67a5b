"""The kinds of memory that a step can name, and what all of them promise a kernel."""

from __future__ import annotations

import contextlib
import enum
import math
import mmap
import os
import sys
from typing import BinaryIO

import numpy as np

from qrt.mapping import map_file

ALIGNMENT = 64
SLACK = 256
"""A kernel may read this many bytes past a buffer, so that its last load is a whole vector.
It never writes there. Every space has slack but MODEL."""

_MAPPED_FROM = 1 << 18  # bytes; a process may have only so many mappings


class Space(str, enum.Enum):
    ARENA = "arena"  # tensors of one run, which share bytes if they are never needed together
    CONSTANT = "constant"  # tables and packed weights
    MODEL = "model"  # constants that stay where the file has them, so reads must be exact
    STATE = "state"  # what a model keeps from run to run
    EXTERNAL = "external"  # what the caller writes or reads: inputs, extents and the status


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start a cache line, with slack behind them."""
    block = np.zeros(nbytes + ALIGNMENT + SLACK, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


def reserve(nbytes: int) -> np.ndarray:
    """As `allocate`, for memory of which little may be used. Only touched pages become resident.

    NumPy asks for huge pages, or clears memory that was in use.
    """
    if nbytes < _MAPPED_FROM:
        return allocate(nbytes)
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, nbytes + SLACK)
        else:
            pages = mmap.mmap(-1, nbytes + SLACK, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no room for {nbytes:,} bytes") from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel has no huge pages.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that native code can read in place, unless it holds Python objects."""
    if dtype.hasobject:
        return np.zeros(shape, dtype)
    return allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def read_or_map(file: BinaryIO) -> memoryview:
    """All of a file, from the start of a cache line. Processes share the pages of a large one."""
    size = os.fstat(file.fileno()).st_size
    if size >= _MAPPED_FROM:
        return memoryview(map_file(file))
    file.seek(0)
    file.readinto(content := allocate(size).data)  # type: ignore[attr-defined]
    return content


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return nbytes + -nbytes % alignment
