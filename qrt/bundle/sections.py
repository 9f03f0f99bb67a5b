"""Several sections of bytes as one: their number, their sizes, and then each, aligned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qrt.bundle.spaces import aligned, allocate

Pieces = list[Any]
"""Buffers whose bytes follow one another. They are not joined, since weights are large."""

_WORD = np.dtype("<i8")


def joined(sections: Sequence[Pieces]) -> Pieces:
    sizes = np.array([len(sections), *map(size_of, sections)], _WORD)
    return [piece for section in ([sizes.tobytes()], *sections) for piece in padded(section)]


def split(content: np.ndarray) -> list[np.ndarray]:
    """Views of the sections, from the bytes that `joined` gave."""
    (count,) = content[: _WORD.itemsize].view(_WORD).tolist()
    table_bytes = (1 + count) * _WORD.itemsize
    sections, start = [], aligned(table_bytes)
    for size in content[:table_bytes].view(_WORD)[1:].tolist():
        sections.append(content[start : start + size])
        start += aligned(size)
    return sections


def padded(pieces: Pieces) -> Pieces:
    size = size_of(pieces)
    return [*pieces, bytes(aligned(size) - size)]


def concatenated(pieces: Pieces) -> np.ndarray:
    """Aligned, and with slack."""
    content = allocate(size_of(pieces))
    return np.concatenate([content[:0], *(np.frombuffer(x, np.uint8) for x in pieces)], out=content)


def size_of(pieces: Sequence[Any]) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces)
