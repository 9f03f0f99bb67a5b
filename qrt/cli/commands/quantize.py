"""Quantize a float model, and report what that cost.

Four fifths of the inputs calibrate, and the rest check the result. About 100 are enough.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections import defaultdict
from pathlib import Path

from qrt.cli import options, terminal
from qrt.format.writer.destination import names_a_container
from qrt.io.sources import some_of
from qrt.optimize.quantizing.api import quantize_loaded
from qrt.optimize.quantizing.recipe import ACTIVATIONS, IO_TYPES, WEIGHTS, Recipe
from qrt.optimize.quantizing.report import LayerReport, Report
from qrt.predict.loaded import LoadedModel

EXAMPLES = """
qrt quantize model.tflite photos/ -o int8.tflite
qrt quantize model.tflite samples.npy -o int4.tflite --weights int4 --min-snr 20
qrt quantize model.tflite photos/ -o mixed.tflite --io float --keep 0 --keep SOFTMAX
qrt quantize model.tflite -o dynamic.tflite --activations float
qrt quantize model.tflite -o blockwise.tflite --block-size 32
qrt quantize chat.litertlm sample.txt -o small.litertlm --block-size 32
"""

_WORST_LAYERS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a float32 or float16 model")
    add("inputs", nargs="*", metavar="INPUT", help="files or folders, as for qrt run")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the quantized model")
    add = parser.add_argument_group("types").add_argument
    add("--weights", choices=WEIGHTS, help="default: int8")
    add(
        "--activations",
        choices=ACTIVATIONS,
        help="default: int8 where that works; float needs no inputs",
    )
    add("--io", choices=IO_TYPES, help="of the inputs and outputs (default: as the activations)")
    add(
        "--block-size",
        type=options.positive,
        metavar="N",
        help="int4 weights with a scale for every N, and float activations",
    )
    add(
        "--per-tensor-dense",
        action="store_true",
        help="one scale for the weights of a FULLY_CONNECTED, for older runtimes",
    )
    add = parser.add_argument_group("accuracy").add_argument
    add(
        "--min-snr",
        type=options.number,
        metavar="DB",
        help="move layers to more bits until each output has this signal-to-noise ratio",
    )
    add(
        "--min-agreement",
        type=options.number,
        metavar="SHARE",
        help="likewise, until this share of the top classes stays the same",
    )
    add(
        "--keep",
        action="append",
        default=[],
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="LAYER",
        help="leave a layer float: its number, its operator or a part of its name",
    )
    add(
        "--no-equalize",
        dest="equalize",
        action="store_false",
        help="leave channels as they are: a network with swishes is faster, and less accurate",
    )
    options.add_input_options(parser)
    options.add_model_options(parser, compiled=False, precision=False)


def main(arguments: argparse.Namespace) -> int:
    fields = {field.name for field in dataclasses.fields(Recipe)}  # which the options are named for
    recipe = Recipe(**{name: value for name, value in vars(arguments).items() if name in fields})
    model = LoadedModel(
        arguments.model,
        options.model_options(arguments),
        options.input_options(arguments),
        or_largest=not arguments.inputs and names_a_container(arguments.output),
    )
    inputs = arguments.inputs or None
    report = quantize_loaded(model, inputs, arguments.output, recipe, terminal.progress)
    if arguments.json:
        figures = {name: value for name, value in vars(report).items() if name != "content"}
        terminal.show_json({"output": arguments.output, **figures})
    else:
        _show_figures(report)
        _show_recipe(report)
        _show_worst_layers(report.layers)
        _show_exceptions(report.layers)
    terminal.tell_all(report.notes, report.warnings)
    for cause in report.skipped:
        terminal.tell(f"skipped {cause}")
    return 1 if report.skipped else 0


def _show_figures(report: Report) -> None:
    before, after = report.bytes_before, report.bytes_after
    rows = [["bytes", f"{before:,}", f"{after:,}", f"{after / before:.2f}"]]
    if report.seconds_before and report.seconds_after:
        times = (
            f"{1000 * seconds:.3f}" for seconds in (report.seconds_before, report.seconds_after)
        )
        rows.append(["ms in qrt", *times, f"{report.seconds_after / report.seconds_before:.2f}"])
    header = ("", "float", "quantized", "ratio")
    terminal.show_table(header, rows, right=header[1:])
    if not report.checked_on:
        terminal.show(
            "give inputs to measure its speed and accuracy, and to round its weights better"
        )
        return
    figures = []
    if report.snr is not None:
        figures.append(f"signal to noise {report.snr:.1f} dB")
    cosines = [output.cosine for output in report.outputs if output.cosine is not None]
    if cosines:
        figures.append(f"cosine {min(cosines):.4f}")
    is_embedding = report.answers == "top class" and report.outputs[0].cosine is not None
    if report.agreement is not None and not is_embedding:
        figures.append(f"same {report.answers} {report.agreement:.1%}")
    counts = f"calibrated on {report.calibrated_on} inputs, checked on {report.checked_on}"
    terminal.show(f"{counts}: {', '.join(figures) or 'the outputs have nothing to compare'}")


def _show_recipe(report: Report) -> None:
    activations = f"{report.activations} activations"
    if report.activations == "float32":
        activations = "float activations (dynamic range)"
    terminal.show(f"recipe: {report.weights} weights, {activations}")
    for reason in report.reasons:
        terminal.show(f"  {reason}")


def _show_worst_layers(layers: list[LayerReport]) -> None:
    measured = sorted(
        (layer for layer in layers if layer.snr is not None), key=lambda x: x.snr or 0
    )
    rows = [
        [
            layer.index,
            layer.operator,
            _types(layer),
            f"{layer.snr:.1f}",
            layer.cause,
            terminal.shortened(layer.name),
        ]
        for layer in measured[:_WORST_LAYERS]
    ]
    if rows:
        terminal.show()
        header = ("layer", "operator", "types", "own dB", "mostly from", "name")
        terminal.show_table(header, rows, right=("layer", "own dB"))


def _show_exceptions(layers: list[LayerReport]) -> None:
    numbers = defaultdict(list)
    for layer in layers:
        if layer.reason:
            numbers[layer.operator, _types(layer), layer.reason].append(str(layer.index))
    if numbers:
        terminal.show()
    for (operator, types, reason), found in numbers.items():
        verb = "stays float" if types == "float32" else f"is {types}"
        terminal.show(f"layer {some_of(found)}: {operator} {verb}, as {reason}")


def _types(layer: LayerReport) -> str:
    if layer.weights in (None, layer.activations):
        return layer.activations
    return f"{layer.weights} x {layer.activations}"
