"""Inputs and expected outputs as a C header, for testing firmware."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor, is_quantized
from qrt.io.files import writing

_LINE_WIDTH = 100
_C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "bool": "uint8_t",
}


@dataclass(frozen=True, eq=False)
class GoldenRun:
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    resets: bool  # the model's state starts afresh before it


def check_types(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.type not in _C_TYPES:
            raise InputError(f"C has no type for {tensor.name!r}, which is {tensor}: use .npz")


def save_golden(
    path: Path,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    runs: Sequence[GoldenRun],
    numerics: str,
) -> int:
    """Returns the number of runs. Names start with the file's, so a program can include several."""
    check_types([*inputs, *outputs])
    prefix = re.sub(r"^(?![a-z])", "golden_", re.sub(r"[^a-z0-9]", "_", path.stem.lower()))
    macro = prefix.upper()
    runs = [one for run in runs for one in _by_sample(run, inputs)]
    lines = [
        f"/* A model's inputs and expected outputs, from qrt with {numerics} numerics. */",
        *(f"#ifndef {macro}_H", f"#define {macro}_H", ""),
        *("#include <math.h>", "#include <stdint.h>", ""),
        *(f"#define {macro}_RUNS {len(runs)}", ""),
        "/* 1 where the model's state is to be reset before the run. */",
        f"static const uint8_t {prefix}_resets[{macro}_RUNS] = {{",
        _wrapped([str(int(run.resets)) for run in runs], "  "),
        "};",
    ]
    for at, tensor in enumerate(inputs):
        lines += _declaration(prefix, f"input_{at}", tensor, [run.inputs[at] for run in runs])
    for at, tensor in enumerate(outputs):
        lines += _declaration(prefix, f"output_{at}", tensor, [run.outputs[at] for run in runs])
    with writing(path) as file:
        file.write("\n".join([*lines, "", "#endif", ""]).encode())
    return len(runs)


def _by_sample(run: GoldenRun, inputs: Sequence[Tensor]) -> list[GoldenRun]:
    """Firmware runs the model at its own size, so a batch becomes a run for each sample."""
    counts = {x.shape[:1] for x in (*run.inputs, *run.outputs)}
    if len(counts) != 1 or {tensor.shape[:1] for tensor in inputs} != {(1,)}:
        return [run]
    return [
        GoldenRun(
            [x[n : n + 1] for x in run.inputs], [y[n : n + 1] for y in run.outputs], run.resets
        )
        for n in range(len(run.inputs[0]))
    ]


def _declaration(prefix: str, role: str, tensor: Tensor, arrays: list[np.ndarray]) -> Iterator[str]:
    name = f"{prefix}_{role}"
    if len({array.shape for array in arrays}) > 1 or not arrays[0].size:
        raise InputError(f"{tensor.name!r} is empty or changes its shape, so it makes no C array")
    yield ""
    # A name must not end the comment, or start a trigraph.
    harmless = re.sub(r"[^A-Za-z0-9_:;./ -]", "_", tensor.name)
    yield f"/* {harmless}: {tensor.type}{list(arrays[0].shape)} */"
    yield f"#define {name.upper()}_SIZE {arrays[0].size}"
    if is_quantized(tensor) and tensor.quantization and tensor.quantization.per_tensor:
        yield f"#define {name.upper()}_SCALE {_literal(tensor.quantization.scale, 'float32')}"
        yield f"#define {name.upper()}_ZERO_POINT ({tensor.quantization.zero_point})"
    sizes = f"[{prefix.upper()}_RUNS][{name.upper()}_SIZE]"
    yield f"static const {_C_TYPES[tensor.type]} {name}{sizes} = {{"
    for array in arrays:
        values = [_literal(value, tensor.type) for value in array.ravel().tolist()]
        yield from ("  {", _wrapped(values, "    "), "  },")
    yield "};"


def _literal(value: float, type: str) -> str:
    if type == "float32" or type == "float64":
        if not math.isfinite(value):
            return {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(value, "NAN")
        return f"{value:.8e}f" if type == "float32" else repr(value)  # enough digits to be exact
    if value == -(1 << 63):
        return "INT64_MIN"  # C would negate a positive literal that does not fit
    return f"{int(value)}{'u' if type == 'uint64' else ''}"


def _wrapped(values: list[str], indent: str) -> str:
    per_line = max(1, (_LINE_WIDTH - len(indent)) // (max(map(len, values)) + 2))
    starts = range(0, len(values), per_line)
    return "\n".join(f"{indent}{', '.join(values[at : at + per_line])}," for at in starts)
