"""Kernels that move no data: of a contiguous array, each returns strided views."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qrt.on_demand import dataclass


def identity(x: np.ndarray) -> np.ndarray:
    return x


@dataclass(frozen=True, eq=False)
class TransposeParams:
    shape: tuple[int, ...]  # the input's, with any axis split into several
    permutation: tuple[int, ...]


def transpose(params: TransposeParams, x: np.ndarray) -> np.ndarray:
    return x.reshape(params.shape).transpose(params.permutation)


class Span(NamedTuple):
    """Of one axis: `length` elements, from `start`, a `step` apart."""

    start: int
    length: int
    step: int = 1

    def as_slice(self) -> slice:
        stop = self.start + self.length * self.step
        return slice(self.start, None if stop < 0 else stop, self.step) if self.length else slice(0)


@dataclass(frozen=True, eq=False)
class SliceParams:
    pieces: tuple[tuple[Span, ...], ...]  # for each output, the spans of its leading axes


def slices(params: SliceParams, x: np.ndarray) -> list[np.ndarray]:
    return [part(x, map(Span.as_slice, piece)) for piece in params.pieces]


def part(x: np.ndarray, piece: Iterable[slice]) -> np.ndarray:
    """A view even at rank 0, where a subscript would give a scalar."""
    return x[tuple(piece)] if x.ndim else x


@dataclass(frozen=True, eq=False)
class BroadcastParams:
    shape: tuple[int, ...]  # the input's, with a 1 wherever it is repeated
    target: tuple[int, ...]


def broadcast(params: BroadcastParams, x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x.reshape(params.shape), params.target)
