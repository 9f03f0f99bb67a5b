"""Show each layer's time beside its floor, and whether it ran as native code or in NumPy."""

from __future__ import annotations

import argparse
from pathlib import Path

from qrt.cli import options, terminal
from qrt.diagnose.profiling import RUNS, LayerTime, Profile, profile
from qrt.diagnose.samples import one_case
from qrt.io.files import check_destination, to_json
from qrt.predict.loaded import LoadedModel
from qrt.writing import writing

EXAMPLES = """
qrt profile model.tflite
qrt profile detector.tflite street.jpg --threads 2 --trace trace.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("inputs", nargs="*", metavar="INPUT", help="as for qrt run (default: random values)")
    add(
        "--runs",
        type=options.positive,
        default=RUNS,
        metavar="N",
        help="each time is the median of so many (default: %(default)s)",
    )
    add("--trace", type=Path, metavar="FILE", help="write one run as a Chrome trace, in JSON")
    options.add_input_options(parser)
    options.add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    model = LoadedModel(
        arguments.model,
        options.model_options(arguments),
        options.input_options(arguments, any_rate=True),
    )
    if arguments.trace:
        sources = model.find_sources(arguments.inputs)
        read = (path for source in sources for _, path in source.files)
        check_destination(arguments.trace, [*model.files, *read])
    case = one_case(model, arguments.inputs)
    terminal.tell_all((), case.warnings)
    found = profile(model, case.arrays, arguments.runs)
    if arguments.trace:
        with writing(arguments.trace) as file:
            file.write(to_json(found.chrome_trace()).encode())
    if arguments.json:
        terminal.show_json({key: value for key, value in vars(found).items() if key != "steps"})
    else:
        _show(found)
    return 0


def _show(found: Profile) -> None:
    numbers = ("layer", "us", "share", "GMAC/s", "floor")
    header = ("layer", "operator", "output", *numbers[1:], "bound", "ran")
    terminal.show_table(header, map(_row, found.layers), right=numbers)
    terminal.show(
        f"{found.seconds * 1e3:.3f} ms step by step, "
        f"{found.whole_seconds * 1e3:.3f} ms as a whole: "
        f"{found.multiply_adds / found.whole_seconds / 1e9:.1f} GMAC/s, "
        f"in an arena of {found.arena_bytes:,} bytes"
    )
    if found.floor_seconds:
        terminal.show(f"floor: {found.floor_seconds * 1e3:.4f} ms, at {_rates(found)}")
    if found.folded:
        terminal.show(f"operators that became constants: {found.folded}")


def _rates(found: Profile) -> str:
    products = found.peak_multiply_adds_per_second
    rates = [f"{rate / 1e9:.0f} GMAC/s in {type}" for type, rate in products.items()]
    reads = found.peak_bytes_per_second.values()
    slowest, fastest = (f"{extreme(reads) / 1e9:.0f}" for extreme in (min, max))
    span = fastest if slowest == fastest else f"{slowest} to {fastest}"
    return ", ".join([*rates, f"{span} GB/s"])


def _row(layer: LayerTime) -> list[object]:
    speed = layer.multiply_adds_per_second
    return [
        layer.index,
        layer.operator,
        terminal.shortened(layer.output),
        *((f"{layer.seconds * 1e6:.1f}", f"{layer.share:.1%}") if layer.seconds else ("", "")),
        f"{speed / 1e9:.1f}" if speed else "",
        "" if layer.floor_seconds is None else f"{layer.floor_seconds * 1e6:.1f}",
        layer.bound or "",
        layer.ran if layer.fused_into is None else f"fused into {layer.fused_into}",
    ]
