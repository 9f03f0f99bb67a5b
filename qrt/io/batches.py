"""The samples of NumPy files that hold many, read one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.errors import Error
from qrt.graph import Tensor
from qrt.graph.batches import find_batch
from qrt.io.arrays import fit_shape, fits
from qrt.io.files import File, Row
from qrt.io.inputs import assign
from qrt.io.rows import ArrayOnDisk, open_arrays
from qrt.io.sources import NUMPY_SUFFIXES, Source


@dataclass(frozen=True, eq=False)
class Slice:
    """One sample of a source: a row of each batched array, with all else that the source has."""

    source: Source
    opened: Mapping[Path, Mapping[str, ArrayOnDisk]]
    batched: Sequence[ArrayOnDisk]
    at: int

    @property
    def name(self) -> str:
        return f"{self.source.name}[{self.at}]"

    def read(self) -> list[tuple[int, File | Row]]:
        return [
            (position, self._row(path) if path in self.opened else File(path))
            for position, path in self.source.files
        ]

    def _row(self, path: Path) -> Row:
        named = self.opened[path].items()
        arrays = {name: x.row(self.at) if x in self.batched else x.whole() for name, x in named}
        return Row(Path(f"{path}[{self.at}]"), arrays)


def samples_in(source: Source, tensors: Sequence[Tensor]) -> Sequence[Source | Slice]:
    """A source that has no batch, or a fault, is left whole: reading it reports the fault."""
    opened: dict[Path, dict[str, ArrayOnDisk]] = {}
    given: dict[int, ArrayOnDisk] = {}  # by an input's position
    try:
        for position, path in source.files:
            if path.suffix.lower() in NUMPY_SUFFIXES:
                arrays = open_arrays(path)
                opened[path] = arrays if isinstance(arrays, dict) else {path.name: arrays}
                given |= assign(opened[path], position, tensors)
        batched = [x for at, x in given.items() if _is_stack(x.stand_in, tensors[at])]
        others = {at: x for at, x in given.items() if x not in batched}
        # A file of another kind may be a batch too, which only reading it shows.
        if all(path in opened for _, path in source.files):
            batched += _batched(list(others.values()), [tensors[at] for at in others])
    except (Error, OSError):
        return [source]
    if len({array.shape[0] for array in batched}) != 1:
        return [source]
    return [Slice(source, opened, batched, at) for at in range(batched[0].shape[0])]


def _is_stack(array: np.ndarray, tensor: Tensor) -> bool:
    """Of whole inputs, for one that has no batch axis, as a waveform's."""
    has_an_axis_more = array.ndim == len(tensor.shape) + 1 > 1
    is_too_long = has_an_axis_more and array.size > 0 and not fits(array, tensor)
    return is_too_long and fits(array[0], tensor)


def _batched(arrays: Sequence[ArrayOnDisk], tensors: Sequence[Tensor]) -> list[ArrayOnDisk]:
    """Empty too if the samples are not the rows that the files have, as with flat values."""
    shapes = [fit_shape(array.stand_in, tensor).shape for array, tensor in zip(arrays, tensors)]
    batch = find_batch(shapes, tensors)
    if batch is None or any(arrays[at].shape[0] != batch.size for at in batch.positions):
        return []
    return [arrays[at] for at in batch.positions]
