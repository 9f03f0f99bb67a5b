"""What half precision costs in accuracy, against the same model in float32."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import numpy as np

from qrt.diagnose.compare import Difference
from qrt.diagnose.layers import same_top_class
from qrt.diagnose.plans import half_format
from qrt.diagnose.quantization import Power
from qrt.diagnose.samples import Case
from qrt.errors import naming
from qrt.numerics import FLOAT32
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import Executor, plan_for


@dataclass(frozen=True)
class OutputLoss:
    name: str
    type: str
    snr: float | None  # in decibels, of floats. It is infinite where no noise shows in float32.
    largest_difference: float
    same_top_class: int | None  # in how many runs, if the output is one vector


@dataclass(frozen=True)
class PrecisionReport:
    half: str | None  # the format of the products' factors. None if all of them kept float32.
    runs: int
    outputs: list[OutputLoss]


def compare_precisions(model: LoadedModel, cases: Iterable[Case]) -> PrecisionReport:
    """Both sides start each case from a fresh state."""
    exact = Executor(model.model, **asdict(replace(model.options, precision=FLOAT32)))
    powers, differences = [Power() for _ in model.outputs], [Difference() for _ in model.outputs]
    agreements, half, runs = defaultdict[int, int](int), None, 0
    for case in cases:
        with naming(case.name):
            sides = [_fresh_run(executor, case) for executor in (exact, model.executor)]
            half = half or half_format(plan_for(model.executor, case.arrays, exact=False)[0])
        runs += 1
        for at, (want, got) in enumerate(zip(*sides)):
            differences[at].add(got, want, tolerance=0)
            if want.dtype.kind == "f":
                # Where rounding has changed a shape, as a detector's count, all of it is noise.
                powers[at].add(want, got if got.shape == want.shape else np.zeros_like(want))
            if (same := same_top_class(got, want)) is not None:
                agreements[at] += same
    outputs = [
        OutputLoss(
            tensor.name,
            tensor.type,
            powers[at].decibels() if tensor.dtype.kind == "f" else None,
            differences[at].largest,
            agreements.get(at),
        )
        for at, tensor in enumerate(model.outputs)
    ]
    return PrecisionReport(half, runs, outputs)


def _fresh_run(executor: Executor, case: Case) -> list[np.ndarray]:
    executor.reset_state()
    return list(executor.run(*case.arrays))
