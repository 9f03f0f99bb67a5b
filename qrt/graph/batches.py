"""The one rule for when the arrays given to a model hold several samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrt.graph import Shape, Tensor


class Batch(NamedTuple):
    """The inputs at `positions` have a row for each sample. Any other goes with every sample."""

    positions: tuple[int, ...]
    size: int

    def sample(self, arrays: Sequence[np.ndarray], n: int) -> list[np.ndarray]:
        return [x[n : n + 1] if at in self.positions else x for at, x in enumerate(arrays)]

    def sample_shapes(self, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return tuple((1, *x[1:]) if at in self.positions else x for at, x in enumerate(shapes))


def is_for_one_sample(tensor: Tensor) -> bool:
    """A file stores a free batch dimension as 1 too."""
    return tensor.shape[:1] == (1,)


def without_batch_axis(tensor: Tensor) -> Shape:
    """Its declared shape, with -1 where a size is free."""
    declared = tensor.shape_signature or tensor.shape
    return declared[1:] if len(declared) > 1 and is_for_one_sample(tensor) else declared


def find_batch(
    shapes: Sequence[Shape], tensors: Sequence[Tensor], *, may_be_length: bool = True
) -> Batch | None:
    """None for one sample, and for inputs that differ in rows, which only the model can judge.

    A lone dimension of 1 is as often a placeholder for a length as it is a batch, so such inputs
    make no batch by themselves, unless the caller has ruled a length out.
    """
    positions = tuple(
        at
        for at, (shape, tensor) in enumerate(zip(shapes, tensors))
        if is_for_one_sample(tensor) and len(shape) == len(tensor.shape) and shape[0] > 1
    )
    sizes = {shapes[at][0] for at in positions}
    if len(sizes) != 1 or (may_be_length and all(len(shapes[at]) == 1 for at in positions)):
        return None
    return Batch(positions, sizes.pop())


def split(arrays: Sequence[np.ndarray], tensors: Sequence[Tensor]) -> list[list[np.ndarray]]:
    """The inputs of each sample, as views."""
    batch = find_batch([array.shape for array in arrays], tensors)
    return [batch.sample(arrays, n) for n in range(batch.size)] if batch else [list(arrays)]
