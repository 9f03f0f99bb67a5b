"""Where the time of a run goes, operator by operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qrt.diagnose.peer.worker import burst
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import plan_for
from qrt.runtime.plan import StepTiming

RUNS = 20


@dataclass
class LayerTime:
    """A step that runs several operators counts for the first of them."""

    index: int
    operator: str
    output: str  # its type and shape
    multiply_adds: int
    seconds: float = 0.0
    share: float = 0.0
    multiply_adds_per_second: float | None = None
    ran: str = "free"  # "native", "numpy", "fused" into another, or "free" as a change of strides
    fused_into: int | None = None


@dataclass(frozen=True)
class Profile:
    layers: list[LayerTime]
    seconds: float  # of the steps, each called alone
    whole_seconds: float  # of an ordinary run, in which neighbouring native steps are one call
    multiply_adds: int
    arena_bytes: int
    folded: int  # operators that became constants
    steps: Sequence[StepTiming] = field(repr=False)  # of the run with the median time

    def chrome_trace(self) -> dict[str, Any]:
        """For chrome://tracing and Perfetto. Times are in microseconds."""
        layers = {layer.index: layer for layer in self.layers}
        events = [
            {
                "name": " + ".join(f"{at} {layers[at].operator}" for at in step.operators),
                "cat": "native" if step.native else "numpy",
                "ph": "X",
                "ts": step.start * 1e6,
                "dur": step.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": {"output": layers[step.operators[0]].output},
            }
            for step in self.steps
        ]
        return {"traceEvents": events}


def profile(model: LoadedModel, inputs: Sequence[np.ndarray], runs: int = RUNS) -> Profile:
    """Each time is the median of `runs`. Of a batch that runs sample by sample, it times one."""
    plan, arrays = plan_for(model.executor, inputs)
    whole_seconds = burst(lambda: plan.run(arrays))
    timings = [plan.time_steps(arrays) for _ in range(runs)]
    configured = plan.configured
    layers = {
        call.index: LayerTime(
            call.index,
            call.operator.name,
            ", ".join(str(configured.tensors[at]) for at in call.results),
            call.layer.multiply_adds if call.layer else 0,
        )
        for call in configured.calls
    }
    medians = np.median([[step.seconds for step in steps] for steps in timings], axis=0)
    for step, seconds in zip(timings[0], medians.tolist()):
        first, *others = (layers[at] for at in step.operators)
        first.seconds += seconds
        first.fused_into = None
        first.ran = "native" if step.native and first.ran != "numpy" else "numpy"
        for other in others:
            if other.ran == "free":
                other.ran, other.fused_into = "fused", first.index
    total = float(medians.sum())
    for layer in layers.values():
        if layer.seconds:
            layer.share = layer.seconds / total
            layer.multiply_adds_per_second = layer.multiply_adds / layer.seconds or None
    timings.sort(key=lambda steps: sum(step.seconds for step in steps))
    return Profile(
        list(layers.values()),
        total,
        whole_seconds,
        sum(layer.multiply_adds for layer in layers.values()),
        plan.arena_bytes,
        len(configured.graph.operators) - len(layers),
        timings[runs // 2],
    )
