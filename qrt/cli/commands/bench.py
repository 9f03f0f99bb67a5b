"""Time models, beside ai-edge-litert or tflite-runtime where one is installed.

Each side does what a user's loop does: take the inputs, run, and hand back the
outputs. A ratio is qrt's time over the peer's, so below 1 qrt is faster.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from qrt.cli import options, terminal
from qrt.diagnose.bench import ROUNDS, Timing, bench, code_for, mean_ratios, processor
from qrt.diagnose.peer import NoPeerError, Peer, PeerVersion
from qrt.diagnose.samples import one_case
from qrt.errors import naming
from qrt.numerics import HALF
from qrt.predict.loaded import LoadedModel

EXAMPLES = """
qrt bench model.tflite
qrt bench models/*.tflite --reference --threads 2
qrt bench detector.tflite --input street.jpg --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL")
    add(
        "--input",
        action="append",
        default=[],
        metavar="FILE",
        help="as for qrt run, once for each input (default: random values)",
    )
    add("--reference", action="store_true", help="also time the peer's reference kernels")
    add(
        "--rounds",
        type=options.positive,
        default=ROUNDS,
        metavar="N",
        help="turns for each side (default: %(default)s)",
    )
    options.add_peer_option(parser)
    options.add_input_options(parser)
    options.add_model_options(parser, threads=1)


def main(arguments: argparse.Namespace) -> int:
    chosen = options.model_options(arguments), options.input_options(arguments, any_rate=True)
    # A bad file is found before any time is spent.
    waiting = [LoadedModel(path, *chosen) for path in arguments.models]
    peer = _find_peer(arguments)
    kernels = ["xnnpack", *["reference"] * arguments.reference] if peer else []
    timings, codes = [], []
    for path in arguments.models:
        if sys.stderr.isatty():  # not a progress bar, whose thread would take time from qrt's turn
            terminal.tell(f"timing {path}")
        model = waiting.pop(0)
        with naming(path):
            case = one_case(model, arguments.input)
            terminal.tell_all((), case.warnings)
            timing = bench(model, case.arrays, kernels, arguments.peer_python, arguments.rounds)
        timings.append(timing)
        codes.append(code_for(model, case.arrays))
        failures = (f"{path}, {name}: {why}" for name, why in timing.failures.items())
        notes = [
            f"{path}: XNNPACK takes none of it, so the peer ran its {one.kernels} kernels"
            for name, one in timing.peers.items()
            if one.kernels != name
        ]
        if arguments.precision == HALF and not codes[-1].half:
            notes.append(f"{path}: {options.STAYS_FLOAT32}")
        terminal.tell_all(notes, failures)
    cpu, means = processor(), mean_ratios(timings)
    isa, half = (" and ".join(dict.fromkeys(filter(None, x))) or None for x in zip(*codes))
    if arguments.json:
        models = [
            {"model": path, "half": code.half, **vars(one)}
            for path, code, one in zip(arguments.models, codes, timings)
        ]
        setting = {"cpu": cpu, "isa": isa, "threads": arguments.threads, "peer": peer}
        terminal.show_json({**setting, "models": models, "mean_ratios": means})
    else:
        threads = f"{arguments.threads} thread{'s' * (arguments.threads > 1)}"
        setup = ", ".join(filter(None, [cpu, isa or "NumPy", half, threads]))
        terminal.show(setup + (f"; {peer}" if peer else ""))
        _show_table(arguments.models, timings, kernels, means)
    return 0


def _find_peer(arguments: argparse.Namespace) -> PeerVersion | None:
    try:
        with Peer(arguments.peer_python) as peer:
            return peer.version
    except NoPeerError:
        if arguments.peer_python or arguments.reference:
            raise
        terminal.tell("to time a peer too, pip install ai-edge-litert")
        return None


def _show_table(
    paths: Sequence[Path], timings: list[Timing], kernels: list[str], means: Mapping[str, float]
) -> None:
    header = ["model", "qrt ms", *(cell for name in kernels for cell in (f"{name} ms", "ratio"))]
    names_differ = len({path.stem for path in paths}) == len(paths)
    rows = []
    for path, timing in zip(paths, timings):
        rows.append([path.stem if names_differ else str(path), f"{timing.seconds * 1e3:.3f}"])
        for peer in map(timing.peers.get, kernels):
            rows[-1] += [f"{peer.seconds * 1e3:.3f}", f"{peer.ratio:#.2g}"] if peer else ["-", "-"]
    if means and len(paths) > 1:
        rows.append(["geometric mean", ""])
        for name in kernels:
            rows[-1] += ["", f"{means[name]:#.2g}" if name in means else "-"]
    terminal.show_table(header, rows, right=header[1:])
