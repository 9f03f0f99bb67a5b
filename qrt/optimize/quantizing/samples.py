"""The user's inputs, decoded once and kept on disk, and running a graph on them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import Error, InputError, naming
from qrt.graph import Model, Tensor
from qrt.io.arrays import fit_shape, fit_type
from qrt.io.files import describe
from qrt.io.images import Normalization
from qrt.io.inputs import DEFAULT_NORMALIZATION, read_steps
from qrt.io.sources import Source, find_sources, listed
from qrt.optimize.quantizing.store import Store
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import Executor
from qrt.runtime.values import Outputs, as_array

Arrays = list[np.ndarray]
Progress = Callable[[Iterable[Any], int | None, str], contextlib.AbstractContextManager[Any]]
"""Takes items, their number and a description, and gives the items back while it shows a bar."""

HELD_OUT_EVERY = 5
MOST_HELD_OUT = 500


def no_progress(items: Iterable[Any], total: int | None, description: str) -> Any:
    return contextlib.nullcontext(items)


@dataclass(frozen=True)
class Samples:
    """Some of the runs in a Store, with the options to run a model on them."""

    store: Store
    positions: Sequence[int]
    signature: str | None
    threads: int | None
    jit: bool  # compiling does not pay where the shapes keep changing
    is_stream: bool  # the state that one run leaves goes on to the next
    progress: Progress

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Arrays]:
        return (self.store.read("inputs", position) for position in self.positions)

    def at_most(self, count: int) -> Samples:
        """Evenly spread, since files are often sorted by class."""
        count = min(max(count, 1), len(self))
        chosen = [self.positions[n * len(self) // count] for n in range(count)]
        return replace(self, positions=self.positions[:count] if self.is_stream else chosen)

    def split(self) -> tuple[Samples, Samples]:
        """Those that calibrate, and those that are held out. A lone sample has to be both."""
        if len(self) < 2:
            return self, self
        count = min(math.ceil(len(self) / HELD_OUT_EVERY), MOST_HELD_OUT)
        backwards = replace(self, positions=self.positions[::-1]).at_most(count)
        held_out = set(backwards.positions)
        rest = [position for position in self.positions if position not in held_out]
        return replace(self, positions=rest), replace(self, positions=sorted(held_out))

    def executor(self, model: Model | bytes, outputs: Sequence[int] | None = None) -> Executor:
        return Executor(
            model, threads=self.threads, jit=self.jit, signature=self.signature, outputs=outputs
        )

    def run(
        self, executor: Executor, description: str, extra: Sequence[np.ndarray] = ()
    ) -> Iterator[Outputs]:
        """The outputs for each sample. `extra` are further inputs, the same each time."""
        executor.reset_state()
        with self.progress(self, len(self), description) as samples:
            for arrays in samples:
                yield executor.run(*arrays, *extra)
                if not self.is_stream:
                    executor.reset_state()

    def tensors(
        self, model: Model, indices: Sequence[int], description: str
    ) -> Iterator[dict[int, np.ndarray]]:
        """The values of some of the graph's tensors, for each sample."""
        for outputs in self.run(self.executor(model, indices), description):
            yield dict(zip(indices, outputs))


@dataclass
class Reading:
    """What reading the inputs found."""

    files: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why each could not be read
    notes: dict[str, None] = field(default_factory=dict)  # each once, in order
    warnings: dict[str, None] = field(default_factory=dict)
    pixel_ranges: dict[int, np.ndarray] = field(default_factory=dict)  # by an input's position


def pixel_range(normalization: Normalization) -> np.ndarray:
    """The values of a black pixel and of a white one."""
    channels = max(len(normalization.mean), len(normalization.std))
    return normalization(np.array([[0], [255]]).repeat(channels, axis=1))


def _is_paths(inputs: Any) -> bool:
    is_list = isinstance(inputs, (list, tuple)) and len(inputs) > 0
    return is_list and all(isinstance(item, (str, os.PathLike)) for item in inputs)


def gather(
    model: LoadedModel, inputs: Any, store: Store, reading: Reading, progress: Progress
) -> Samples:
    """`inputs` is a list of paths, or the arrays of one batch, or an iterable of batches."""
    if _is_paths(inputs):
        batches = _from_files(model, inputs, reading, progress)
    else:
        batches = _from_arrays(model.inputs, inputs)
    count, shapes = 0, set()
    for name, batch in batches:
        with naming(name):
            for arrays in _runs(batch, model.inputs):
                store.append("inputs", arrays)
                count += 1
                shapes.add(tuple(array.shape for array in arrays))
    options = model.options
    jit = options.jit and len(shapes) <= 2
    is_stream = _is_stream(model)
    return Samples(
        store, range(count), options.signature, options.threads, jit, is_stream, progress
    )


def _from_files(
    model: LoadedModel, names: Sequence[str | Path], reading: Reading, progress: Progress
) -> Iterator[tuple[str, Arrays]]:
    left_out: list[str] = []
    sources = find_sources(names, model.inputs, left_out)
    reading.warnings |= dict.fromkeys(left_out)
    reading.files += [path for source in sources for _, path in source.files]
    with progress(sources, len(sources), "reading") as tracked:
        for source in tracked:
            try:
                for arrays in _from_source(model, source, reading):
                    yield source.name, arrays
            except (Error, OSError) as error:
                reading.skipped.append(describe(error))
                if len(reading.skipped) == len(sources):
                    raise


def _from_source(model: LoadedModel, source: Source, reading: Reading) -> Iterator[Arrays]:
    for sample in read_steps(model.ports, source.read(), lambda: model.has_state):
        reading.notes |= dict.fromkeys(sample.assumptions)
        reading.warnings |= dict.fromkeys(sample.warnings)
        if sample.picture and len(source.files) == 1:
            ((position, _),) = source.files
            normalization = model.ports[position].normalization or DEFAULT_NORMALIZATION
            reading.pixel_ranges[position] = pixel_range(normalization)
        yield sample.arrays


def _from_arrays(tensors: Sequence[Tensor], inputs: Any) -> Iterator[tuple[str, Arrays]]:
    if isinstance(inputs, Mapping):
        inputs = [inputs]
    elif not isinstance(inputs, Iterable):
        raise InputError(f"the inputs must be paths or arrays, not {type(inputs).__name__}")
    for number, item in enumerate(inputs):
        with naming(name := f"sample {number}"):
            if isinstance(item, Mapping) and set(item) == {tensor.name for tensor in tensors}:
                values = [item[tensor.name] for tensor in tensors]
            else:
                is_list = isinstance(item, (list, tuple))
                is_one_for_each = is_list and (len(tensors) > 1 or len(item) == 1)
                values = item if is_one_for_each else [item]
            if isinstance(values[0], Mapping) or len(values) != len(tensors):
                raise InputError(f"it needs an array for each input: {listed(tensors)}")
            arrays = [_fitted(as_array(x, t), t) for x, t in zip(values, tensors)]
        yield name, arrays


def _fitted(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    return fit_type(fit_shape(array, tensor), tensor)


def _runs(batch: Arrays, tensors: Sequence[Tensor]) -> Iterator[Arrays]:
    """A batch for a model that was built for one sample is taken apart."""
    for array, tensor in zip(batch, tensors):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(
                f"input {tensor.name!r} has a NaN or an infinity, which no scale holds"
            )
    is_batched = [
        len(tensor.shape) > 1 and tensor.shape[0] == 1 and len(array) != 1
        for array, tensor in zip(batch, tensors)
    ]
    sizes = {len(array) for array, batched in zip(batch, is_batched) if batched}
    if len(sizes) > 1:
        raise InputError(f"its arrays have unlike numbers of samples: {sorted(sizes)}")
    for n in range(sizes.pop() if sizes else 1):
        yield [x[n : n + 1] if batched else x for x, batched in zip(batch, is_batched)]


def _is_stream(model: LoadedModel) -> bool:
    """An operator that takes a whole sequence at once starts each from a fresh state."""
    graph = model.graph
    takes_sequences = any(
        graph.tensors[op.inputs[0]].shape[0 if op.options.get("time_major") else 1] > 1
        for op in graph.operators
        if "_SEQUENCE_" in op.name and len(graph.tensors[op.inputs[0]].shape) == 3
    )
    return model.has_state and not takes_sequences
