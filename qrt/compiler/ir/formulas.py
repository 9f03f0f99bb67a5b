"""Functions of an int16 without their tables, each of which would take 128 KB of flash."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic import quantized_activations as activations
from qrt.cker.arithmetic.fixed_point_math import FixedPointSigmoid
from qrt.cker.arithmetic.lookup import Interpolation, LookupParams
from qrt.cker.arithmetic.quantized_activations import InterpolatedSigmoid, Ramp
from qrt.cker.arithmetic.rescale import Rescale
from qrt.compiler.ir import functions, requantize
from qrt.compiler.ir.functions import gather
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I16, I32, U32, Value

_U16 = np.dtype(np.uint16)
_LARGEST_MULTIPLIER = 2**15 - 1  # whose product with an int16 is sure to fit 32 bits, when rounded
_SEGMENT_BITS = 8
_CORRECTION_WIDTHS = np.array([0, 1, 2, 4, 8, 16])  # in bits, so that none straddles two words


class _Int16Word(functions.VectorWord):
    def wide(self, x: Value | int) -> Value | int:
        return x


def evaluate(k: Kernel, params: LookupParams, x: Value) -> Value:
    """What the table has for each lane of int16."""
    formula, wide = params.formula, x.astype(I32)
    if isinstance(formula, Ramp):
        return _ramp(k, formula, wide)
    if isinstance(formula, Interpolation):
        return functions.interpolate(k, formula.knots, wide).astype(I16)
    if isinstance(formula, FixedPointSigmoid):
        return formula(wide, _Int16Word(15)).astype(I16)
    if isinstance(formula, InterpolatedSigmoid) and formula.multiplier <= _LARGEST_MULTIPLIER:
        return _interpolated_sigmoid(k, formula, wide).astype(I16)
    if params.table.dtype.itemsize > I16.itemsize:
        return gather(k, params, params.table, wide & 0xFFFF)
    return _by_segments(k, params, wide & 0xFFFF).astype(params.table.dtype)


def _ramp(k: Kernel, ramp: Ramp, x: Value) -> Value:
    def rescaled(by: Rescale, steps: Value) -> Value:
        return steps if by.real == 1 else requantize.rescale(k, by, steps)

    steps, output = x - ramp.zero_point, ramp.output
    result = rescaled(output.rescale, abs(steps) if ramp.is_even else steps)
    if ramp.below_zero:
        below = rescaled(ramp.below_zero, steps)
        result = (steps < 0).select(-below if ramp.falls_below_zero else below, result)
    return requantize.narrow_for(k, output, result)


def _interpolated_sigmoid(k: Kernel, sigmoid: InterpolatedSigmoid, x: Value) -> Value:
    multiplier, shift, bits = sigmoid.multiplier, sigmoid.shift, sigmoid.bits
    if multiplier % (1 << shift):
        position = (x * multiplier + (1 << shift >> 1)) >> shift
    else:
        position = x * (multiplier >> shift)
    knots = activations.logistic_knots()
    knot, within = abs(position) >> bits, abs(position) & ((1 << bits) - 1)
    segments = np.stack([knots[:-1], np.diff(knots)], axis=1).astype(_U16).view(U32).ravel()
    found = gather(k, InterpolatedSigmoid, segments, knot)
    start, rise = (found & 0xFFFF).view(I32), (found >> 16).view(I32)
    upper = (knot < len(knots) - 1).select((start << bits) + within * rise, sigmoid.past_the_end)
    result = (position >= 0).select(*sigmoid.mirrored(upper))
    return result.clamp(-(2**15), 2**15 - 1)


class _Segments(NamedTuple):
    """Any table, as straight lines and the few bits by which each entry lies above its line."""

    starts: np.ndarray
    rises: np.ndarray  # over a whole segment
    places: np.ndarray  # the first bit of its corrections, a multiple of 32, plus their width
    corrections: np.ndarray


def _segments(table: np.ndarray) -> _Segments:
    rows = table.astype(np.int64).reshape(-1, 1 << _SEGMENT_BITS)
    within = np.arange(rows.shape[1])
    rises = (rows[:, -1] - rows[:, 0]) * len(within) // within[-1]
    above = rows - (np.outer(rises, within) >> _SEGMENT_BITS)
    starts = above.min(1)
    above = (above - starts[:, None]) & 0xFFFF  # Sums are cut to 16 bits in the end.
    widths = _CORRECTION_WIDTHS[np.searchsorted(2**_CORRECTION_WIDTHS, above.max(1), "right")]
    bits = [((row[:, None] >> np.arange(n)) & 1).ravel() for row, n in zip(above, widths)]
    words = np.packbits(np.concatenate([*bits, np.zeros(32, int)]), bitorder="little").view(U32)
    places = (np.cumsum(widths) - widths) * len(within) + widths
    return _Segments(starts.astype(I16), rises.astype(I32), places.astype(I32), words)


def _by_segments(k: Kernel, params: LookupParams, index: Value) -> Value:
    segments = _segments(params.table)
    segment, within = index >> _SEGMENT_BITS, index & ((1 << _SEGMENT_BITS) - 1)

    def look_up(field: str, at: Value) -> Value:
        return gather(k, (params, field), getattr(segments, field), at).astype(I32)

    start, rise, place = (look_up(field, segment) for field in ("starts", "rises", "places"))
    width = place & 31
    bit = place - width + within * width
    correction = (look_up("corrections", bit >> 5) >> (bit & 31)) & ((1 << width) - 1)
    return start + (rise * within >> _SEGMENT_BITS) + correction
