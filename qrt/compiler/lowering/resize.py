"""Resizing. Which inputs an output reads is a table, which a run computes if a size is live."""

from __future__ import annotations

import math

import numpy as np

from qrt.cker.nn import resize
from qrt.cker.nn.resize import WEIGHT_BITS, ResizeParams, Sampling
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, I64, Value
from qrt.compiler.kernels.resize import bilinear
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.gather import take_rows
from qrt.compiler.lowering.reductions import positions_up_to
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View
from qrt.graph.extents import is_live

_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # as in `round_half_away`


@lowers(resize.resize_nearest, live=True)
def _nearest(lower: Lowering, params: ResizeParams, x: View) -> View:
    may_spread = lower.isa.prefers_size and not x.is_live
    if may_spread and _repeats(params.rows) and _repeats(params.columns):
        # One copy, with no tensor between the two axes.
        batch, height, width, channels = x.shape
        down, across = params.rows.target // height, params.columns.target // width
        spread = lower.reshape(x, batch, height, 1, width, 1, channels)
        return spread.broadcast_to((batch, height, down, width, across, channels))
    for axis, sampling in (2, params.columns), (1, params.rows):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        source = lower.reshape(x, 1, math.prod(before), x.shape[axis], math.prod(after))
        indices = _nearest_indices(lower, sampling).regrouped(1, sampling.target, 1)
        x = lower.reshape(take_rows(lower, source, indices), *before, sampling.target, *after)
    return x


@lowers(resize.resize_bilinear, resize.fixed_point_resize_bilinear, live=True)
def _bilinear(lower: Lowering, params: ResizeParams, x: View) -> View:
    require(not is_live(x.shape[3:]))
    taps_of = _fixed_point_taps if x.dtype.kind == "i" else _float_taps
    taps = [*taps_of(lower, params.rows), *taps_of(lower, params.columns)]
    result = lower.new(x.dtype, lower.output.shape)
    lower.routine(bilinear, [lower.dense(x), *taps], [result])
    return result


def _is_live(sampling: Sampling) -> bool:
    return is_live((sampling.source, sampling.target))


def _repeats(sampling: Sampling) -> bool:
    """Whether it takes each input equally often."""
    if _is_live(sampling):
        return False
    each = np.arange(sampling.source).repeat(sampling.target // sampling.source)
    return np.array_equal(sampling.nearest, each)


def _nearest_indices(lower: Lowering, sampling: Sampling) -> View:
    if not _is_live(sampling):
        return View.of(sampling.nearest.astype(I32))

    def nearest(k: Kernel, output: Value) -> Value:
        centre = _centre(k, sampling, output)
        return _inside(sampling, centre + _ALMOST_HALF if sampling.align_corners else centre)

    return lower.map(nearest, I32, positions_up_to(sampling.target))


def _float_taps(lower: Lowering, sampling: Sampling) -> list[View]:
    if not _is_live(sampling):
        return _constant_taps(sampling.float_taps)

    def locate(k: Kernel, output: Value) -> Value:
        return _centre(k, sampling, output) - sampling.half_pixel_centers / 2

    positions = lower.map(locate, F32, positions_up_to(sampling.target))
    low = lower.map(lambda k, at: _inside(sampling, at.apply("floor")), I32, positions)
    high = lower.map(lambda k, at: _inside(sampling, at.apply("ceil")), I32, positions)
    return [low, high, lower.map(lambda k, at, low: at - low.astype(F32), F32, positions, low)]


def _fixed_point_taps(lower: Lowering, sampling: Sampling) -> list[View]:
    if not _is_live(sampling):
        return _constant_taps(sampling.fixed_point_taps)
    one = 1 << WEIGHT_BITS

    def locate(k: Kernel, output: Value) -> Value:
        source, target = _spans(k, sampling)
        step = (source * one + (target >> 1)) / target
        return output * step + ((step >> 1) - one // 2 if sampling.half_pixel_centers else 0)

    def weigh(k: Kernel, at: Value, low: Value, high: Value) -> Value:
        return low.equals(high).select(0, (at - low.astype(I64) * one).astype(I32))

    positions = lower.map(locate, I64, positions_up_to(sampling.target, I64))
    low = lower.map(lambda k, at: _inside(sampling, at >> WEIGHT_BITS), I32, positions)
    high = lower.map(lambda k, at: _inside(sampling, -(-at >> WEIGHT_BITS)), I32, positions)
    return [low, high, lower.map(weigh, I32, positions, low, high)]


def _constant_taps(taps: resize.Taps) -> list[View]:
    return [View.of(taps.low.astype(I32)), View.of(taps.high.astype(I32)), View.of(taps.weight)]


# These restate the members of Sampling that have the same names.


def _spans(k: Kernel, sampling: Sampling) -> list[Value]:
    source, target = k.alike(sampling.source, sampling.target)
    corners = (target > 1).astype(I64) if sampling.align_corners else 0
    return [source - corners, target - corners]


def _centre(k: Kernel, sampling: Sampling, output: Value) -> Value:
    source, target = (span.astype(F32) for span in _spans(k, sampling))
    return (output.astype(F32) + sampling.half_pixel_centers / 2) * (source / target)


def _inside(sampling: Sampling, index: Value) -> Value:
    return index.maximum(0).minimum(sampling.source - 1).astype(I32)
