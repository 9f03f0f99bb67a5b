"""Kernels that surround an array with other values."""

from __future__ import annotations

import numpy as np

from qrt.cker.tensor import views
from qrt.on_demand import dataclass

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
    views.part(padded, inside)[...] = x
    return padded


@dataclass(frozen=True, eq=False)
class SpreadParams:
    widths: Widths  # a negative width crops
    dilations: tuple[int, ...]  # the distance between neighbours, so 1 leaves no gap

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        spans = (size and (size - 1) * step + 1 for size, step in zip(shape, self.dilations))
        return padded_shape(tuple(spans), self.widths)


def spread(params: SpreadParams, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Put `value` between and around the values of x."""
    result = np.full(params.output_shape(x.shape), value.reshape(()))
    kept, places = [], []
    for size, extent, (before, _), step in zip(
        x.shape, result.shape, params.widths, params.dilations
    ):
        first = max(0, -(before // step))
        stop = max(first, min(size, -((before - extent) // step)))
        kept.append(slice(first, stop))
        places.append(slice(before + first * step, before + stop * step, step))
    views.part(result, places)[...] = views.part(x, kept)
    return result


@dataclass(frozen=True, eq=False)
class MirrorPadParams:
    widths: Widths
    repeat_edge: bool


def mirror_pad(params: MirrorPadParams, x: np.ndarray) -> np.ndarray:
    if not any(map(any, params.widths)):
        return x
    return np.pad(x, params.widths, "symmetric" if params.repeat_edge else "reflect")


@dataclass(frozen=True, eq=False)
class SpaceToBatchParams:
    padding: PadParams
    blocks: views.TransposeParams


def space_to_batch(params: SpaceToBatchParams, x: np.ndarray) -> np.ndarray:
    return views.transpose(params.blocks, pad(params.padding, x))


@dataclass(frozen=True, eq=False)
class BatchToSpaceParams:
    blocks: views.TransposeParams
    uncropped: tuple[int, ...]
    crop: tuple[slice, ...]


def batch_to_space(params: BatchToSpaceParams, x: np.ndarray) -> np.ndarray:
    return views.transpose(params.blocks, x).reshape(params.uncropped)[params.crop]
