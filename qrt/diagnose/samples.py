"""Inputs to check or time a model on: a user's files, or seeded random values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor, is_quantized
from qrt.io.inputs import read_sample, read_steps
from qrt.io.sources import find_sources
from qrt.limits import limits
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import plan_for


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
    """A case for each window of a sound, each frame of a sequence, and each sample of a batch
    that the model runs one sample at a time."""
    for source in find_sources(names, model.inputs):
        for sample in read_steps(model.ports, source.read(), lambda: model.has_state):
            whole = f"{source.name}, step {sample.step.step}" if sample.step else source.name
            pairs = list(zip(sample.arrays, plan_for(model.executor, sample.arrays)[1]))
            count = max((len(x) for x, one in pairs if x.shape != one.shape), default=1)
            for n in range(count):
                arrays = [x if x.shape == one.shape else x[n : n + 1] for x, one in pairs]
                name = f"{whole}[{n}]" if count > 1 else whole
                yield Case(name, arrays, sample.notes, sample.warnings)


def one_case(model: LoadedModel, names: Iterable[str | Path] = ()) -> Case:
    """The whole of the input that is named, or else a random one."""
    if not (names := list(names)):
        return next(random_cases(model, 1))
    source, *others = find_sources(names, model.inputs)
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
