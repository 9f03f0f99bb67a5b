"""How far a result may lie over a source that nothing reads afterwards."""

from __future__ import annotations

from typing import NamedTuple

from qrt.compiler.memory.views import View


class Sweep(NamedTuple):
    """An Op's promise to go through its pixels in row-major order.

    Pixels are the places along all the axes of its result but the last. Once it stores to pixel p,
    it loads nothing more for the pixels before p - `lag`, in its main loop or in its epilogue.
    """

    source: View  # the lowest element that it loads for each pixel, in any shape of that size
    lag: int  # one less than a tile's pixels, or than the pixels of a tall tile's rows
    # Whether it sweeps once for each group of channels, and then needs only those of its source.
    by_channels: bool = False
