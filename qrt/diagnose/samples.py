"""Inputs to check or time a model on: a user's files, or seeded random values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.diagnose.shapes import configured
from qrt.errors import Error, InputError
from qrt.graph import Model, Tensor, is_quantized
from qrt.graph.batches import split
from qrt.io.inputs import read_sample, read_steps
from qrt.limits import limits
from qrt.predict.loaded import LoadedModel

LONG_INPUT = 48_000  # a free size that is enough for many frames of a sound


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs of one run, and what was assumed or amiss in reading them."""

    name: str
    arrays: Sequence[np.ndarray]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def random_cases(model: LoadedModel, count: int, seed: int = 0) -> Iterator[Case]:
    """Each has a seed of its own, so that one can be run again alone."""
    warnings = []
    if unsized := next(filter(_has_no_real_size, model.inputs), None):
        warnings.append(
            f"input {unsized.name!r} has free dimensions, which random values leave at 1, as "
            f"{list(unsized.shape)}: for a real size, give a file"
        )
    for own in range(seed, seed + count):
        generator = np.random.default_rng(own)
        arrays = [_random(tensor, generator) for tensor in model.inputs]
        yield Case(f"seed {own}", arrays, warnings=warnings)


def read_cases(model: LoadedModel, names: Sequence[str | Path]) -> Iterator[Case]:
    """A case for each window of a sound, each frame of a sequence, and each sample of a batch."""
    is_sequence = starts_with_a_length(model.model, model.graph_index)
    for source in model.find_sources(names):
        for sample in read_steps(model.ports, source.read()):
            whole = f"{source.name}, step {sample.step.step}" if sample.step else source.name
            samples = [sample.arrays] if is_sequence else split(sample.arrays, model.inputs)
            for n, arrays in enumerate(samples):
                name = f"{whole}[{n}]" if len(samples) > 1 else whole
                yield Case(name, arrays, sample.notes, sample.warnings)


def starts_with_a_length(model: Model, index: int) -> bool:
    """Whether a free first axis is no batch, as a waveform's: the output has no row for each."""
    graph = model.graphs[index]
    declared = [graph.tensors[at].shape_signature or () for at in graph.inputs]
    if len(declared) != 1 or declared[0][:1] != (-1,) or len(declared[0]) > 2:
        return False
    shape = tuple(LONG_INPUT if size == -1 else size for size in declared[0])
    try:
        outputs = configured(model, index, [shape]).outputs
    except Error:
        return False
    return outputs is not None and outputs[0].size % LONG_INPUT != 0


def one_case(model: LoadedModel, names: Iterable[str | Path] = ()) -> Case:
    """The whole of the input that is named, or else a random one."""
    if not (names := list(names)):
        return next(random_cases(model, 1))
    source, *others = model.find_sources(names)
    if others:
        raise InputError(f"these are the inputs of {1 + len(others)} runs: name those of one")
    sample = read_sample(model.ports, source.read())
    return Case(source.name, sample.arrays, sample.notes, sample.warnings)


def _has_no_real_size(tensor: Tensor) -> bool:
    """A free dimension is stored as 1, which is a real size only for the batch."""
    return (-1, 1) in zip((tensor.shape_signature or ())[1:], tensor.shape[1:])


def _random(tensor: Tensor, generator: np.random.Generator) -> np.ndarray:
    limits.check("tensor_bytes", tensor.nbytes, f"input {tensor.name!r}")
    dtype, shape = tensor.dtype, tensor.shape
    if dtype.kind in "fc":
        return np.asarray(generator.uniform(-1, 1, shape)).astype(dtype)
    if dtype.kind in "iu" and (dtype.itemsize <= 2 or is_quantized(tensor)):
        ends = np.iinfo(dtype)
        return np.asarray(generator.integers(ends.min, ends.max, shape, dtype, endpoint=True))
    # Wider integers are mostly indices and masks, for which little else is sure to be valid.
    bits = np.asarray(generator.integers(0, 2, shape))
    return bits.astype("S").astype(object) if dtype.kind == "O" else bits.astype(dtype)
