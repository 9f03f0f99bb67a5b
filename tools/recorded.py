"""Hold qrt to recorded results, in one process, so that it also serves where there is no fork.

    python -m tools.recorded FOLDER [--every N] [--skip PATTERN...] [--threads N]
        [--no-jit | --compile-for ISA... | --export-for TARGET...] [--compiled FOLDER]

A case is NAME.tflite with NAME.npz, which holds the inputs `in0`, `in1`..., for each numerics
profile the outputs `tflite_out0`..., and the `tolerance` of floats as a share of the largest one.

For a machine with no compiler, `--compile-for` with `--compiled` saves a precompiled file for each
case. There, `--compiled` alone runs from those, and a case that its file does not serve fails.

`--export-for` links each case into a C program, and runs that. A case that `qrt export` refuses, or
that passes a capacity, is counted apart.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import qrt
from qrt import cli
from qrt.compiler.targets import INSTRUCTION_SETS
from qrt.numerics import PROFILES
from tests.compiler.harness import eager_threads
from tests.kit.firmware import Firmware, is_refused, shapes_of
from tests.kit.planning import UNDER_PYTHON, compiled, target_of


def series(arrays: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    keys = (f"{prefix}{number}" for number in itertools.count())
    return [arrays[key] for key in itertools.takewhile(arrays.__contains__, keys)]


def arrays_of(model: Path) -> dict[str, np.ndarray]:
    with np.load(model.with_suffix(".npz")) as file:
        return dict(file)


def check(model: Path, **options) -> None:
    """Raises AssertionError if an output differs, and a warning if a compiler or file fails."""
    arrays = arrays_of(model)
    for profile in PROFILES:
        if recorded := series(arrays, f"{profile}_out"):
            executor = qrt.Executor(model, numerics=profile, **options)
            compare(executor.run(*series(arrays, "in")), recorded, arrays["tolerance"], profile)


def check_export(model: Path, target: str) -> None:
    """Under the first profile that is recorded."""
    arrays = arrays_of(model)
    inputs, profile = series(arrays, "in"), next(x for x in PROFILES if f"{x}_out0" in arrays)
    firmware = Firmware(model, target, numerics=profile, shapes=shapes_of(inputs))
    (run,) = firmware.run(inputs)
    firmware.require_no_fault(run)
    compare(run.outputs, series(arrays, f"{profile}_out"), arrays["tolerance"], target)


def compare(outputs: Sequence, recorded: Sequence, tolerance: np.ndarray, label: str) -> None:
    for got, want in zip(outputs, recorded, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{label}: wrong type"
        if want.dtype.kind in "fc":
            allowed = tolerance * np.abs(want[np.isfinite(want)]).max(initial=1e-6)
            agrees = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
        else:
            agrees = got == want
        assert agrees.all(), f"{label}: {(~agrees).sum()} of {want.size} values differ"


def cross_compile(model: Path, names: list[str]) -> None:
    """For instruction sets that this processor need not have. Nothing runs."""
    shapes = tuple(x.shape for x in series(arrays_of(model), "in"))
    for name in names:
        try:
            compiled(model, INSTRUCTION_SETS[name], shapes)
        except qrt.LimitError:  # A guessed capacity may be the cause, so a run would guess none.
            compiled(model, INSTRUCTION_SETS[name], shapes, capacity_scale=0)


def save_compiled(model: Path, names: list[str], path: Path) -> None:
    """By `qrt compile`, for the case's shapes and profiles."""
    arrays = arrays_of(model)
    inputs = enumerate(series(arrays, "in"))
    options = [
        *(f"--target={target_of(INSTRUCTION_SETS[name]).name}" for name in names),
        *(f"--numerics={profile}" for profile in PROFILES if f"{profile}_out0" in arrays),
        *(f"--shape={at}={','.join(map(str, x.shape))}" for at, x in inputs),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["compile", str(model), *options, "--json", "-o", str(path)]) == 0


def run_case(model: Path, options: argparse.Namespace) -> None:
    path = options.compiled and options.compiled / f"{model.stem}.qrtc"
    every = [isa.name for isa in UNDER_PYTHON]
    names = every if options.compile_for == ["all"] else options.compile_for
    if options.export_for:
        for target in options.export_for:
            check_export(model, target)
    elif names and path:
        save_compiled(model, names, path)
    elif names:
        cross_compile(model, names)
    else:
        sharing = eager_threads() if options.threads > 1 else contextlib.nullcontext()
        with sharing, warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)  # or NumPy could stand in unnoticed
            check(model, jit=not options.no_jit, threads=options.threads, compiled=path)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth case")
    parser.add_argument("--no-jit", action="store_true")
    parser.add_argument("--compile-for", nargs="+", metavar="ISA", help="names, or all")
    parser.add_argument("--export-for", nargs="+", metavar="TARGET")
    parser.add_argument("--compiled", type=Path, metavar="FOLDER", help="of precompiled files")
    parser.add_argument("--threads", type=int, default=1, help="that share even the smallest step")
    parser.add_argument("--skip", nargs="+", default=[], help="patterns of file names")
    options = parser.parse_args(arguments)
    found = sorted(options.folder.glob("*.tflite"))[:: options.every]
    models = [model for model in found if not any(map(model.match, options.skip))]
    if not models:
        parser.error(f"there are no cases in {options.folder}")
    failed = refused = 0
    for model in models:
        try:
            run_case(model, options)
        except Exception as error:
            is_refusal = bool(options.export_for) and is_refused(error)
            refused, failed = refused + is_refusal, failed + (not is_refusal)
            print(f"{model.stem}{' is refused' * is_refusal}: {error!r}", flush=True)
    print(f"{len(models) - failed - refused} passed, {refused} refused, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
