"""cker's double rounding to a byte, as one float32 multiply-add with no conversion on either side.

From 2^23 to 2^24 a float32 counts in ones, and so do its bits. A sum that starts at the bits of
such a float, `origin`, thus ends as the float origin + x. A result in that range is rounded to an
integer, which its low bits hold:

    round((origin + x) * scale + addend)

The reference's levels, for x >= 0, are those of a line whose slope has 31 bits. But only the sums
at which the level steps up matter. With at most 255 of those, nearly always a float32 next to the
slope has a window of offsets that steps at the same sums. The addend is an integer, so the offset
is the fraction of origin * scale, and the origin is chosen to bring that into the window. Beyond
the steps the result only has to be monotonic, which a positive float is in its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.fixed_point import multiply_by_quantized_multiplier
from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.requantize import Columns, shows_negatives
from qrt.compiler.ir.values import F32, F64, I16, I32, I64, U8, Value
from qrt.compiler.targets.portable import sign_offset

_REACH = 2**22  # on either side of the middle, within which a float32 counts in ones
_MIDDLE = 3 * _REACH
_MIDDLE_BITS = int(F32.type(_MIDDLE).view(I32))  # whose low word is zero
_INFINITY_BITS = int(F32.type(np.inf).view(I32))
_MOST_RIGHT_SHIFT = 22  # up to which the search is exact in float64
_NEIGHBOURS = (0, -1, 1, -2, 2)  # the float32s to try, counted from the one nearest the slope
_CHANNELS_AT_ONCE = 48  # Larger arrays would each take fresh pages from the system.
_CONVERGENTS = 24  # Each at least halves the error of the one before.


class FmaRescale(NamedTuple):
    """Each array has a number for each channel, or one for all. Results are stored as uint8."""

    stage: OutputStage
    start: np.ndarray  # to add to each sum: the bits of its origin
    scale: np.ndarray
    addend: np.ndarray
    fits_words: bool  # whether every result is its own low 16 bits, even before the clamp

    @classmethod
    def of(cls, stage: OutputStage, lowest: np.ndarray, highest: np.ndarray) -> FmaRescale | None:
        """For sums from `lowest` to `highest` in each channel. None unless it is exact for all.

        An array that is shorter than another repeats.
        """
        rescale, top = stage.rescale, stage.high - stage.zero_point
        is_to_bytes = stage.dtype.itemsize == 1 and rescale.rounding is Rounding.DOUBLE
        if not is_to_bytes or shows_negatives(stage) or top < 0 or rescale.multiplier.min() < 0:
            return None
        if rescale.multiplier.size == 1:
            lowest, highest = lowest.min(), highest.max()
        channels = math.lcm(lowest.size, rescale.multiplier.size)
        multiplier, right, *ends = (
            np.resize(x.astype(I64), channels)
            for x in (rescale.multiplier, -rescale.shift, lowest, highest)
        )
        sums = np.array(ends)
        if (np.abs(sums) * 2.0 ** np.maximum(-right, 0)).max() >= 2**31:  # The reference wraps.
            return None
        levels = multiply_by_quantized_multiplier(sums, multiplier, -right).clip(0, top)
        if (lines := _lines(multiplier, right, levels)) is None:
            return None
        origin, scale, addend = lines
        # A dead channel's bias may be huge, and must not make its sums a NaN.
        start = origin.astype(F32).view(I32) - np.where(scale == 0, sums[0], 0)
        bits = start + sums
        if bits.min() <= 0 or bits.max() >= _INFINITY_BITS:
            return None
        at_ends = bits.astype(I32).view(F32) * scale + addend
        zero = stage.zero_point + sign_offset(stage.dtype, U8)
        rounded = np.rint(at_ends + zero) - zero  # A tie goes to the even stored value.
        if at_ends.min() <= -_REACH or not np.array_equal(rounded.clip(0, top), levels):
            return None
        fits_words = bool(np.abs(at_ends + zero).max() < np.iinfo(I16).max)
        addend += _MIDDLE + zero
        if not np.array_equal(addend.astype(F32), addend):  # as with a slope of 2 or more
            return None
        return cls(stage, start.astype(I32), scale.astype(F32), addend.astype(F32), fits_words)

    def rescaler(self, columns: Columns) -> Callable[[Value], Value]:
        """Of sums that include `start`. Its results are for `narrow`."""
        scale, addend = columns[self.scale], columns[self.addend]
        return lambda sums: sums.view(F32).apply("fma", scale, addend).view(I32)

    def narrow(self, k: Kernel, results: Value) -> Value:
        offset = sign_offset(self.stage.dtype, U8)
        low, high = Loaded(self.stage.low + offset), Loaded(self.stage.high + offset)
        if self.fits_words:
            return k.isa.saturate_low_words(results).clamp(low, high)
        return k.isa.narrow_to_bytes(results - _MIDDLE_BITS, 0, low, high)


def _lines(multiplier: np.ndarray, right: np.ndarray, levels: np.ndarray) -> np.ndarray | None:
    """The channels' origins, scales and addends. `levels` has their least and their most."""
    # A dead channel has one level, which a scale of zero gives.
    lines = np.array(np.broadcast_arrays(_MIDDLE, 0, levels[0]), F64)
    pending = np.flatnonzero(levels[0] < levels[1])
    if right[pending].max(initial=0) > _MOST_RIGHT_SHIFT:
        return None
    for neighbour in _NEIGHBOURS:
        if pending.size:
            own = multiplier[pending], right[pending], levels[:, pending]
            lines[:, pending], is_exact = _fit(*own, neighbour)
            pending = pending[~is_exact]
    return None if pending.size else lines


def _fit(
    multiplier: np.ndarray, right: np.ndarray, levels: np.ndarray, neighbour: int
) -> tuple[np.ndarray, np.ndarray]:
    """A line for each channel with this float32 as its scale, and whether it has the right steps.

    No float64 here is rounded, but for a quotient that is too far from an integer to cross one.
    """
    slope = multiplier * 2.0 ** (-31 - right)
    scale = (slope.astype(F32).view(I32) + neighbour).view(F32).astype(F64)
    halves = 0.5 + np.where(right > 0, 2.0 ** (-1 - right), 0)  # that the two roundings add
    by_channel = np.array([slope, halves, scale, levels[0] + 1, levels[1]])[..., None]
    starts = range(0, len(slope), _CHANNELS_AT_ONCE)
    windows = [_window(*by_channel[:, at : at + _CHANNELS_AT_ONCE]) for at in starts]
    least, most = np.concatenate(windows, axis=1)
    # It is rounded to the nearest, and the window is open, so no step is a tie.
    offset, tolerance = (least + most - 1) / 2, (most - least) / 2
    origin = _MIDDLE + _multiple_near(scale, offset - _MIDDLE * scale % 1, tolerance)
    is_in_reach = np.abs(origin - _MIDDLE) + levels[1] / slope + 1 < _REACH
    addend = np.rint(offset - origin * scale)
    is_in_window = np.abs(origin * scale + addend - offset) < tolerance
    return np.array([origin, scale, addend]), is_in_reach & is_in_window


def _window(
    slope: np.ndarray, halves: np.ndarray, scale: np.ndarray, first: np.ndarray, last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The offsets at which a line, rounded down, steps to each of these levels where it must."""
    levels = np.arange(first.min(), last.max() + 1)
    if first.max() > levels[0] or last.min() < levels[-1]:
        levels = np.maximum(np.minimum(levels, last), first)
    steps = levels - halves
    np.ceil(np.divide(steps, slope, out=steps), out=steps)  # the least sum of each level
    # With this offset it just reaches the level there. With `scale` more, it would one sum sooner.
    needed = np.subtract(levels, np.multiply(steps, scale, out=steps), out=steps)
    return needed.max(1), needed.min(1) + scale[:, 0]


def _multiple_near(scale: np.ndarray, target: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """A small integer whose product with `scale` is within `tolerance` of `target`, modulo one.

    The denominators of the scale's continued fraction move the product by less and less, and each
    takes what it can of the miss that is left. The caller checks whether that was enough.
    """
    multiple, miss = np.zeros_like(scale), target - np.rint(target)
    before = np.array([np.zeros_like(scale), np.ones_like(scale)])
    convergent = np.array([np.ones_like(scale), scale])  # a multiple, and its product modulo one
    for _ in range(_CONVERGENTS):
        is_open = (abs(miss) >= tolerance) & (tolerance > 0) & (convergent[1] != 0)
        if not is_open.any():
            break
        error = np.where(is_open, convergent[1], np.inf)
        count = np.rint(miss / error)
        multiple += count * convergent[0]
        miss -= count * convergent[1]
        before, convergent = convergent, before - np.rint(before[1] / error) * convergent
    return multiple
