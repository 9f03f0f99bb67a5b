"""Where the time of a run goes, operator by operator, and how little of it the machine needs."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qrt.compiler.ir.values import F32, HALF
from qrt.diagnose import work
from qrt.diagnose.peer.worker import burst
from qrt.diagnose.rates import Rates
from qrt.planning.configure import Call
from qrt.predict.loaded import LoadedModel
from qrt.runtime.executor import plan_for
from qrt.runtime.instance import Instance, StepTiming
from qrt.runtime.jit import jit_target, llvm_problem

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
    traffic_bytes: int | None = None  # These three cover the layers that are fused into it too.
    floor_seconds: float | None = None
    bound: str | None = None  # which sets the floor: "arithmetic" or "memory"


@dataclass(frozen=True)
class Profile:
    layers: list[LayerTime]
    seconds: float  # of the steps, each called alone
    whole_seconds: float  # of an ordinary run, in which neighbouring native steps are one call
    multiply_adds: int
    arena_bytes: int
    folded: int  # operators that became constants
    floor_seconds: float | None
    peak_multiply_adds_per_second: Mapping[str, float]  # by type
    peak_bytes_per_second: Mapping[int, float]  # by the size of the working set
    steps: Sequence[StepTiming] = field(repr=False)  # of the run with the median time

    def chrome_trace(self) -> dict[str, Any]:
        """For chrome://tracing and Perfetto. Times are in microseconds.

        Steps lie end to end, since one in a loop is a single event for all its iterations.
        """
        starts = itertools.accumulate((step.seconds for step in self.steps), initial=0.0)
        layers = {layer.index: layer for layer in self.layers}
        events = [
            {
                "name": " + ".join(f"{at} {layers[at].operator}" for at in step.operators),
                "cat": "native" if step.native else "numpy",
                "ph": "X",
                "ts": start * 1e6,
                "dur": step.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": {"output": layers[step.operators[0]].output},
            }
            for step, start in zip(self.steps, starts)
        ]
        return {"traceEvents": events}


def profile(model: LoadedModel, inputs: Sequence[np.ndarray], runs: int = RUNS) -> Profile:
    """Each time is the median of `runs`. Of a batch that runs sample by sample, it times one."""
    plan, arrays = plan_for(model.executor, inputs)
    whole_seconds = burst(lambda: plan.run(arrays))
    timings = sorted((plan.time_steps(arrays) for _ in range(runs)), key=_total)
    typical, configured = timings[runs // 2], plan.configured
    operators = model.model.graphs[configured.index].operators
    calls: dict[int, list[Call]] = defaultdict(list)  # An inlined composite has several.
    for call in configured.calls:
        calls[call.index].append(call)
    repeats = {step.row: step.repeats for step in typical}
    iterations = {loop.subject: repeats.get(loop.rows[1], 0) for loop in plan.manifest.loops}
    products = {
        index: sum((work.multiply_adds(call, iterations) for call in own), Counter())
        for index, own in calls.items()
    }
    layers = {
        index: LayerTime(
            index,
            operators[index].name,
            ", ".join(str(configured.tensors[at]) for at in operators[index].outputs),
            products[index].total(),
        )
        for index in calls
    }
    steps = [step for step in typical if layers.keys() >= set(step.operators)]
    groups = _add_times(layers, steps, timings)
    fused_products: dict[int, Counter[np.dtype]] = defaultdict(Counter)
    in_half = {index for step in plan.manifest.steps if step.half for index in step.operators}
    for index, group in groups.items():
        if index in in_half and F32 in products[index]:
            products[index][HALF] = products[index].pop(F32)
        fused_products[group] += products[index]
    total = sum(layer.seconds for layer in layers.values())
    for group, own in fused_products.items():
        layers[group].share = layers[group].seconds / total
        layers[group].multiply_adds_per_second = own.total() / layers[group].seconds or None
    rates = _rates(plan)
    if rates:
        halved = {group for group, own in fused_products.items() if HALF in own}
        _add_floors(layers, fused_products, work.traffic(configured, groups, halved), rates)
    return Profile(
        list(layers.values()),
        total,
        whole_seconds,
        sum(layer.multiply_adds for layer in layers.values()),
        plan.manifest.arena_bytes,
        len(operators) - len(layers),
        sum(layer.floor_seconds or 0 for layer in layers.values()) if rates else None,
        rates.multiply_adds_per_second if rates else {},
        dict(sorted(rates.bytes_per_second.items())) if rates else {},
        steps,
    )


def _total(steps: Sequence[StepTiming]) -> float:
    return sum(step.seconds for step in steps)


def _add_times(
    layers: Mapping[int, LayerTime],
    steps: Sequence[StepTiming],
    timings: Sequence[Sequence[StepTiming]],
) -> dict[int, int]:
    """For each operator that takes time, it gives the one that this time counts for.

    An operator belongs with the first operator of its last step, which makes its result.
    """
    groups = {index: min(step.operators) for step in steps for index in step.operators}
    for index in sorted(groups):
        groups[index] = groups[groups[index]]
        if groups[index] != index:
            layers[index].ran, layers[index].fused_into = "fused", groups[index]
    samples: dict[int, list[float]] = defaultdict(list)  # State can change which steps a run has.
    for step in itertools.chain.from_iterable(timings):
        samples[step.row].append(step.seconds)
    for step in steps:
        layer = layers[groups[min(step.operators)]]
        layer.seconds += statistics.median(samples[step.row])
        layer.ran = "native" if step.native and layer.ran != "numpy" else "numpy"
    return groups


def _rates(plan: Instance) -> Rates | None:
    """None where nothing can be compiled."""
    target = plan.linked.bundle.target or jit_target()
    if target is None or llvm_problem():
        return None
    threads = int(plan.linked.context["threads"].item()) if plan.linked.walk else 1
    return Rates(target._replace(threads=threads))


def _add_floors(
    layers: Mapping[int, LayerTime],
    products: Mapping[int, Counter[np.dtype]],
    traffic: Mapping[int, work.Traffic],
    rates: Rates,
) -> None:
    """Between two reads of a constant, all the others pass through the caches."""
    all_constants = sum(own.constant_bytes for own in traffic.values())
    for index, own in products.items():
        constant, other = traffic.get(index, (0, 0))
        arithmetic = sum(count / rates.arithmetic(dtype) for dtype, count in own.items())
        memory = constant / rates.memory(all_constants) + other / rates.memory(other)
        layer = layers[index]
        layer.traffic_bytes, layer.floor_seconds = constant + other, max(arithmetic, memory)
        layer.bound = "arithmetic" if arithmetic > memory else "memory"
