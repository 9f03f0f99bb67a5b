"""One model with its options and its state: the Context that its Layers run in."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt import on_demand
from qrt.bundle.request import Request
from qrt.bundle.spaces import Space
from qrt.errors import InputError
from qrt.format import file_of, load
from qrt.graph import Model
from qrt.graph.calls import initializing_graphs, reachable_operators
from qrt.limits import out_of_memory
from qrt.numerics import profile_named
from qrt.runtime.bundles import Images
from qrt.runtime.instance import Instance
from qrt.runtime.linker import Linked, most_threads
from qrt.runtime.recent import Recent
from qrt.runtime.state import Snapshot, State

if TYPE_CHECKING:
    from qrt.planning import configure as configuring
else:
    configuring = on_demand.Module("qrt.planning.configure")

_CALLS_BEFORE_COMPILING = 3


class _Callee:
    """A graph that a NumPy step calls, for one set of input shapes.

    Those shapes may never come again, so it runs in NumPy until they have repeated.
    """

    def __init__(self, plan: Instance) -> None:
        self.plan, self.calls = plan, 0


class Session:
    """Hold `lock` to plan, to run or to touch the state."""

    def __init__(self, model: Model, numerics: str, jit: bool, threads: int | None) -> None:
        if threads is not None and not (isinstance(threads, (int, np.integer)) and threads >= 1):
            raise InputError(f"threads must be None or a whole number from 1 up, not {threads!r}")
        self.numerics = profile_named(numerics)
        self._jit, self._threads = jit, threads and int(threads)
        try:
            self.state = state = State(model)
        except MemoryError as error:
            raise out_of_memory(error) from error
        self.variables, self.fixed_variables = state.variables, state.fixed_variables
        self.resources, self.streams = state.resources, state.streams
        self.use_model(model)
        self.lock = threading.RLock()
        _sessions.add(self)

    def use_model(self, model: Model) -> None:
        """From here on, plan this one. It may differ from the last only in its constants."""
        self.model, self.images = model, Images(model, self._jit)
        self._callees: dict[int, Recent[_Callee]] = defaultdict(Recent)
        self._initializers: dict[int, Instance] = {}

    def state_name(self, array: np.ndarray) -> str:
        return self.state.name_of(array)

    def configure(self, request: Request) -> configuring.Configuration:
        with on_demand.planning:
            return configuring.Configuration(self, request)

    def plan(self, request: Request) -> Instance:
        request = request if self.images.jit else request._replace(jit=False)
        configured = functools.cache(functools.partial(self.configure, request))
        options = self.numerics.name, self.state.layout(request.feedback)
        try:
            image, segments = self.images.get(
                request, options, most_threads(self._threads), configured
            )
            files = {"": self.model.content, **self.model.weights}
            lent = {(Space.MODEL, name): np.frombuffer(x, np.uint8) for name, x in files.items()}
            lent |= {(Space.CONSTANT, name): segment for name, segment in segments.items()}
            lent |= {(Space.STATE, name): array for name, array in self.state.in_place().items()}
            linked = Linked(image, lent, self._threads)
        except MemoryError as error:
            raise out_of_memory(error) from error
        if not image.manifest.numpy_steps:
            configured.cache_clear()  # It holds every folded constant.
        return Instance(linked, request.outputs, configured)

    def call(self, graph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple([array.shape for array in inputs])

        def plan(jit: bool) -> Instance:
            return self.plan(
                Request(graph, shapes, self.model.graphs[graph].outputs, jit=jit, room=0)
            )

        callee = self._callees[graph].get(shapes, lambda: _Callee(plan(jit=False)))
        if callee.calls == _CALLS_BEFORE_COMPILING and self.images.jit:
            callee.plan = plan(jit=True)
        callee.calls += 1
        return callee.plan.run(inputs)

    def initialize(self, entry: int | None = None) -> None:
        """Do ahead of any run what the first would: seed the streams, and run what CALL_ONCE names.

        With an entry, that is only what its graph reaches.
        """
        self.state.seed_streams()
        graphs: Iterable[Any] = self.model.graphs
        if entry is not None:
            graphs = dict.fromkeys(graph for graph, _ in reachable_operators(self.model, entry))
        for graph in graphs:
            for index in initializing_graphs(graph):
                self._initialize(index)

    def reset(self) -> None:
        """Plans do not look whether the state is set up, so what was set up is set up anew."""
        done = self.state.initialized()
        self.state.reset()
        self.state.seed_streams()
        for index in done:
            self._initialize(index)

    def _initialize(self, index: int) -> None:
        if index in self.state.initialized():
            return
        for inner in initializing_graphs(self.model.graphs[index]):
            self._initialize(inner)
        if index not in self._initializers:
            self.images.require_supported(index)
            self._initializers[index] = self.plan(Request(index, (), (), room=0))
        self._initializers[index].run(())
        self.state.mark_initialized(index)

    def __getstate__(self) -> tuple[Any, ...]:
        """Plans stay behind: their code is for this CPU."""
        with self.lock:
            snapshot = self.state.snapshot()
        return file_of(self.model), (self.numerics.name, self._jit, self._threads), snapshot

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
