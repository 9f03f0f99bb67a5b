"""One model with its options and its state: the Context that its Layers run in."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrt.backend_cpu.control.flow import Callees, call_once
from qrt.errors import InputError, ModelError
from qrt.format import load
from qrt.graph import Model, Shape
from qrt.limits import out_of_memory
from qrt.numerics import profile_named
from qrt.runtime.configure import ConfiguredGraph, configure_graph
from qrt.runtime.plan import Plan
from qrt.runtime.recent import Recent
from qrt.runtime.state import Snapshot, State
from qrt.runtime.support import initializing_graphs, require_supported

_CALLS_BEFORE_COMPILING = 3


@dataclass(eq=False)
class _Callee:
    """A graph that other graphs call, for one set of input shapes.

    Shapes that first appear during a run may never come again, as in a loop that grows a tensor,
    so they run in NumPy until they have repeated.
    """

    configured: ConfiguredGraph
    calls_until_compiled: int
    plan: Plan | None = None


class Session:
    """Hold `lock` to plan, to run or to touch the state."""

    def __init__(self, model: Model, numerics: str, jit: bool, threads: int | None) -> None:
        if threads is not None and not (isinstance(threads, (int, np.integer)) and threads >= 1):
            raise InputError(f"threads must be None or a whole number from 1 up, not {threads!r}")
        self.model, self.numerics = model, profile_named(numerics)
        self._jit, self._threads = jit, threads and int(threads)
        try:
            self.state = State(model)
        except MemoryError as error:
            raise out_of_memory(error) from error
        self.resources, self.streams = self.state.resources, self.state.streams
        self._callees: dict[int, Recent[_Callee]] = defaultdict(Recent)
        self._planning = False
        self.lock = threading.RLock()
        _sessions.add(self)

    def plan(
        self, graph: int, shapes: tuple[Shape, ...], outputs: Sequence[int], jit: bool
    ) -> Plan:
        """Plan a graph that the user runs."""
        self._planning = True
        try:
            configured = self._configure(graph, shapes)
        finally:
            self._planning = False
        return self._plan(graph, configured, outputs, jit)

    def call(self, graph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        callee = self._callee(graph, tuple([array.shape for array in inputs]))
        if callee.plan is None or (callee.calls_until_compiled == 0 and self._jit):
            outputs, jit = callee.configured.graph.outputs, callee.calls_until_compiled == 0
            callee.plan = self._plan(graph, callee.configured, outputs, jit)
        callee.calls_until_compiled -= 1
        return callee.plan.run(inputs)

    def output_shapes(self, graph: int, shapes: tuple[Shape, ...]) -> tuple[Shape, ...] | None:
        # A graph that cannot take these shapes is only at fault if a run enters it.
        with contextlib.suppress(ModelError):
            configured = self._callee(graph, shapes).configured
            if configured.dynamic.isdisjoint(configured.graph.outputs):
                return tuple(configured.tensors[at].shape for at in configured.graph.outputs)
        return None

    def initialize(self) -> None:
        """Set up the variables and tables now, as the first run would."""
        for graph in initializing_graphs(self.model):
            require_supported(self.model, graph)
            call_once(Callees(self, (graph,)))

    def _callee(self, graph: int, shapes: tuple[Shape, ...]) -> _Callee:
        wait = 0 if self._planning else _CALLS_BEFORE_COMPILING
        return self._callees[graph].get(
            shapes, lambda: _Callee(self._configure(graph, shapes), wait)
        )

    def _configure(self, index: int, shapes: tuple[Shape, ...]) -> ConfiguredGraph:
        graph = self.model.graphs[index]
        if len(shapes) != len(graph.inputs):
            raise ModelError(f"graph {index} takes {len(graph.inputs)} inputs, not {len(shapes)}")
        return configure_graph(graph, dict(zip(graph.inputs, shapes)), self)

    def _plan(
        self, graph: int, configured: ConfiguredGraph, outputs: Sequence[int], jit: bool
    ) -> Plan:
        variables, jit = self.state.variables[graph], jit and self._jit
        try:
            return Plan(configured, outputs, self, variables, jit=jit, threads=self._threads)
        except MemoryError as error:
            raise out_of_memory(error) from error

    def __getstate__(self) -> tuple[Any, ...]:
        """Plans stay behind: their code is for this process and this CPU."""
        with self.lock:
            snapshot = self.state.snapshot()
        return bytes(self.model.content), (self.numerics.name, self._jit, self._threads), snapshot

    def __setstate__(self, pickled: tuple[bytes, Any, Snapshot]) -> None:
        content, options, snapshot = pickled
        Session.__init__(self, load(content), *options)
        self.state.restore(snapshot)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """A thread that was in a run does not exist in the child, and would hold its lock for ever."""
    for session in _sessions:
        session.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
