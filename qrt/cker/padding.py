"""Kernels that surround an array with other values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

Widths = tuple[tuple[int, int], ...]
"""For each axis, how many values come before and after."""


@dataclass(frozen=True, eq=False)
class PadParams:
    widths: Widths
    value: np.ndarray  # of rank 0, in the input's type


def padded_shape(shape: tuple[int, ...], widths: Widths) -> tuple[int, ...]:
    return tuple(before + size + after for size, (before, after) in zip(shape, widths))


def pad(params: PadParams, x: np.ndarray) -> np.ndarray:
    padded = np.full(padded_shape(x.shape, params.widths), params.value)
    inside = (slice(before, before + size) for size, (before, _) in zip(x.shape, params.widths))
    padded[(*inside, ...)] = x
    return padded
