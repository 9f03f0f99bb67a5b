"""Hold qrt to recorded results, in one process, so that it also serves where there is no fork.

    python -m tools.recorded FOLDER [--every N]
        [--skip PATTERN...] [--no-jit | --compile-for ISA...]

A case is NAME.tflite with NAME.npz, which holds the inputs `in0`, `in1`..., for each numerics
profile the outputs `tflite_out0`..., and the `tolerance` of floats as a share of the largest one.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import qrt
from qrt.numerics import PROFILES


def series(arrays: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    keys = (f"{prefix}{number}" for number in itertools.count())
    return [arrays[key] for key in itertools.takewhile(arrays.__contains__, keys)]


def check(model: Path, jit: bool) -> None:
    """Raises AssertionError if an output differs."""
    with np.load(model.with_suffix(".npz")) as file:
        arrays = dict(file)
    for profile in PROFILES:
        if recorded := series(arrays, f"{profile}_out"):
            executor = qrt.Executor(model, numerics=profile, jit=jit, threads=1)
            for got, want in zip(executor.run(*series(arrays, "in")), recorded, strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{profile}: wrong type"
                if want.dtype.kind in "fc":
                    largest = np.abs(want[np.isfinite(want)]).max(initial=1e-6)
                    allowed = arrays["tolerance"] * largest
                    agrees = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
                else:
                    agrees = got == want
                assert agrees.all(), f"{profile}: {(~agrees).sum()} of {want.size} values differ"


def cross_compile(model: Path, names: list[str]) -> None:
    """For instruction sets that this processor need not have. Nothing runs."""
    from qrt.compiler.targets import INSTRUCTION_SETS
    from tests.kit.planning import compiled

    with np.load(model.with_suffix(".npz")) as file:
        shapes = tuple(x.shape for x in series(file, "in"))
    for name in INSTRUCTION_SETS if names == ["all"] else names:
        try:
            compiled(model, INSTRUCTION_SETS[name], shapes)
        except qrt.LimitError:  # A guessed capacity may be the cause, so a run would guess none.
            compiled(model, INSTRUCTION_SETS[name], shapes, capacity_scale=0)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth case")
    parser.add_argument("--no-jit", action="store_true")
    parser.add_argument("--compile-for", nargs="+", metavar="ISA", help="names, or all")
    parser.add_argument("--skip", nargs="+", default=[], help="patterns of file names")
    options = parser.parse_args(arguments)
    found = sorted(options.folder.glob("*.tflite"))[:: options.every]
    models = [model for model in found if not any(map(model.match, options.skip))]
    if not models:
        parser.error(f"there are no cases in {options.folder}")
    failed = 0
    for model in models:
        try:
            if options.compile_for:
                cross_compile(model, options.compile_for)
            else:
                check(model, not options.no_jit)
        except Exception as error:
            failed += 1
            print(f"{model.stem}: {error!r}", flush=True)
    print(f"{len(models) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)  # or NumPy could stand in for a broken JIT
    sys.exit(main())
