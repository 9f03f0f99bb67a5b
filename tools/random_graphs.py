"""Hold native code to NumPy on random graphs, for longer than the tests do.

    python -m tools.random_graphs [--minutes N] [--first-seed N] [--kinds NAME...]
        [--export-for TARGET...]

Each graph draws an instruction set, and a product also a precision. It runs if this processor has
that set, and is otherwise only compiled. A failure names its kind and its seed, which repeat it.

With `--export-for`, it draws one of those targets, and runs in a C program. A graph that
`qrt export` refuses, or that passes a capacity, is counted apart.
"""

from __future__ import annotations

import argparse
import faulthandler
import itertools
import os
import random
import sys
import time
from unittest import mock

from qrt.numerics import PRECISIONS
from tests.compiler.layouts import (
    assert_compiles,
    assert_exported,
    assert_matches_numpy,
    half_everywhere,
    random_sample,
)
from tests.compiler.sized_operators import FAMILIES, kinds
from tests.kit.firmware import is_refused
from tests.kit.planning import AVAILABLE, UNDER_PYTHON

_FAMILY_WEIGHT = 6  # They have far more cases than the other operators.
_PRODUCTS = (
    *("attention", "batch_matmul", "fully_connected", "pruned_fully_connected"),
    *("convolution", "large_convolution", "transposed_convolution"),
)


def check(kind: str, seed: int, targets: list[str] | None) -> None:
    sample, draw = random_sample(kind, seed), random.Random(seed).choice
    if targets:
        assert_exported(sample, draw(targets))
        return
    isa = draw(UNDER_PYTHON)
    if isa.half_dot and kind in _PRODUCTS:
        sample = sample._replace(precision=draw(PRECISIONS))
    with half_everywhere():
        if isa not in AVAILABLE:
            assert_compiles(sample, isa)
            return
        with mock.patch.dict(os.environ, QRT_ISA=isa.name):
            assert_matches_numpy(sample)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=5, help="of processor time")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", choices=kinds(), metavar="NAME")
    parser.add_argument("--export-for", nargs="+", metavar="TARGET")
    options = parser.parse_args(arguments)
    families = [make.__name__ for make in FAMILIES]
    turns = options.kinds or [*kinds(), *families * _FAMILY_WEIGHT]
    deadline, done, refused, failed = time.process_time() + 60 * options.minutes, 0, 0, 0
    for seed, kind in enumerate(itertools.cycle(turns), options.first_seed):
        print(f"{kind} {seed}".ljust(50), end="\r", file=sys.stderr)  # in case it crashes
        try:
            check(kind, seed, options.export_for)
        except Exception as error:
            if options.export_for and is_refused(error):
                refused += 1
            else:
                failed += 1
                print(f"{kind} {seed}: {' '.join(repr(error).split())[:300]}", flush=True)
        done += 1
        if time.process_time() > deadline:
            break
    print(f"{done - refused - failed} passed, {refused} refused, {failed} failed".ljust(50))
    return 1 if failed else 0


if __name__ == "__main__":
    faulthandler.enable()
    os.environ["QRT_MAX_CACHE_BYTES"] = "0"  # No graph comes twice.
    sys.exit(main())
