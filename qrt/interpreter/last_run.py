"""The values of the tensors that a graph's operators write.

Plans keep no inner tensors. The first read of one repeats the last run with that tensor as an
output, and later runs return it too, for as long as it is read after each.
"""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from qrt.graph import Graph, Shape
from qrt.interpreter.allocation import Allocation
from qrt.interpreter.errors import RunError, raised_as
from qrt.interpreter.history import History, RecordedRun
from qrt.runtime.instance import Results
from qrt.runtime.live import LiveArray
from qrt.runtime.session import Session


class LastRun:
    record: RecordedRun  # its place in the history, if the graph has one

    def __init__(
        self, session: Session, graph: Graph, allocation: Allocation, history: History | None
    ) -> None:
        self._session, self._graph = session, graph
        self._allocation, self._history = allocation, history
        # None if no run has finished since the allocation. They may lie in the plan's memory.
        self.results: Results | None = None
        self.held: dict[int, np.ndarray] = {}  # other tensors' values, and copies that were lent
        self.needs_update = False  # whether the next run must start with `prepare_next`
        self._inner_read: set[int] = set()
        if history:
            history.last_runs.add(self)

    def shape(self, at: int) -> Shape | None:
        """None if the tensor's value is not at hand."""
        if at in self.held:
            return self.held[at].shape
        returned = self._allocation.returned
        return self.results[returned.index(at)].shape if self.results and at in returned else None

    def value(self, at: int) -> np.ndarray:
        """It may be the plan's own memory. There must have been a run, unless it is held."""
        returned = self._allocation.returned
        if self.results is not None and at not in self._graph.outputs:
            self._inner_read.add(at)
            self.needs_update = True
        if at not in self.held and at not in returned:
            self._repeat()
        if at in self.held:
            return self.held[at]
        assert self.results
        result = self.results[returned.index(at)]
        return result.live() if isinstance(result, LiveArray) else result

    def hold(self, at: int, array: np.ndarray) -> None:
        """Show this as the tensor's value until the next run."""
        self.held[at], self.needs_update = array, True

    def prepare_next(self) -> tuple[int, ...]:
        """Let go of what is held, ahead of a run. It gives the tensors that the run must return."""
        wanted = self._wanted()
        self.held, self.needs_update = {}, bool(self._inner_read)
        self._inner_read.clear()
        return wanted

    @functools.cached_property
    def computed(self) -> frozenset[int]:
        return frozenset(at for op in self._graph.operators for at in op.outputs)

    def _wanted(self) -> tuple[int, ...]:
        # Who reads a second tensor may well read them all, and should not wait for a plan each.
        inner = self._inner_read if len(self._inner_read) <= 1 else self.computed
        return (*self._graph.outputs, *sorted(inner.difference(self._graph.outputs)))

    def _repeat(self) -> None:
        """With the same kernels, so the values are those that gave the outputs."""
        allocation, wanted = self._allocation, self._wanted()
        with raised_as(RunError), self._session.lock, contextlib.ExitStack() as stack:
            # The history replays the other graphs' plans too.
            for last in self._history.last_runs if self._history else [self]:
                last.results = last.results and [array.copy() for array in last.results]
                for input in last._allocation.inputs.values():
                    stack.enter_context(input.unbound())
            if self._history:
                inputs = stack.enter_context(self._history.before(self.record))
            else:
                inputs = [x.of_last_run(allocation.runs) for x in allocation.inputs.values()]
            results = allocation.program_for(wanted).run(inputs)
        repeated = {at: x for at, x in zip(wanted, results) if at not in allocation.returned}
        self.held = repeated | self.held
