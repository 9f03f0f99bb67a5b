"""The samples of NumPy files that hold many, for a command that takes them one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.errors import Error
from qrt.graph import Tensor
from qrt.io.arrays import fit_shape, fits
from qrt.io.files import File, Row
from qrt.io.inputs import assign
from qrt.io.rows import ArrayOnDisk, open_arrays, read_row
from qrt.io.sources import NUMPY_SUFFIXES, Source

Batches = Mapping[Path, Mapping[str, ArrayOnDisk]]  # by file, and then by name


@dataclass(frozen=True, eq=False)
class Slice:
    """One sample of a source: a row of each of its batches, with its other files."""

    source: Source
    batches: Batches
    at: int

    @property
    def name(self) -> str:
        return f"{self.source.name}[{self.at}]"

    def read(self) -> list[tuple[int, File | Row]]:
        rows = {path: read_row(path, arrays, self.at) for path, arrays in self.batches.items()}
        return [(position, rows.get(path) or File(path)) for position, path in self.source.files]


def is_batch(array: np.ndarray, tensor: Tensor) -> bool:
    """Whether an array that fits the tensor holds several samples, where that is built for one."""
    return len(tensor.shape) > 1 and tensor.shape[0] == 1 and len(array) != 1


def samples_in(source: Source, tensors: Sequence[Tensor]) -> Sequence[Source | Slice]:
    """A source that has no batch, or a fault, is left whole: reading it reports the fault."""
    try:
        found = {
            path: _batches(path, at, tensors)
            for at, path in source.files
            if path.suffix.lower() in NUMPY_SUFFIXES
        }
    except (Error, OSError):
        return [source]
    batches = {path: arrays for path, arrays in found.items() if arrays}
    counts = {array.shape[0] for arrays in batches.values() for array in arrays.values()}
    if len(counts) != 1:
        return [source]
    return [Slice(source, batches, at) for at in range(counts.pop())]


def _batches(path: Path, position: int, tensors: Sequence[Tensor]) -> dict[str, ArrayOnDisk]:
    """The file's arrays, if they are all batches."""
    opened = open_arrays(path)
    arrays = opened if isinstance(opened, dict) else {path.name: opened}
    assigned = assign({name: x.stand_in for name, x in arrays.items()}, position, tensors)
    are_batches = all(_has_a_sample_a_row(x, tensors[at]) for at, x in assigned.items())
    return arrays if are_batches else {}


def _has_a_sample_a_row(array: np.ndarray, tensor: Tensor) -> bool:
    if array.ndim < 2 or len(array) < 2 or not fits(array[0], tensor):
        return False
    if array.ndim > len(tensor.shape):  # as `numpy.stack` makes it of whole inputs
        return array.ndim - 1 == len(tensor.shape)
    if not fits(array, tensor):
        return False
    fitted = fit_shape(array, tensor)
    return is_batch(fitted, tensor) and len(fitted) == len(array)
