"""Functions of one 8-bit or 16-bit tensor, as tables."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away, saturate
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize, store
from qrt.cker.bands import banded
from qrt.on_demand import dataclass

Function = Callable[[np.ndarray], np.ndarray]

SEGMENT_BITS = 7
_SEGMENTS = 2**16 >> SEGMENT_BITS


@dataclass(frozen=True, eq=False)
class LookupParams:
    table: np.ndarray  # 256 or 65,536 results, indexed by the input's bits read as unsigned
    formula: Function | None = None  # that made the table, where native code can restate it

    @classmethod
    def of(cls, formula: Function, dtype: np.dtype) -> LookupParams:
        return cls(formula(every_value(dtype)).astype(dtype), formula)


@banded
def lookup(params: LookupParams, x: np.ndarray) -> np.ndarray:
    return params.table.take(x.view(f"u{x.itemsize}"))


def every_value(dtype: np.dtype) -> np.ndarray:
    """All the values of an 8-bit or 16-bit type, in a table's order."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def sampled_table(function: Function, source: QuantizeParams, target: QuantizeParams) -> np.ndarray:
    """A table for `lookup`: a real function at every input value, in float32."""
    real = function(dequantize(source, every_value(source.dtype)))
    return store(target, real * (np.float32(1) / target.scale))


def interpolation_table(
    function: Function,
    input_scale: float | np.floating,
    input_zero_point: int,
    output_scale: float | np.floating,
    precision: type[np.floating] = np.float32,
) -> np.ndarray:
    """A table for `interpolate`: the 513 ends of equal segments, from int16 to symmetric int16.

    Each segment's start is moved by half the error at its middle, to share that error out.
    """
    limits = np.array([-(2**15), 2**15 - 1], precision)
    first, last = (limits - input_zero_point) * precision(input_scale)
    lowest, highest = limits * precision(output_scale)
    width = (last - first) / precision(_SEGMENTS)
    steps_per_unit = precision(2**16) / (highest - lowest)

    def steps_at(x: np.ndarray) -> np.ndarray:
        return np.clip(np.nan_to_num(function(x) * steps_per_unit), -(2.0**30), 2.0**30)

    knots = first + np.arange(_SEGMENTS + 1, dtype=precision) * width
    exact = steps_at(knots)
    starts = round_half_away(exact[:-1])
    middles = round_half_away(steps_at(knots[:-1] + width / precision(2)))
    errors = round_half_away((starts + exact[1:]) / 2) - middles
    starts -= round_half_away(errors / 2)
    end = round_half_away(steps_at(np.array([last])))
    return saturate(np.concatenate([starts, end]), np.int16)


def interpolate(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Linear interpolation at int16 values, with ties upwards. Like the result, a slope wraps."""
    x = np.asarray(x, np.int32)
    segment, within = (x >> SEGMENT_BITS) + _SEGMENTS // 2, x & (2**SEGMENT_BITS - 1)
    rise = (np.diff(table).take(segment) * within + 2 ** (SEGMENT_BITS - 1)) >> SEGMENT_BITS
    return (table.take(segment) + rise).astype(np.int16)


@dataclass(frozen=True, eq=False)
class Interpolation:
    knots: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return interpolate(self.knots, x)
