"""Map files that only qrt writes. A mapping of any other could change, or end the process."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_CHUNK_BYTES = 4 << 20


class FileMapping(mmap.mmap):
    """Its pages can be dropped, since the file gives them back."""


def map_file(file: BinaryIO) -> FileMapping:
    """All of it, to read. The mapping outlives the file's name, and holds no file descriptor."""
    if sys.platform == "win32":  # It holds a handle, of which a process may have millions.
        return FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Python would keep a copy of the descriptor. So it maps no file, and the file is put there.
    size = os.fstat(file.fileno()).st_size
    mapping = FileMapping(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _system_mmap()(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping


def release_pages(content: memoryview) -> None:
    """A run reads packed weights, so a mapped model need not stay resident."""
    if isinstance(content.obj, FileMapping) and hasattr(mmap, "MADV_DONTNEED"):
        content.obj.madvise(mmap.MADV_DONTNEED)


def release_pages_behind(array: np.ndarray) -> None:
    """Those of the whole mapping that it is a view of, if any."""
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, memoryview):
        release_pages(base)


def release_heap() -> None:
    """glibc keeps freed memory that lies between live blocks, as packed weights leave it."""
    if sys.platform == "linux" and hasattr(system := ctypes.CDLL(None), "malloc_trim"):
        system.malloc_trim(ctypes.c_size_t(0))


def chunks(content: memoryview) -> Iterator[memoryview]:
    """For one pass over it, during which a mapping has few pages resident."""
    for start in range(0, len(content), _CHUNK_BYTES):
        yield content[start : start + _CHUNK_BYTES]
        release_pages(content)


@functools.cache
def _system_mmap() -> Callable[..., int]:
    system, flags = ctypes.CDLL(None, use_errno=True), [ctypes.c_int] * 3
    function = getattr(system, "mmap64", system.mmap)  # whose offset has 64 bits everywhere
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *flags, ctypes.c_int64]
    function.restype = ctypes.c_void_p
    return function
