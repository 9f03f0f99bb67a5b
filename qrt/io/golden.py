"""Inputs and expected outputs as a C header, for testing firmware."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.graph.batches import find_batch
from qrt.io.c_text import C_TYPES, comment, literal, quantization_macros
from qrt.io.spool import Spool
from qrt.writing import writing

_LINE_WIDTH = 100


@dataclass(frozen=True, eq=False)
class GoldenRun:
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    resets: bool  # the model's state starts afresh before it


def save_golden(
    path: Path,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    runs: Iterable[GoldenRun],
    numerics: str,
) -> int:
    """Returns the number of runs. Names start with the file's, so a program can include several."""
    for tensor in (*inputs, *outputs):
        if tensor.type not in C_TYPES:
            raise InputError(f"C has no type for {tensor.name!r}, which is {tensor}: use .npz")
    prefix = re.sub(r"^(?![a-z])", "golden_", re.sub(r"[^a-z0-9]", "_", path.stem.lower()))
    kept = Spool(one for run in runs for one in _by_sample(run, inputs))
    with writing(path) as file:
        lines = _lines(prefix, inputs, outputs, kept, numerics)
        file.writelines(f"{line}\n".encode() for line in lines)
    return len(kept)


def _lines(
    prefix: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    runs: Spool[GoldenRun],
    numerics: str,
) -> Iterator[str]:
    macro = prefix.upper()
    yield f"/* A model's inputs and expected outputs, from qrt with {numerics} numerics. */"
    yield f"#ifndef {macro}_H\n#define {macro}_H\n"
    yield "#include <math.h>\n#include <stdint.h>\n"
    yield f"#define {macro}_RUNS {len(runs)}\n"
    yield "/* 1 where the model's state is to be reset before the run. */"
    yield f"static const uint8_t {prefix}_resets[{macro}_RUNS] = {{"
    yield _wrapped([str(int(run.resets)) for run in runs], "  ")
    yield "};"
    for at, tensor in enumerate(inputs):
        yield from _declaration(prefix, f"input_{at}", tensor, (run.inputs[at] for run in runs))
    for at, tensor in enumerate(outputs):
        yield from _declaration(prefix, f"output_{at}", tensor, (run.outputs[at] for run in runs))
    yield "\n#endif"


def _by_sample(run: GoldenRun, inputs: Sequence[Tensor]) -> list[GoldenRun]:
    """Firmware runs the model at its own size, so a batch becomes a run for each sample."""
    batch = find_batch([x.shape for x in run.inputs], inputs, may_be_length=False)
    if batch is None or any(y.shape[:1] != (batch.size,) for y in run.outputs):
        return [run]
    return [
        GoldenRun(batch.sample(run.inputs, n), [y[n : n + 1] for y in run.outputs], run.resets)
        for n in range(batch.size)
    ]


def _declaration(
    prefix: str, role: str, tensor: Tensor, arrays: Iterator[np.ndarray]
) -> Iterator[str]:
    name, first = f"{prefix}_{role}", next(arrays)
    yield ""
    yield comment(f"{tensor.name}: {tensor.type}{list(first.shape)}")
    yield f"#define {name.upper()}_SIZE {first.size}"
    yield from quantization_macros(name.upper(), tensor)
    sizes = f"[{prefix.upper()}_RUNS][{name.upper()}_SIZE]"
    yield f"static const {C_TYPES[tensor.type]} {name}{sizes} = {{"
    for array in itertools.chain([first], arrays):
        if array.shape != first.shape or not array.size:
            raise InputError(
                f"{tensor.name!r} is empty or changes its shape, so it makes no C array"
            )
        values = [literal(value, tensor.type) for value in array.ravel().tolist()]
        yield from ("  {", _wrapped(values, "    "), "  },")
    yield "};"


def _wrapped(values: list[str], indent: str) -> str:
    per_line = max(1, (_LINE_WIDTH - len(indent)) // (max(map(len, values)) + 2))
    starts = range(0, len(values), per_line)
    return "\n".join(f"{indent}{', '.join(values[at : at + per_line])}," for at in starts)
