"""Check qrt against a real LiteRT, tflite-runtime or TFLite Micro, and exit with 1 if they differ.

Without INPUT, it runs seeded random inputs. Given a float model and its quantized
form, it needs no peer, and ranks the layers by the accuracy that they lose. With
--precision half, it needs none either, and shows what that costs beside float32.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from qrt.cli import options, terminal
from qrt.diagnose.compare import TOLERANCE, Comparison, Difference, LayerReport, compare
from qrt.diagnose.peer import KERNELS, Peer
from qrt.diagnose.plot import save_plot
from qrt.diagnose.precision import PrecisionReport, compare_precisions
from qrt.diagnose.quantization import QuantizationReport, compare_quantized, scaled_as_twin
from qrt.diagnose.samples import Case, random_cases, read_cases
from qrt.errors import InputError
from qrt.format import c_array
from qrt.format.containers import MANIFEST, MODEL_SUFFIXES
from qrt.format.files import file_at
from qrt.io.charts import check_chart
from qrt.io.files import check_destination
from qrt.numerics import HALF
from qrt.predict.loaded import LoadedModel
from qrt.predict.scaling import require_agreement

EXAMPLES = """
qrt compare model.tflite photo.jpg
qrt compare model.tflite --random 100 --kernels xnnpack
qrt compare model.tflite --layers --peer-python old-env/bin/python
qrt compare model.tflite --numerics micro --layers
qrt compare float.tflite int8.tflite photos/ --plot loss.png
qrt compare float.tflite photos/ --precision half
"""

_RANDOM_RUNS = 10
_MODEL_SUFFIXES = (*MODEL_SUFFIXES, ".zip", *c_array.SUFFIXES, ".ino")
_FOR_A_PEER = ("kernels", "layers", "tolerance", "peer_python")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="or FLOAT and QUANTIZED")
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="as for qrt run")
    group = parser.add_argument_group("against a peer")
    add = group.add_argument
    add("--kernels", choices=list(KERNELS), help="the peer's (default: reference)")
    add("--layers", action="store_true", default=None, help="compare every operator's result")
    add("--random", type=options.positive, metavar="N", help=f"runs (default: {_RANDOM_RUNS})")
    add("--seed", type=options.natural, metavar="N", help="of the first random run (default: 0)")
    add(
        "--tolerance",
        type=options.number,
        metavar="SHARE",
        help="for floats, of a tensor's largest magnitude "
        f"(default: {TOLERANCE}, at the outputs or else in each layer alone)",
    )
    options.add_peer_option(group)
    add = parser.add_argument_group("float against quantized").add_argument
    add("--plot", type=Path, metavar="FILE", help="draw the layers as .png, .svg or .pdf")
    options.add_input_options(parser)
    options.add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    is_pair = arguments.inputs and _is_a_model(arguments.inputs[0])
    if is_pair:
        return _with_quantized(arguments)
    if arguments.plot:
        raise InputError("--plot needs two models: qrt compare FLOAT QUANTIZED INPUT...")
    if arguments.inputs and (arguments.random or arguments.seed is not None):
        raise InputError("--random and --seed make the inputs: leave them out, or the files")
    return _with_float32(arguments) if arguments.precision == HALF else _with_peer(arguments)


def _is_a_model(name: str) -> bool:
    """As opposed to an input, which may stand in the same place."""
    return file_at(Path(name)).suffix.lower() in _MODEL_SUFFIXES or Path(name, MANIFEST).is_file()


def _cases(model: LoadedModel, arguments: argparse.Namespace) -> Iterable[Case]:
    if arguments.inputs:
        return read_cases(model, arguments.inputs)
    return random_cases(model, arguments.random or _RANDOM_RUNS, arguments.seed or 0)


def _refuse(arguments: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} is for a peer, and {reason}")


def _with_peer(arguments: argparse.Namespace) -> int:
    tolerance = arguments.tolerance
    if tolerance is not None and tolerance < 0:
        raise InputError("--tolerance cannot be negative")
    with Peer(arguments.peer_python, arguments.numerics, micro=True) as peer:
        # XNNPACK is compared with what users get.
        usual = "default" if arguments.kernels == "xnnpack" else peer.version.numerics
        numerics = arguments.numerics or usual
        chosen = replace(options.model_options(arguments), numerics=numerics)
        model = LoadedModel(
            arguments.model, chosen, options.input_options(arguments, any_rate=True)
        )
        with _announced(_cases(model, arguments), arguments) as shown:
            kernels, layers = arguments.kernels or "reference", bool(arguments.layers)
            found = compare(model, peer, shown, kernels=kernels, layers=layers, tolerance=tolerance)
    if found.kernels != kernels:
        terminal.tell(f"XNNPACK takes none of this model, so the {found.kernels} kernels ran")
    if arguments.json:
        first = found.first_layer and found.first_layer.index
        terminal.show_json({"matches": found.matches, "first_layer": first, **vars(found)})
    else:
        _show_outputs(found)
        if layers or not found.matches:
            _show_layers(found)
    if not found.matches:
        _explain(found)
    elif found.drifting_inputs:
        terminal.tell(
            f"passed: floats drift past the default tolerance in {len(found.drifting_inputs)} of "
            f"{_runs(found.runs)}, but each layer alone matches, so only roundings have added up. "
            "An explicit --tolerance is strict"
        )
    return int(not found.matches)


def _with_float32(arguments: argparse.Namespace) -> int:
    _refuse(arguments, _FOR_A_PEER, "--precision half is compared with qrt's own float32")
    chosen = options.model_options(arguments), options.input_options(arguments, any_rate=True)
    model = LoadedModel(arguments.model, *chosen)
    with _announced(_cases(model, arguments), arguments) as shown:
        report = compare_precisions(model, shown)
    (terminal.show_json if arguments.json else _show_precisions)(report)
    if not report.half:
        terminal.tell(options.STAYS_FLOAT32)
    return 0


def _with_quantized(arguments: argparse.Namespace) -> int:
    _refuse(arguments, (*_FOR_A_PEER, "random", "seed"), "two models need none")
    paths, names = (arguments.model, Path(arguments.inputs[0])), arguments.inputs[1:]
    if not names:
        raise InputError("name some real inputs: random ones say little about quantization")
    chosen = options.model_options(arguments), options.input_options(arguments)
    original, quantized = (LoadedModel(path, *chosen) for path in paths)
    if arguments.plot:
        check_chart(arguments.plot)
        read = (path for source in original.find_sources(names) for _, path in source.files)
        check_destination(arguments.plot, [*paths, *read])
    original = scaled_as_twin(original, quantized)
    require_agreement(original, original.find_sources(names))
    cases = read_cases(original, names)
    with _announced(cases, arguments) as shown:
        report = compare_quantized(original, quantized, shown)
    if arguments.plot:
        title = f"{paths[1].name} against {paths[0].name}, {_runs(report.runs)}"
        save_plot(arguments.plot, report, title)
    if arguments.json:
        terminal.show_json(replace(report, layers=report.ranked()))
    else:
        _show_losses(report)
    return 0


@contextlib.contextmanager
def _announced(cases: Iterable[Case], arguments: argparse.Namespace) -> Iterator[Iterable[Case]]:
    """With a progress bar, how the first was read, and the first warnings."""

    def announce() -> Iterator[Case]:
        notes, warnings = not arguments.json, True
        for case in cases:
            terminal.tell_all(case.notes if notes else (), case.warnings if warnings else ())
            notes, warnings = False, warnings and not case.warnings
            yield case

    total = None if arguments.inputs else arguments.random or _RANDOM_RUNS
    with terminal.progress(announce(), total, "comparing") as tracked:
        yield tracked


def _show_outputs(found: Comparison) -> None:
    terminal.show(
        f"qrt ({found.numerics} numerics) against {found.peer} ({found.kernels} kernels), "
        f"{_runs(found.runs)}"
    )
    if not found.runs:
        return
    header = ("output", "type", "values", "differ", "by up to", "same top class")
    rows = [
        (
            output.name,
            output.type,
            output.difference.values,
            *_cells(output.difference),
            "" if output.same_top_class is None else f"{output.same_top_class} of {found.runs}",
        )
        for output in found.outputs
    ]
    terminal.show_table(header, rows, right=header[2:])


def _show_layers(found: Comparison) -> None:
    differing = [x for x in found.layers if x.total.differing or x.own.differing]
    if differing:
        terminal.show()
        numbers = ("layer", "values", "differ", "by up to", "alone", "alone by")
        layers = [
            (
                layer.index,
                layer.operator,
                layer.total.values,
                *_cells(layer.total),
                *_cells(layer.own),
                _cause(layer),
            )
            for layer in differing
        ]
        terminal.show_table(("layer", "operator", *numbers[1:], "cause"), layers, right=numbers)
    if found.layers:
        terminal.show(f"{len(found.layers) - len(differing)} of {len(found.layers)} layers match")


def _explain(found: Comparison) -> None:
    if names := found.differing_inputs:
        terminal.tell(f"mismatch: in {len(names)} of {_runs(found.runs)}, first on {names[0]}")
    if layer := found.first_layer:
        worst = layer.own if layer.own.differing else layer.total
        terminal.tell(
            f"mismatch: first at layer {layer.index}, {layer.operator} "
            f"{terminal.shortened(layer.tensor)!r}: "
            f"{worst.differing} of {worst.values} values, by up to {worst.largest:.3g}"
        )
    if found.peer_failure:
        terminal.tell(f"error: {found.peer_failure}; qrt ran this input")
    if found.other_kernels:
        flags = " or ".join(f"--kernels {name}" for name in found.other_kernels)
        terminal.tell(f"the peer runs this model with other kernels: try {flags}")
    for fault in found.known_faults:
        terminal.tell(f"a known cause: {found.peer} {fault}")
    if names or layer:
        if found.kernels != "reference":
            terminal.tell("qrt follows the reference kernels, and these round in other ways")
        elif found.numerics != found.peer.numerics:
            terminal.tell(f"this peer's bytes are those of --numerics {found.peer.numerics}")
        if not found.layers:
            terminal.tell("--layers finds the first operator that differs")
        elif not any(row.own.differing for row in found.layers):
            terminal.tell("each layer alone matches: the difference arises between them")


def _show_losses(report: QuantizationReport) -> None:
    numbers = ("layer", "own dB", "total dB", "saturated")
    rows = [
        (
            "" if layer.index is None else layer.index,
            layer.operator,
            *map(_decibels, (layer.own_snr, layer.total_snr)),
            f"{layer.saturation:.2%}",
            terminal.shortened(layer.tensor),
        )
        for layer in report.ranked()
    ]
    terminal.show_table(("layer", "operator", *numbers[1:], "tensor"), rows, right=numbers)
    if report.same_top_class is not None:
        terminal.show(f"the same top class in {report.same_top_class} of {_runs(report.runs)}")
    if report.unpaired:
        layers = ", ".join(map(str, report.unpaired))
        terminal.warn(f"these layers have no counterpart in the float model: {layers}")


def _show_precisions(report: PrecisionReport) -> None:
    terminal.show(f"{report.half or 'half'} against float32, {_runs(report.runs)}")
    header = ("output", "type", "dB", "by up to", "same top class")
    rows = [
        (
            output.name,
            output.type,
            "" if output.snr is None else _decibels(output.snr),
            f"{output.largest_difference:.3g}",
            "" if output.same_top_class is None else f"{output.same_top_class} of {report.runs}",
        )
        for output in report.outputs
    ]
    terminal.show_table(header, rows, right=header[2:])


def _decibels(snr: float) -> str:
    return "exact" if snr == math.inf else f"{snr:.1f}"


def _cause(layer: LayerReport) -> str:
    if layer.known_faults:
        return "known fault"
    return "own" if layer.own.differing else "inherited"


def _cells(difference: Difference) -> tuple[int, str]:
    return difference.differing, f"{difference.largest:.3g}"


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"
