"""Bilinear resizing: for each output row, blend two input rows, then neighbouring pixels."""

from __future__ import annotations

import numpy as np

from qrt.cker.nn.resize import WEIGHT_BITS, BilinearParams, Taps
from qrt.jit.ir import requantize
from qrt.jit.ir.builder import F32, I32, I64, Index, Value, next_power_of_two
from qrt.jit.ir.kernel import Kernel
from qrt.jit.targets.portable import with_sign
from qrt.plan.memory import View


def bilinear(params: BilinearParams, k: Kernel, source: View, target: View) -> None:
    """Both are dense. Float weights keep cker's order of operations, on which uint8 depends."""
    batch, height, width, channels = target.shape
    in_floats = params.rows.weight.dtype == F32
    wide = F32 if in_floats else I32 if source.dtype.itemsize == 1 else I64
    one = 1 if in_floats else 1 << WEIGHT_BITS
    run = source.shape[2] * channels
    lanes = min(4 * k.isa.lanes, next_power_of_two(channels))
    blends = [k.scratch(wide, run + 4 * k.isa.lanes) for _ in range(2 if in_floats else 1)]

    def tap(taps: Taps, at: Index) -> tuple[Value, Value, Value]:
        low, high = ((k.table(table.astype(I64)) + at).load() for table in (taps.low, taps.high))
        return low, high, (k.table(taps.weight.astype(wide)) + at).load()

    cycles = (run + width * (channels + 8)) * 4 / k.isa.lanes
    for image, y in k.share(batch, height, cycles=cycles):
        above, below, down = tap(params.rows, y)
        for at in k.range(0, run, k.isa.lanes):
            top, bottom = (
                with_sign((k.at(source, (image, row)) + at).load(k.isa.lanes), source.dtype)
                for row in (above, below)
            )
            parts = [top.astype(wide) * (one - down), bottom.astype(wide) * down]
            for blend, part in zip(blends, parts if in_floats else [parts[0] + parts[1]]):
                (blend + at).store(part)
        for x in k.range(0, width):
            left, right, across = tap(params.columns, x)
            for at in k.cover(channels, lanes):
                first, *rest = (
                    (blend + (column * channels + at)).load(lanes) * weight
                    for column, weight in ((left, one - across), (right, across))
                    for blend in blends
                )
                result = k.at(target, (image, y, x, at))
                rounded = _rounded(k, sum(rest, first), source.dtype)
                result.store(with_sign(rounded, result.dtype), min(lanes, channels))


def _rounded(k: Kernel, blend: Value, dtype: np.dtype) -> Value:
    if dtype == F32:
        return blend
    if blend.dtype == F32:
        whole = blend + 0.5
    else:
        is_negative = blend >> 8 * blend.dtype.itemsize - 1
        whole = (blend + 2 ** (2 * WEIGHT_BITS - 1) + is_negative) >> 2 * WEIGHT_BITS
    return requantize.saturate(k, whole.astype(I32), dtype)
