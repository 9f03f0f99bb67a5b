"""Bilinear resizing: for each output row, blend two input rows, then neighbouring pixels."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from qrt.cker.nn.resize import WEIGHT_BITS
from qrt.compiler.ir import assume, requantize
from qrt.compiler.ir.functions import sign_mask
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, I64, Index, Value, next_power_of_two
from qrt.compiler.memory.views import View
from qrt.compiler.targets.portable import with_sign
from qrt.graph.extents import capacity

_REGISTERS_PER_PIXEL = 4  # the most that one pixel's channels take at once
_LEAST_FACTOR_TO_HOLD = 4
_CYCLES_PER_REGISTER = 4
_TAP_COST = 8  # of loading a pixel's two indices and its weight, in channels


def bilinear(k: Kernel, source: View, *views: View) -> None:
    """The views are the three arrays of the rows' `Taps`, those of the columns', and the target.

    Source and target are NHWC.

    Integer blends are exact, so the two weighted rows are added at once. Float blends keep them
    apart, to add the four products in cker's order: uint8 results depend on that order.
    """
    rows, columns, target = views[:3], views[3:6], views[6]
    assume.dense(source, target, first_axis=2)
    batch, height, width, channels = target.shape
    in_floats = rows[2].dtype == F32
    wide = F32 if in_floats else I32 if source.dtype.itemsize == 1 else I64
    one = 1 if in_floats else 1 << WEIGHT_BITS
    row_size = source.shape[2] * channels
    most_lanes = _REGISTERS_PER_PIXEL * k.isa.lanes
    lanes = min(most_lanes, next_power_of_two(channels))
    weighted_rows = [k.scratch(wide, row_size + most_lanes) for _ in range(2 if in_floats else 1)]
    # Where many outputs lie between two inputs, those stay in registers.
    is_enlarged = capacity(width) >= _LEAST_FACTOR_TO_HOLD * capacity(source.shape[2])
    holds_inputs = is_enlarged and channels <= lanes and not k.isa.prefers_size

    def neighbours(taps: Sequence[View], at: Index) -> tuple[Value, Value, Value]:
        """The two input positions of an output position, and the weight of the second."""
        low, high, weight = (k.at(table, (at,)).load() for table in taps)
        return low.astype(I64), high.astype(I64), weight.astype(wide)

    registers = capacity(row_size + width * (channels + _TAP_COST)) / k.isa.lanes
    for image, y in k.share(batch, height, cycles=registers * _CYCLES_PER_REGISTER):
        above, below, y_weight = neighbours(rows, y)
        for at in k.range(0, row_size, k.isa.lanes):
            top, bottom = (
                with_sign((k.at(source, (image, row)) + at).load(k.isa.lanes), source.dtype)
                for row in (above, below)
            )
            parts = [top.astype(wide) * (one - y_weight), bottom.astype(wide) * y_weight]
            for row, part in zip(weighted_rows, parts if in_floats else [parts[0] + parts[1]]):
                (row + at).store(part)
        held = [k.constant(-1, I64), *[k.constant(0, wide, lanes)] * 2 * len(weighted_rows)]
        for x in k.range(0, width, 1, held if holds_inputs else None):
            left, right, x_weight = neighbours(columns, x)
            weights = [weight for weight in (one - x_weight, x_weight) for _ in weighted_rows]
            for at in k.cover(channels, lanes):
                starts = (column * channels + at for column in (left, right))
                inputs = ((row + start).load(lanes) for start in starts for row in weighted_rows)
                if holds_inputs:  # The sum of the two columns tells a pair of neighbours.
                    with k.when(held[0].differs(left + right), held):
                        held[:] = [left + right, *inputs]
                first, *rest = map(operator.mul, held[1:] if holds_inputs else inputs, weights)
                result = k.at(target, (image, y, x, at))
                rounded = _rounded(k, sum(rest, first), source.dtype)
                result.store(with_sign(rounded, result.dtype), min(lanes, channels))


def _rounded(k: Kernel, blend: Value, dtype: np.dtype) -> Value:
    """A blend as the output's type, with ties away from zero."""
    if dtype == F32:
        return blend
    if blend.dtype == F32:  # of uint8 values, so it is not negative and the cast rounds it down
        rounded = blend + 0.5
    else:
        fraction_bits = 2 * WEIGHT_BITS
        rounded = (blend + 2 ** (fraction_bits - 1) + sign_mask(blend)) >> fraction_bits
    return requantize.saturate(k, rounded.astype(I32), dtype)
