"""Resizing NHWC images. Each output row and column knows beforehand which inputs it reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qrt.cker.arithmetic.fixed_point import round_half_away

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

    def nearest(self) -> np.ndarray:
        rounding = round_half_away if self.align_corners else np.floor
        return self.inside(rounding(self.centres()))

    def float_taps(self) -> Taps:
        position = self.centres() - np.float32(self.half_pixel_centers / 2)
        low, high = self.inside(np.floor(position)), self.inside(np.ceil(position))
        return Taps(low, high, position - low.astype(np.float32))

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
class BilinearParams:
    rows: Taps
    columns: Taps


@dataclass(frozen=True, eq=False)
class NearestParams:
    rows: np.ndarray
    columns: np.ndarray


def resize_nearest(params: NearestParams, x: np.ndarray) -> np.ndarray:
    return x.take(params.columns, axis=2).take(params.rows, axis=1)


def resize_bilinear(params: BilinearParams, x: np.ndarray) -> np.ndarray:
    """For float32, and for uint8, whose bytes depend on this very order of float32 operations."""
    rows, columns = params.rows, params.columns
    down, right = rows.weight[:, None, None], columns.weight[:, None]
    top, bottom = x[:, rows.low] * (1 - down), x[:, rows.high] * down
    blend = top.take(columns.low, axis=2) * (1 - right)
    blend += bottom.take(columns.low, axis=2) * (1 - right)
    blend += top.take(columns.high, axis=2) * right
    blend += bottom.take(columns.high, axis=2) * right
    return blend if x.dtype.kind == "f" else (blend + 0.5).astype(x.dtype)


def fixed_point_resize_bilinear(params: BilinearParams, x: np.ndarray) -> np.ndarray:
    """For int8 and int16: an exact blend, and one rounding with ties away from zero."""
    rows, columns, one = params.rows, params.columns, 1 << WEIGHT_BITS
    down, right = rows.weight[:, None, None], columns.weight[:, None]
    wide = x.astype(np.int32 if x.itemsize == 1 else np.int64)
    across = wide.take(columns.low, 2) * (one - right) + wide.take(columns.high, 2) * right
    blend = across[:, rows.low] * (one - down) + across[:, rows.high] * down
    return ((blend + one * one // 2 - (blend < 0)) >> 2 * WEIGHT_BITS).astype(x.dtype)
