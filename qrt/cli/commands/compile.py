"""Compile a model ahead of time, into a file that runs with no compiler and no cache.

It covers every signature at the model's own input shapes, and those of --shape. To run it, give
the model as before, and name the file with --compiled, compiled= or QRT_COMPILED.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qrt.bundle import file, sections
from qrt.bundle.bundle import Bundle
from qrt.bundle.keys import hash_names
from qrt.bundle.request import Request
from qrt.bundle.target import BEST_FIRST, DEFAULT_MOST_THREADS, EXPORTED
from qrt.cli import deploying, options, terminal
from qrt.deploy.precompile import Coverage, precompile
from qrt.errors import InputError, UnsupportedError
from qrt.format.files import file_at
from qrt.graph import Model
from qrt.io.files import check_destination
from qrt.numerics import PRECISIONS, PROFILES
from qrt.writing import writing

EXAMPLES = """
qrt compile model.tflite -o model.qrtc
qrt compile model.tflite --target cortex-a76 --target x86-64-v3 -o model.qrtc
qrt compile encoder.tflite --shape tokens=1,1:512 -o encoder.qrtc
"""

_MOST_SHAPES_LISTED = 4


@dataclass(frozen=True)
class _Plan:
    signature: str
    shapes: list[str]
    numerics: str
    precision: str
    numpy_steps: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    summary = "the cores to divide the work for; any number can run it (default: %(default)s)"
    parser.add_argument(
        "--threads", type=options.positive, default=DEFAULT_MOST_THREADS, metavar="N", help=summary
    )
    group = parser.add_argument_group("what to compile for", "Each can be given several times.")
    names = ", ".join(target.name for target in BEST_FIRST)
    for option, metavar, summary in (
        ("--target", "NAME", f"a processor (default: this one), such as {names}"),
        (
            "--shape",
            "INPUT=SIZES",
            "an input's name or position, and its sizes or ranges: 0=1,1:512",
        ),
        ("--tensor", "NAME", "also for an Executor that has these names or indices as its outputs"),
        ("--feedback", "OUTPUT=INPUT", "also for an Executor with this feedback"),
    ):
        group.add_argument(option, action="append", default=[], metavar=metavar, help=summary)
    summary = "whose arithmetic to reproduce"
    group.add_argument("--numerics", action="append", choices=list(PROFILES), help=summary)
    summary = "of float products (default: float32)"
    group.add_argument("--precision", action="append", choices=PRECISIONS, help=summary)


def main(arguments: argparse.Namespace) -> int:
    _refuse_targets_without_python(arguments.target)
    named = (deploying.target(name, BEST_FIRST) for name in arguments.target or ["native"])
    targets = [target._replace(threads=arguments.threads) for target in named]
    coverage = Coverage(
        arguments.numerics or Coverage.numerics,
        arguments.precision or Coverage.precisions,
        deploying.shapes(arguments),
        deploying.tensors(arguments),
        deploying.feedback(arguments),
    )
    check_destination(arguments.output, [file_at(arguments.model), *arguments.model.rglob("*")])
    deploying.require_llvm()
    if "blake3" not in hash_names():  # The file would differ from one that another machine makes.
        raise UnsupportedError("compiling needs blake3: pip install blake3")
    notes: list[str] = []
    with writing(arguments.output) as output:
        terminal.tell_of_compiling()
        bundles = precompile(arguments.model, targets, coverage, notes)
        names = [bundle.target.name for bundle in next(iter(bundles.values())) if bundle.target]
        pieces = file.pieces(bundles, _options(names, arguments.threads, coverage))
        output.writelines(pieces)
    terminal.tell_all(notes, ())
    plans = [plan for model, own in bundles.items() for plan in _plans(model, own[0])]
    size = sections.size_of(pieces)
    if arguments.json:
        terminal.show_json(
            {"file": arguments.output, "bytes": size, "targets": names, "plans": plans}
        )
    else:
        terminal.show(f"{arguments.output}: {size:,} bytes, for {', '.join(names)}")
        rows = dict.fromkeys(
            (x.signature, _listed(x.shapes), x.numerics, x.precision, x.numpy_steps) for x in plans
        )
        header = ["signature", "shapes", "numerics", "precision", "NumPy steps"]
        terminal.show_table(header, rows, right=header[-1:])
    return 0


def _refuse_targets_without_python(names: Iterable[str]) -> None:
    for target in (x for x in EXPORTED if x not in BEST_FIRST):
        if not {target.name, *target.aliases}.isdisjoint(names):
            raise InputError(f"{target.name} runs no Python: use qrt export for it")


def _options(targets: list[str], threads: int, coverage: Coverage) -> list[str]:
    """With the defaults spelled out, so that they hold on another machine, and beside more."""
    values: dict[str, Iterable[object]] = {
        "--target": targets,
        "--threads": [] if threads == DEFAULT_MOST_THREADS else [threads],
        "--numerics": sorted(set(coverage.numerics)),
        "--precision": sorted(set(coverage.precisions)),
        "--shape": coverage.shapes,
        "--tensor": coverage.outputs,
        "--feedback": map("=".join, coverage.feedback.items()),
    }
    return [word for option, own in values.items() for x in own for word in (option, str(x))]


def _plans(model: Model, bundle: Bundle) -> list[_Plan]:
    """Without those that only take over when a guard fails."""
    plans: dict[Request, _Plan] = {}
    for request, image in bundle.images.items():
        plan = _Plan(
            _name_of(model, request.graph),
            [",".join(map(str, shape)) for shape in request.shapes],
            request.numerics,
            request.precision,
            len(image.manifest.numpy_steps),
        )
        plans.setdefault(request._replace(capacity_scale=1), plan)
    return [*plans.values()]


def _name_of(model: Model, graph: int) -> str:
    keys = [key for key, signature in model.signatures.items() if signature.graph == graph]
    return keys[0] if keys else "(initial state)" if graph else "(first graph)"


def _listed(shapes: list[str]) -> str:
    rest = len(shapes) - _MOST_SHAPES_LISTED
    return " ".join(shapes[:_MOST_SHAPES_LISTED]) + (f" and {rest} more" if rest > 0 else "")
