"""The distribution of a tensor's values, and the integer grid that serves it best."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from qrt.graph import Quantization

# A bin is a float32's sign, exponent and first six bits of mantissa. So bins are about 1% wide at
# every magnitude, and need no range to be known beforehand.
_DROPPED_BITS = 17
_BINS = 2 ** (32 - _DROPPED_BITS)
_CENTRES = (np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view("f4")

_CLIPS = np.geomspace(1, 0.1, 48)  # the shares of each end of a range that are tried
# Rounding errors average out in the next layer's sums. Clipping errors all point one way, and fall
# on the strongest features, so they count this many times.
_CLIPPING_WEIGHT = 4
_RECORDS = 5
_INT16_HEADROOM = 2.0  # costs one of 16 bits, and spares larger inputs from clipping
_SMALLEST_SCALE = 1e-12  # the product of three such scales is still a normal float32


class Noise(NamedTuple):
    """Sums of squares."""

    signal: float
    rounding: float
    clipping: float


class Histogram:
    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.float32)
        self.low = self.high = 0.0  # a range always holds zero
        # The most extreme of the runs' negated minima and of their maxima, in rising order.
        self._records = np.empty((2, 0))

    @classmethod
    def of(cls, values: np.ndarray) -> Histogram:
        histogram = cls()
        histogram.add(values)
        return histogram

    def add(self, values: np.ndarray) -> None:
        bins = values.ravel().view(np.uint32) >> _DROPPED_BITS
        self.counts += np.bincount(bins, minlength=_BINS)
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        self.low = min(self.low, low)
        self.high = math.inf if math.isnan(high) else max(self.high, high)
        self._add_records(np.array([[-low], [high]]))

    def bound(self, ends: np.ndarray) -> None:
        """Take in values that are known to be the ends of the range."""
        self.low, self.high = min(self.low, float(ends.min())), max(self.high, float(ends.max()))
        self._records = np.empty((2, 0))

    def merge(self, other: Histogram) -> None:
        self.counts += other.counts
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self._add_records(other._records)

    def share_in(self, low: float, high: float) -> float:
        inside = self.counts[(low < _CENTRES) & (high > _CENTRES)]
        return float(inside.sum() / (self.counts.sum() or 1))

    def grid(self, type: str, *, may_clip: bool) -> Quantization:
        """With `may_clip`, the range that has the least squared error. Else one for all values."""
        if type == "int16":
            return spanning(self.low * _INT16_HEADROOM, self.high * _INT16_HEADROOM, type)
        if not may_clip:
            return spanning(*self._likely_range(), type)
        values, counts = self._occupied()

        def errors(lows: np.ndarray | float, highs: np.ndarray | float) -> np.ndarray:
            ends = np.reshape(lows, (-1, 1)), np.reshape(highs, (-1, 1))
            rounding, clipping = _squared_errors(values, *ends, 255)
            return (rounding + _CLIPPING_WEIGHT * clipping) @ counts

        low, high = self.low, self.high
        for _ in range(2):  # the two ends hardly depend on each other
            high = self.high * _CLIPS[errors(low, self.high * _CLIPS).argmin()]
            low = self.low * _CLIPS[errors(self.low * _CLIPS, high).argmin()]
        return spanning(low, high, type)

    def noise(self, grid: Quantization, type: str) -> Noise:
        values, counts = self._occupied()
        ends = np.iinfo(type)
        low, high = ((end - grid.zero_point) * grid.scale for end in (ends.min, ends.max))
        errors = _squared_errors(values, low, high, ends.max - ends.min)
        return Noise(*(float(squares @ counts) for squares in (values**2, *errors)))

    def _add_records(self, records: np.ndarray) -> None:
        self._records = np.sort(np.hstack([self._records, records]))[:, -_RECORDS:]

    def _likely_range(self) -> tuple[float, float]:
        """With room for the next record. At a hard bound all records are equal, so that is none.

        In an exponential tail, a new record beats the last by half the span of the top five.
        """
        below, above = np.ptp(self._records, axis=1) / 2 if self._records.size else (0, 0)
        return self.low - below, self.high + above

    def _occupied(self) -> tuple[np.ndarray, np.ndarray]:
        bins = np.flatnonzero(self.counts)
        values = _CENTRES[bins].astype(float).clip(self.low, self.high)
        return values, self.counts[bins].astype(float)


def _squared_errors(
    values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """From rounding and from clipping. Zero is on every grid, so values near it err less."""
    rounding = np.minimum(values**2, ((high - low) / steps) ** 2 / 12)
    return rounding, (values - np.clip(values, low, high)) ** 2


def spanning(low: float, high: float, type: str) -> Quantization:
    """The grid for a range that holds zero. int16 is symmetric."""
    if low == high:  # nothing but zeros was seen
        low, high = -1.0, 1.0
    ends = np.iinfo(type)
    if type == "int16":
        return per_tensor(max(-low, high) / ends.max, 0)
    scale = (high - low) / (ends.max - ends.min)
    return per_tensor(scale, ends.min + round(-low / scale))


def fixed_grid(low: float, high: float, type: str) -> Quantization:
    """For an operator's `output_range`. As in TFLite's specification, it stops a step short."""
    if type == "int16":
        return per_tensor(max(-low, high) / 2**15, 0)
    return per_tensor((high - low) / 2**8, np.iinfo(type).min - round(2**8 * low / (high - low)))


def per_tensor(scale: float, zero_point: int) -> Quantization:
    scales = np.array([max(scale, _SMALLEST_SCALE)], np.float32)
    return Quantization(scales, np.array([zero_point], np.int64))
