"""An Image that is linked and ready to run."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qrt import errors, on_demand
from qrt.bundle import table
from qrt.bundle.image import OVER_CAPACITY, WRONG_GUESS, LoopRecord
from qrt.bundle.request import Request
from qrt.bundle.spaces import Space
from qrt.limits import limits
from qrt.runtime import copying
from qrt.runtime.linker import Linked
from qrt.runtime.live import LiveArray, array_at

if TYPE_CHECKING:
    from qrt.backend_cpu.layer import Environment
    from qrt.planning.configure import Configuration, ConfiguredGraph
    from qrt.runtime import numpy_runner
else:
    numpy_runner = on_demand.Module("qrt.runtime.numpy_runner")

Results = Sequence[Any]
"""An array or a LiveArray for each output. They hold its values until the plan's next run."""


class StepTiming(NamedTuple):
    operators: tuple[int, ...]  # the indices of the operators that the step runs, fused or alone
    native: bool
    seconds: float  # in a loop, of all its iterations
    row: int  # its first in the table
    repeats: int  # how often it ran


class GuardFailed(Exception):
    """The plan does not serve these inputs. The run stopped part way."""

    def __init__(self, is_over_capacity: bool) -> None:
        self.is_over_capacity = is_over_capacity


class Instance:
    """Not reentrant: it has one arena. State is read and written where the Session keeps it."""

    def __init__(
        self,
        linked: Linked,
        request: Request,
        configure: Callable[[], Configuration],
        environment: Environment,
    ) -> None:
        """`configure` is called only if the Image has NumPy steps, or somebody asks."""
        self.linked, self.request, self.manifest = linked, request, linked.image.manifest
        self._configure = functools.cache(configure)
        self._last_row = len(linked.image.rows) - 1
        self._numpy_steps: dict[int, Callable[[], None]] = {}
        self.inputs: list[Any] = [x and array_at(linked, x) for x in self.manifest.inputs]
        self.outputs: list[Any] = [x and array_at(linked, x) for x in self.manifest.outputs]
        self.has_unplaced_ends = None in (*self.manifest.inputs, *self.manifest.outputs)
        if self.manifest.numpy_steps or self.has_unplaced_ends:
            self._link_numpy_steps(environment)
        self.start: Callable[[], int] = lambda: self._last_row
        """Runs as far as native code can. Unless it gives 0, `finish` must be called with that."""
        if linked.start and 0 not in self._numpy_steps and self._last_row:
            self.start = linked.start
        self._input_tuple = tuple(self.inputs)

    @property
    def configured(self) -> ConfiguredGraph:
        return self._configure().main

    @functools.cached_property
    def has_guards(self) -> bool:
        return self.manifest.may_fail(WRONG_GUESS, OVER_CAPACITY)

    @functools.cached_property
    def guesses_capacities(self) -> bool:
        return self.manifest.may_fail(OVER_CAPACITY)

    @functools.cached_property
    def output_spaces(self) -> set[Space]:
        """An output need not lie in the arena: it may be an input, a constant or state."""
        return {self._space_of(place.buffer) for place in self.manifest.outputs if place}

    @property
    def has_fixed_inputs(self) -> bool:
        return not self.has_unplaced_ends and all(type(x) is np.ndarray for x in self.inputs)

    @functools.cached_property
    def live_inputs(self) -> list[LiveArray | None] | None:
        """The live inputs, which a caller may fill between runs, unless an output lies in one."""
        if Space.EXTERNAL in self.output_spaces:
            return None
        return [x if isinstance(x, LiveArray) else None for x in self.inputs]

    def state_written_before_guards(self) -> list[np.ndarray] | None:
        """What a run may have changed by the time that a guard stops it.

        None if that may be anything, since a NumPy step comes first.
        """
        manifest = self.manifest
        guards = [step.row for step in manifest.steps if step.kind == "Guard"]
        loops = [loop.rows for loop in manifest.loops]
        # In a loop, the steps after a guard also come before it.
        ends = [last for first, last in loops if any(first <= row <= last for row in guards)]
        last_row = max(guards + ends, default=-1)
        before = [step for step in manifest.steps if step.row <= last_row]
        if any(step.row in self._numpy_steps for step in before):
            return None
        written = dict.fromkeys(buffer for step in before for buffer in step.writes)
        return [self.linked.bytes_of(at) for at in written if self._space_of(at) is Space.STATE]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Inputs have the planned shapes and types. The caller owns the outputs."""
        return [x.copy() for x in self.compute(inputs)]

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        """As `run`, but the outputs stay in the plan's memory."""
        if self.has_unplaced_ends:
            self._numpy.write(self.inputs, inputs)
            self.finish(self.start())
            return self._numpy.read(self.outputs)
        for array, x in zip(self.inputs, inputs):
            array[...] = x
        if rows_left := self.start():
            self.finish(rows_left)
        return self.outputs

    def shortcut(self, inputs: tuple[Any, ...]) -> Results | None:
        """As `compute`, on anything that a user gives. It needs `has_fixed_inputs`.

        None if these are not arrays of the planned shapes and types, or if a guard fails.
        """
        if not copying.fill(self._input_tuple, inputs):
            return None
        if rows_left := self.start():
            try:
                self.finish(rows_left)
            except GuardFailed:
                return None
        return self.outputs

    def finish(self, rows_left: int) -> None:
        """Go on with a run that native code has left, until its end."""
        clock = _LoopClock(self.linked) if self.manifest.loops else None
        while rows_left:
            rows_left = self._advance(rows_left)
            if clock:
                clock.check(self._last_row - rows_left)

    def time_steps(self, inputs: Sequence[np.ndarray]) -> list[StepTiming]:
        """Run once, and time each step."""
        if self.has_unplaced_ends:
            self._numpy.write(self.inputs, inputs)
        else:
            for array, x in zip(self.inputs, inputs):
                array[...] = x
        seconds, repeats = [0.0] * self._last_row, [0] * self._last_row
        clock, rows_left = _LoopClock(self.linked), self._last_row
        self.linked.context["cycles"] = 0  # so that the driver returns after each row
        try:
            while rows_left:
                row, before = self._last_row - rows_left, time.perf_counter()
                rows_left = self._advance(rows_left)
                seconds[row] += time.perf_counter() - before
                repeats[row] += 1
                clock.check(row)
        finally:
            self.linked.context["cycles"] = table.CYCLES_PER_CALL
        ends = [*(step.row for step in self.manifest.steps[1:]), self._last_row]
        return [
            StepTiming(
                step.operators,
                step.row not in self._numpy_steps,
                sum(seconds[step.row : end]),
                step.row,
                repeats[step.row],
            )
            for step, end in zip(self.manifest.steps, ends)
            if repeats[step.row]
        ]

    def _space_of(self, buffer: int) -> Space:
        return self.manifest.regions[self.linked.image.buffers[buffer]["region"]].space

    def _link_numpy_steps(self, environment: Environment) -> None:
        self._numpy = runner = numpy_runner.NumpyRunner(self._configure(), self.linked, environment)
        self._numpy_steps = {step.row: runner.action(step) for step in self.manifest.numpy_steps}
        tensors, graph = self.configured.tensors, self.configured.graph
        self.inputs = runner.locate(tensors, graph.inputs, self.manifest.inputs)
        self.outputs = runner.locate(tensors, self.request.outputs, self.manifest.outputs)

    def _advance(self, rows_left: int) -> int:
        """One NumPy step, or native steps for as long as the driver goes."""
        if rows_left != table.FAULTED:
            if action := self._numpy_steps.get(self._last_row - rows_left):
                action()
                return rows_left - 1
            assert self.linked.walk
            rows_left = self.linked.walk(self._last_row - rows_left)
        if rows_left == table.FAULTED:
            raise self._fault()
        return rows_left

    def _fault(self) -> Exception:
        number, *details = self.linked.status.tolist()
        self.linked.status[0] = 0
        kind, subject, problem = self.manifest.faults[number - 1]
        if kind in (WRONG_GUESS, OVER_CAPACITY):
            return GuardFailed(is_over_capacity=kind == OVER_CAPACITY)
        return getattr(errors, kind)(f"{subject}: {problem.format(*details)}")


class _LoopClock:
    """Times the loops of one run, from the first time that the driver returns inside each."""

    def __init__(self, linked: Linked) -> None:
        self._linked = linked
        self._since: dict[LoopRecord, tuple[int, float]] = {}  # the entry's number, and its time

    def check(self, row: int) -> None:
        for loop in self._linked.image.manifest.loops:
            if loop.rows[0] <= row <= loop.rows[1]:
                entry, iterations = self._linked.bytes_of(loop.counters).view(np.int64).tolist()
                if self._since.get(loop, (None,))[0] != entry:
                    self._since[loop] = entry, time.monotonic()
                if iterations > loop.free_iterations:
                    seconds = math.ceil(time.monotonic() - self._since[loop][1])
                    with errors.naming(loop.subject):
                        what = f"a loop with no end after {iterations:,} iterations"
                        limits.check("loop_seconds", seconds, what)
