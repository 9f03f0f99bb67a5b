"""Asking for memory before it is needed.

The processor's own prefetcher stops at each page, and is slow to follow several short streams.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import U8, Index, Pointer
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph.extents import capacity

CACHE_LINE = 64  # bytes
_UNCACHED_FROM = 512 << 10  # bytes
_BYTES_AHEAD = 4096
_MOST_LINES_AT_ONCE = 8


class Prefetch(NamedTuple):
    """Operands that a later tile needs. A tile's loop asks for them evenly, while it computes."""

    first: Pointer
    size: int  # in elements

    @classmethod
    def share(cls, first: Pointer, size: int, number: Index, shares: int) -> Prefetch:
        """One of the equal pieces of a range."""
        piece = ceil_div(size, shares)
        return cls(first + number * piece, piece)

    @property
    def is_short(self) -> bool:
        """Whether it is better asked for at once, which keeps its instructions out of the loop."""
        return self.size * self.first.dtype.itemsize <= _MOST_LINES_AT_ONCE * CACHE_LINE

    def emit(self, k: Kernel, iteration: Index, iterations: int) -> None:
        """Into the second-level cache. An address outside any buffer does no harm."""
        if k.isa.prefers_size:  # A microcontroller has no such cache.
            return
        step = ceil_div(self.size * self.first.dtype.itemsize, iterations)
        start = self.first.view(U8) + iteration * step
        k.declare("llvm.prefetch.p0", "void", "ptr, i32, i32, i32")
        for at in range(0, step, CACHE_LINE):
            k.line(f"call void @llvm.prefetch.p0({start + at}, i32 0, i32 2, i32 1)")


def outgrows_cache(k: Kernel, view: View) -> bool:
    """Whether a tensor has left the second-level cache by the time that a step comes to it."""
    return k.windows.get(view.buffer, view.buffer).nbytes >= _UNCACHED_FROM


def _uncached_rows(k: Kernel, views: Iterable[View]) -> list[View]:
    return [x for x in views if x.strides[-1] == 1 and outgrows_cache(k, x)]


def prefetch_tile(
    k: Kernel, views: Iterable[View], corner: Sequence[Index], rows: int, width: int
) -> None:
    """What a tile's epilogue will load and store. It arrives while the sums are being made."""
    uncached = _uncached_rows(k, views)
    for row in k.range(0, rows if uncached else 0):
        for view in uncached:
            Prefetch(k.at(view, corner) + row * view.strides[-2], width).emit(k, 0, 1)


def prefetch_ahead(k: Kernel, views: Iterable[View], corner: Sequence[Index], width: int) -> None:
    """For a loop through rows of [..., row, column], `width` columns at a time."""
    for view in _uncached_rows(k, views):
        ahead, columns = _BYTES_AHEAD // view.buffer.dtype.itemsize, capacity(view.shape[-1])
        if columns < ahead:
            ahead = ceil_div(ahead, columns) * view.strides[-2]
        if ahead and width * view.buffer.dtype.itemsize >= CACHE_LINE:
            Prefetch(k.at(view, corner) + ahead, width).emit(k, 0, 1)
