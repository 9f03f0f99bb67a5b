"""A graph made ready to run for one set of input shapes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.backend_cpu.layer import Context
from qrt.jit import targets as instruction_sets
from qrt.jit.ir.kernel import Op, Step
from qrt.jit.program import BoundCode, Code
from qrt.plan.arena import Arena
from qrt.runtime.configure import ConfiguredGraph
from qrt.runtime.numpy_runner import NumpyRunner
from qrt.runtime.schedule import NumpyStep, Schedule

Action = Callable[[], None]


@dataclass(frozen=True)
class StepTiming:
    operators: tuple[int, ...]  # the indices of the operators that the step runs, fused or alone
    native: bool
    start: float  # in seconds from the start of the run
    seconds: float


class Plan:
    """Not reentrant: it has one arena.

    `variables` holds the array of each variable tensor. Runs update them in place, and native
    code keeps their addresses, so state is reset and restored in place too.
    """

    def __init__(
        self,
        configured: ConfiguredGraph,
        outputs: Sequence[int],
        context: Context,
        variables: Mapping[int, np.ndarray],
        *,
        jit: bool,
        threads: int | None,
    ) -> None:
        self.configured = configured
        isa = instruction_sets.selected() if jit else None
        with np.errstate(all="ignore"):  # Weights may hold anything.
            schedule = Schedule(configured, outputs, variables, isa)
            arena = Arena(schedule)
            ops = [step for step in schedule.steps if isinstance(step, Op)]
            code = Code(ops, isa, threads) if isa and ops else None
        # Out of memory, NumPy raises where LLVM would abort, so the arena comes after the code.
        arrays, self.arena_bytes = arena.allocate(), arena.nbytes
        self._native = code and BoundCode(code, arrays)
        self._numpy = NumpyRunner(configured, context, arrays, schedule.status)
        self._steps = schedule.steps
        self._actions = [
            action
            for _, steps in itertools.groupby(self._steps, lambda s: isinstance(s, Op) or s)
            for action in self._actions_of(list(steps))
        ]
        self._inputs = self._numpy.slots(configured.graph.inputs, schedule.inputs)
        self._outputs = self._numpy.slots(outputs, schedule.outputs)
        self._has_loose_ends = any(isinstance(x, int) for x in (*self._inputs, *self._outputs))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Inputs have the planned shapes and types. The caller owns the outputs."""
        if self._has_loose_ends:
            return self._run_with_loose_ends(inputs)
        for array, x in zip(self._inputs, inputs):
            array[...] = x
        for action in self._actions:
            action()
        return [*map(_copy, self._outputs)]

    def time_steps(self, inputs: Sequence[np.ndarray]) -> list[StepTiming]:
        """Run once, and time each step."""
        actions = [self._actions_of([step]) for step in self._steps]
        self._numpy.write(self._inputs, inputs)
        times = [time.perf_counter()]
        for own in actions:
            for action in own:
                action()
            times.append(time.perf_counter())
        return [
            StepTiming(tuple(step.operators), isinstance(step, Op), start - times[0], end - start)
            for step, (start, end) in zip(self._steps, itertools.pairwise(times))
        ]

    def _run_with_loose_ends(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._numpy.write(self._inputs, inputs)
        for action in self._actions:
            action()
        return [x.copy() for x in self._numpy.read(self._outputs)]

    def _actions_of(self, steps: Sequence[Step]) -> list[Action]:
        """Of one NumPy step, or of neighbouring native ones."""
        first, last = steps[0], steps[-1]
        if isinstance(first, NumpyStep):
            return [self._numpy.action(first)]
        assert self._native and isinstance(first, Op) and isinstance(last, Op)
        may_fail = any(to.data is self._numpy.status for step in steps for to in step.writes())
        calls = self._native.calls(first, last)
        return [self._numpy.clear_status, *calls, self._numpy.check_status] if may_fail else calls


_copy = np.ndarray.copy
