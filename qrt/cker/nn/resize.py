"""Resizing NHWC images. Each output row and column knows beforehand which inputs it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away
from qrt.cker.bands import Band, in_bands
from qrt.on_demand import dataclass

WEIGHT_BITS = 10


@dataclass(frozen=True)
class Sampling:
    """Where the positions of one output axis lie on the input's. Neither size is zero."""

    source: int
    target: int
    align_corners: bool
    half_pixel_centers: bool

    @property
    def spans(self) -> tuple[int, int]:
        """The lengths that are laid over each other."""
        corners = self.align_corners and self.target > 1
        return self.source - corners, self.target - corners

    def centres(self) -> np.ndarray:
        source, target = np.float32(self.spans[0]), np.float32(self.spans[1])
        positions = np.arange(self.target, dtype=np.float32)
        return (positions + np.float32(self.half_pixel_centers / 2)) * (source / target)

    def inside(self, indices: np.ndarray) -> np.ndarray:
        return np.clip(indices, 0, self.source - 1).astype(np.intp)

    @functools.cached_property
    def nearest(self) -> np.ndarray:
        rounding = round_half_away if self.align_corners else np.floor
        return self.inside(rounding(self.centres()))

    @functools.cached_property
    def float_taps(self) -> Taps:
        position = self.centres() - np.float32(self.half_pixel_centers / 2)
        low, high = self.inside(np.floor(position)), self.inside(np.ceil(position))
        return Taps(low, high, position - low.astype(np.float32))

    @functools.cached_property
    def fixed_point_taps(self) -> Taps:
        source, target = self.spans
        one = 1 << WEIGHT_BITS
        step = (source * one + target // 2) // target
        position = np.arange(self.target, dtype=np.int64) * step
        if self.half_pixel_centers:
            position += step // 2 - one // 2
        low, high = self.inside(position // one), self.inside(-(-position // one))
        return Taps(low, high, np.where(low == high, 0, position - low * one).astype(np.int32))


@dataclass(frozen=True, eq=False)
class Taps:
    """For each output position, two input indices and the weight of the second.

    The weight is a float32, or an int32 with WEIGHT_BITS of fraction. A float weight can leave
    [0, 1] at a border, where both indices are the same.
    """

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class ResizeParams:
    rows: Sampling
    columns: Sampling


def resize_nearest(params: ResizeParams, x: np.ndarray) -> np.ndarray:
    return x.take(params.columns.nearest, axis=2).take(params.rows.nearest, axis=1)


def resize_bilinear(params: ResizeParams, x: np.ndarray) -> np.ndarray:
    """For float32, and for uint8, whose bytes depend on this very order of float32 operations."""
    columns = params.columns.float_taps
    right = columns.weight[:, None]

    def blend(top: np.ndarray, bottom: np.ndarray, down: np.ndarray) -> np.ndarray:
        top, bottom = top * (1 - down), bottom * down
        total = top.take(columns.low, axis=2) * (1 - right)
        total += bottom.take(columns.low, axis=2) * (1 - right)
        total += top.take(columns.high, axis=2) * right
        total += bottom.take(columns.high, axis=2) * right
        return total if x.dtype.kind == "f" else (total + 0.5).astype(x.dtype)

    return _by_rows(blend, params.rows.float_taps, params.columns.target, x)


def fixed_point_resize_bilinear(params: ResizeParams, x: np.ndarray) -> np.ndarray:
    """For int8 and int16: an exact blend, and one rounding with ties away from zero."""
    one, wide = 1 << WEIGHT_BITS, np.int32 if x.itemsize == 1 else np.int64
    columns = params.columns.fixed_point_taps
    right = columns.weight[:, None]

    def blend(top: np.ndarray, bottom: np.ndarray, down: np.ndarray) -> np.ndarray:
        rows = top.astype(wide) * (one - down) + bottom.astype(wide) * down
        total = rows.take(columns.low, 2) * (one - right) + rows.take(columns.high, 2) * right
        return ((total + one * one // 2 - (total < 0)) >> 2 * WEIGHT_BITS).astype(x.dtype)

    return _by_rows(blend, params.rows.fixed_point_taps, params.columns.target, x)


def _by_rows(blend: Callable[..., np.ndarray], rows: Taps, width: int, x: np.ndarray) -> np.ndarray:
    """`blend` takes the input rows above and below some output rows, and the lower's weight."""

    def compute(band: Band) -> np.ndarray:
        images, at = x[band[0]], band[1]
        low, high, weight = rows.low[at], rows.high[at], rows.weight[at]
        return blend(images[:, low], images[:, high], weight[:, None, None])

    row_values = max(x.shape[2], width) * x.shape[3]
    return in_bands(compute, (len(x), len(rows.low)), row_values)
