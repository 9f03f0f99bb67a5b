"""Joining arrays along an axis."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away, saturate
from qrt.cker.arithmetic.lookup import every_value
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class ConcatenateParams:
    """The inputs are joined along `axis`, once each is reshaped to its entry in `shapes`.

    An input's table, where it has one, gives its output value for each byte read as unsigned.
    """

    axis: int
    shapes: tuple[tuple[int, ...], ...]
    tables: tuple[np.ndarray | None, ...]


def concatenate(params: ConcatenateParams, *inputs: np.ndarray) -> np.ndarray:
    parts = [
        (x if table is None else table.take(x.view(np.uint8))).reshape(shape)
        for x, shape, table in zip(inputs, params.shapes, params.tables)
    ]
    return np.concatenate(parts, params.axis)


def rescaling_table(
    dtype: np.dtype, scale: float, zero_point: int, output_scale: float, output_zero_point: int
) -> np.ndarray:
    """Concatenation's own change of scale: a float32 product and sum, with ties away from zero."""
    values = every_value(dtype).astype(np.float32)
    factor = np.float32(scale) * (np.float32(1) / np.float32(output_scale))
    steps = round_half_away(values * factor + np.float32(-zero_point) * factor)
    return saturate(np.nan_to_num(steps) + output_zero_point, dtype)
