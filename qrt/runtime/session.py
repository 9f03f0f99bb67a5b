"""One model with its options and its state: the Environment that its plans run in."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qrt.bundle.request import Bucket, Request, initializing_request
from qrt.bundle.spaces import Space
from qrt.errors import InputError
from qrt.graph import Model
from qrt.graph.calls import initializing_graphs, reachable_initializers
from qrt.graph.variables import Feedback
from qrt.limits import out_of_memory
from qrt.numerics import FLOAT32, profile_named, require_precision
from qrt.runtime import pickles
from qrt.runtime.bundles import BundleSource, Unlinked
from qrt.runtime.instance import Instance
from qrt.runtime.jit import jit_target
from qrt.runtime.linker import Linked, most_threads
from qrt.runtime.precompiled import Precompiled, precompiled_for
from qrt.runtime.replanning import Replanner
from qrt.runtime.state import State


class Options(NamedTuple):
    numerics: str = "default"
    jit: bool = True  # without which nothing native runs, precompiled or not
    threads: int | None = None
    compiled: tuple[str, ...] = ()
    precision: str = FLOAT32  # which older pickles lack


class Session:
    """Hold `lock` to plan, to run or to touch the state."""

    def __init__(
        self, model: Model, options: Options, precompiled: Precompiled | None = None
    ) -> None:
        threads = options.threads
        if threads is not None and not (isinstance(threads, (int, np.integer)) and threads >= 1):
            raise InputError(f"threads must be None or a whole number from 1 up, not {threads!r}")
        profile_named(options.numerics)
        require_precision(options.precision)
        self.options = options._replace(threads=threads and int(threads))
        try:
            self.state = State(model)
        except MemoryError as error:
            raise out_of_memory(error) from error
        self.arrays, self.resources = self.state.arrays, self.state.resources
        if precompiled is None:
            precompiled = precompiled_for(model, options.compiled) if options.jit else Precompiled()
        self._use(model, precompiled)
        self.lock = threading.RLock()
        _sessions.add(self)

    def use_model(self, model: Model) -> None:
        """From here on, plan this one. It may differ from the last only in its constants."""
        self._use(model, self.bundles.precompiled.after_a_change())

    def _use(self, model: Model, precompiled: Precompiled) -> None:
        target = jit_target() if self.options.jit else None
        target = target and target._replace(threads=most_threads(self.options.threads))
        self.model, self.bundles = model, BundleSource(model, target, precompiled)
        self._callees: dict[int, Replanner] = {}
        self._initializers: dict[int, Instance] = {}

    def request(
        self,
        graph: int,
        shapes: Bucket,
        outputs: tuple[int, ...],
        feedback: tuple[Feedback, ...] = (),
    ) -> Request:
        options, resized = self.options, self.state.resized()
        return Request(
            graph, shapes, outputs, options.numerics, feedback, resized, precision=options.precision
        )

    def plan(self, request: Request) -> Instance:
        try:
            return self.link(self.bundles.get(request))
        except MemoryError as error:
            raise out_of_memory(error) from error

    def link(self, compiled: Unlinked) -> Instance:
        bundle, request, configuration = compiled
        files = self.model.contents
        lent = {(Space.MODEL, name): np.frombuffer(x, np.uint8) for name, x in files.items()}
        lent |= {(Space.CONSTANT, name): segment for name, segment in bundle.segments.items()}
        lent |= {(Space.STATE, name): array for name, array in self.arrays.items()}
        image, sparse = bundle.images[request], request.key_axis is not None
        linked = Linked(bundle, image, lent, self.options.threads, sparse=sparse)
        return Instance(linked, request, configuration, self)

    def call(self, graph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if graph not in self._callees:
            request = self.request(graph, (), self.model.graphs[graph].outputs)
            self._callees[graph] = Replanner(self, request._replace(capacity_scale=0))
        return self._callees[graph].for_callee(tuple([x.shape for x in inputs])).run(inputs)

    def initialize(self, entry: int | None = None) -> None:
        """Do ahead of any run what the first would: seed the streams, and run what CALL_ONCE names.

        With an entry, that is only what its graph reaches.
        """
        self.state.seed_streams()
        if entry is None:
            graphs = [at for graph in self.model.graphs for at in initializing_graphs(graph)]
        else:
            graphs = reachable_initializers(self.model, entry)
        for index in graphs:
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
            self.bundles.require_supported(index)
            self._initializers[index] = self.plan(
                initializing_request(index, self.options.numerics)
            )
        self._initializers[index].run(())
        self.state.mark_initialized(index)

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            return pickles.stored(self.model, self.options._asdict(), self.state.snapshot())

    def __setstate__(self, stored: Any) -> None:
        model, options, precompiled, snapshot = pickles.opened(stored)
        Session.__init__(self, model, Options(**options), precompiled)
        self.state.restore(snapshot)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """A thread that was in a run does not exist in the child, and would hold its lock for ever."""
    for session in _sessions:
        session.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
