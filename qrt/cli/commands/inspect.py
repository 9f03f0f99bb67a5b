"""Show a model's inputs, outputs, metadata, operators and sizes, or one layer's parameters."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qrt.cli import options, terminal
from qrt.diagnose.inspection import (
    Inspection,
    LayerInfo,
    MicroNeeds,
    TensorInfo,
    inspect_layer,
    inspect_model,
    inspect_plan,
)
from qrt.diagnose.plans import PlanInfo, StepInfo
from qrt.format import load
from qrt.graph import Quantization
from qrt.numerics import HALF

EXAMPLES = """
qrt inspect model.tflite
qrt inspect model.tflite --layers
qrt inspect model.tflite --plan
qrt inspect model.tflite --numerics micro
qrt inspect model.tflite --layer 3 --numerics litert --json
"""

_SHOWN_LABELS = 5
_SHOWN_VALUES = 2048  # of one array, which is enough for a table or for each channel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--layers", action="store_true", help="also list every operator")
    add("--plan", action="store_true", help="show the compiled steps, fusions and buffers")
    add(
        "--layer",
        type=options.natural,
        metavar="N",
        help="show this operator's multipliers, shifts, clamps and tables",
    )
    options.add_model_options(parser, runs=False)
    options.add_peer_option(parser)


def main(arguments: argparse.Namespace) -> int:
    model, chosen = load(arguments.model), options.model_options(arguments)
    if arguments.layer is not None:
        layer = inspect_layer(model, arguments.layer, chosen)
        (terminal.show_json if arguments.json else _show_layer)(layer)
        return 0
    if arguments.plan:
        (terminal.show_json if arguments.json else _show_plan)(inspect_plan(model, chosen))
        return 0
    found = inspect_model(model, chosen, arguments.peer_python)
    if arguments.json:
        terminal.show_json(found)
    else:
        _show_model(found)
        if arguments.layers:
            _show_layers(found)
    stays_float32 = chosen.precision == HALF and not found.half
    terminal.tell_all([options.STAYS_FLOAT32] * stays_float32, found.warnings)
    return 0


def _show_model(found: Inspection) -> None:
    _show_tensors(found.inputs, found.outputs)
    labels = ", ".join(itertools.islice(found.labels.values(), _SHOWN_LABELS))
    more = ", ..." * (len(found.labels) > _SHOWN_LABELS)
    signatures = {
        f"signature {key}": " -> ".join(", ".join(names) for names in sides.values())
        for key, sides in found.signatures.items()
    }
    facts = {
        "description": found.description,
        "file": _amount(found.file_bytes, " bytes"),
        "weights": _amount(found.weight_bytes, " bytes"),
        "arena": None if found.micro else _amount(found.arena_bytes, " bytes"),
        "multiply-adds": _amount(found.multiply_adds),
        "half precision": found.half,
        "state": "kept between runs" if found.has_state else "none",
        "graphs": found.graphs,
        **signatures,
        "labels": f"{len(found.labels)}: {labels}{more}" if labels else "none",
        "unsupported": ", ".join(found.unsupported) or "nothing",
    }
    _show_section("model", {name: fact for name, fact in facts.items() if fact})
    _show_section("metadata", found.metadata)
    _show_section("operators", found.operators)
    if found.micro:
        _show_micro(found.micro)


def _show_micro(needs: MicroNeeds) -> None:
    arena = _amount(needs.arena_bytes, " bytes")
    if needs.peer:
        arena += (
            f": the least that {needs.peer} accepts\n"
            "on a 64-bit host, with reference kernels. On a board, pointers are\n"
            "smaller, and optimized kernels may need scratch buffers."
        )
    resolver = [f"tflite::MicroMutableOpResolver<{len(needs.resolver)}> resolver;"]
    resolver += (f"resolver.{method}();" for method in needs.resolver)
    _show_section("TFLite Micro", {"arena": arena, "resolver": "\n".join(resolver)})


def _show_layers(found: Inspection) -> None:
    terminal.show()
    header = ("layer", "operator", "output", "multiply-adds", "tensor")
    rows = [
        (
            layer.index,
            layer.operator,
            terminal.shortened(layer.output),
            f"{layer.multiply_adds:,}" if layer.multiply_adds else "",
            terminal.shortened(layer.tensor),
        )
        for layer in found.layers
    ]
    terminal.show_table(header, rows, right=("layer", "multiply-adds"))


def _show_plan(plan: PlanInfo) -> None:
    steps = [
        (
            number,
            _kind_of(step),
            " + ".join(f"{at} {name}" for at, name in zip(step.layers, step.operators)),
            " ".join(map(str, step.reads)),
            " ".join(map(str, step.writes)),
        )
        for number, step in enumerate(plan.steps)
    ]
    terminal.show_table(("step", "kind", "layers", "reads", "writes"), steps, right=("step",))
    terminal.show()
    buffers = [
        (number, x.space, f"{x.offset:,}", f"{x.bytes:,}", terminal.shortened(x.region))
        for number, x in enumerate(plan.buffers)
    ]
    header = ("buffer", "space", "offset", "bytes", "region")
    terminal.show_table(header, buffers, right=("buffer", "offset", "bytes"))
    terminal.show(f"{plan.code_bytes:,} bytes of code")


def _show_layer(layer: LayerInfo) -> None:
    work = f", {layer.multiply_adds:,} multiply-adds" if layer.multiply_adds else ""
    terminal.show(f"layer {layer.index}: {layer.operator}{work}\n")
    _show_tensors(layer.inputs, layer.outputs)
    _show_section("options", layer.options)
    _show_section("params", {"unknown": layer.problem} if layer.params is None else layer.params)


def _show_tensors(inputs: Iterable[TensorInfo | None], outputs: Iterable[TensorInfo]) -> None:
    rows = [
        (
            "constant" if tensor.is_constant else role,
            f"{tensor.type}{list(tensor.shape)}",
            _quantization(tensor.quantization),
            tensor.name,
        )
        for role, tensors in (("input", inputs), ("output", outputs))
        for tensor in filter(None, tensors)
    ]
    terminal.show_table(("tensor", "type", "quantization", "name"), rows)


def _show_section(title: str, values: Mapping[str, Any]) -> None:
    if not values:
        return
    terminal.show(f"\n{title}")
    width = max(map(len, values))
    for name, value in values.items():
        head = f"  {name:{width}}  "
        terminal.show(head + _text(value).replace("\n", "\n" + " " * len(head)))


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, 72, threshold=_SHOWN_VALUES, formatter={"float_kind": str})
    if isinstance(value, (list, tuple)):
        return ", ".join(map(str, value))
    return f"{len(value)} bytes" if isinstance(value, (bytes, memoryview)) else str(value)


def _quantization(quantization: Quantization | None) -> str:
    if quantization is None:
        return ""
    if quantization.per_tensor:
        return f"scale {quantization.scales.flat[0]!s}, zero point {quantization.zero_point}"
    scales, block = quantization.scales, quantization.block_size
    where = f"for blocks of {block}" if block else f"on axis {quantization.axis}"
    return f"{scales.size} scales {where}, {scales.min():.3g} to {scales.max():.3g}"


def _amount(count: int | None, unit: str = "") -> str:
    return "unknown" if count is None else f"{count:,}{unit}"


def _kind_of(step: StepInfo) -> str:
    if step.target is not None:
        return f"{step.kind} to {step.target}"
    return f"{step.kind} in {step.half}" if step.half else step.kind
