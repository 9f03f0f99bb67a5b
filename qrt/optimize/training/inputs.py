"""From the arrays that users give to checked batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrt.errors import InputError
from qrt.graph import Shape, Tensor
from qrt.graph.batches import find_batch
from qrt.optimize.training.probe import FREE, Shapes
from qrt.runtime.values import as_input

Inputs = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]


def as_samples(x: Any, tensors: Sequence[Tensor], signatures: Shapes) -> list[np.ndarray]:
    """For each input, an array whose first axis is new, and counts the runs of the model."""
    names = [tensor.name for tensor in tensors]
    if isinstance(x, Mapping) and set(x) == set(names):
        given = [x[name] for name in names]
    elif len(tensors) == 1 and not isinstance(x, Mapping):
        given = [x]
    elif isinstance(x, (list, tuple)) and len(x) == len(tensors):
        given = list(x)
    else:
        raise InputError(f"x must be a list of batches for {names}, or a dict with those keys")
    given = [_numbers(x, f"input {t.name!r}", t.dtype) for x, t in zip(given, tensors)]
    arrays = list(map(_samples_of, given, tensors, signatures))
    if batch := find_batch([x.shape for x in given], tensors):
        for at, array in enumerate(arrays):
            if at not in batch.positions and len(array) == 1:  # It goes with every sample.
                arrays[at] = array.repeat(batch.size, axis=0)
    if len(counts := {len(array) for array in arrays}) > 1:
        raise InputError(f"the inputs' batches differ in size: {sorted(counts)}")
    return arrays


def _samples_of(array: np.ndarray, tensor: Tensor, signature: Shape) -> np.ndarray:
    """The samples have an axis of their own, or follow one another along the input's first."""
    samples = array
    if signature and array.ndim == len(signature) and array.size:
        rows = len(array) if signature[0] == FREE else signature[0]
        samples = array.reshape(-1, rows, *array.shape[1:]) if len(array) % rows == 0 else array
    fits = all(wanted in (size, FREE) for size, wanted in zip(samples.shape[1:], signature))
    if not (fits and samples.ndim == len(signature) + 1 and samples.size):
        sizes = signature[1:] if signature[:1] == (1,) else signature
        wanted = ", ".join(["n", *map(str, sizes)])
        raise InputError(f"input {tensor.name!r} takes batches [{wanted}], not {list(array.shape)}")
    return np.stack([as_input(sample, tensor) for sample in samples])


def as_targets(given: ArrayLike, count: int, output: Shape) -> np.ndarray:
    """As [sample, position, class], from class numbers or from values like the output's."""
    array = _numbers(given, "the targets", np.dtype(np.float32))
    *positions, classes = output or (1,)
    shape = (count, math.prod(positions), classes)

    def has_axes(*sizes: int) -> bool:
        merged = (count * sizes[0], *sizes[1:]) if sizes else (count,)
        return _long_axes(array.shape) in (_long_axes((count, *sizes)), _long_axes(merged))

    if has_axes(*positions, classes):
        return array.astype(np.float32).reshape(shape)
    if not has_axes(*positions):
        numbers, values = _long_axes((count, *positions)) or [1], _long_axes((count, *output))
        raise InputError(
            f"the targets must be class numbers {numbers}, or values {values or [1]} "
            f"like the output's, not {list(array.shape)}"
        )
    if (wrong := array[(array < 0) | (array >= classes) | (array % 1 != 0)]).size:
        raise InputError(
            f"the model's classes go from 0 to {classes - 1}, but a target is {wrong[0]}"
        )
    return (array.reshape(*shape[:2], 1) == np.arange(classes)).astype(np.float32)


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _numbers(given: ArrayLike, what: str, dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{what} must be an array: {error}") from error
    if array.dtype.kind not in "biuf" and dtype.kind != "O":
        raise InputError(f"{what} must hold numbers, not {array.dtype}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{what} must be finite, not NaN or infinite")
    return array
