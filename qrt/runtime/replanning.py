"""When to plan again. A run waits for a compile only if no plan serves it.

- The first shapes each get an exact plan. Once they keep changing, they share a bucket's.
- A general plan, which is a bucket's or NumPy's, is provisional. When it has served one shape
  often enough in a row, an exact one is compiled in the background, and then takes over.
- If a guard fails, the run is repeated with larger capacities, or else on a plan with no guards.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from qrt import on_demand
from qrt.bundle.request import Bucket, Request, Shapes
from qrt.errors import Error, LimitError, UnsupportedError
from qrt.graph import Shape, Tensor
from qrt.runtime.background import BackgroundCompile
from qrt.runtime.buckets import Buckets
from qrt.runtime.instance import Instance, Results
from qrt.runtime.misfits import blaming_inputs
from qrt.runtime.program import Guarded, Program
from qrt.runtime.recent import Recent

if TYPE_CHECKING:
    from qrt.graph import extents
    from qrt.runtime.session import Session
else:
    extents = on_demand.Module("qrt.graph.extents")

SHAPES_BEFORE_A_BUCKET = 2
RUNS_BEFORE_AN_EXACT_PLAN = 100  # Tiles chosen for exact shapes are only a little faster.
_RUNS_WITH_NUMPY_STEPS = 2  # Those are much slower, which an exact plan soon repays.
_CAPACITY_STEP, _MOST_CAPACITY_SCALE = 4, 1 << 16
_NEVER = math.inf  # runs
_SHAPES_REMEMBERED = 1024


def enlarged_requests(request: Request) -> Iterator[Request]:
    """Those that runs turn to, one after another, as they outgrow a guessed capacity."""
    while (scale := request.capacity_scale * _CAPACITY_STEP) and scale <= _MOST_CAPACITY_SCALE:
        yield (request := request._replace(capacity_scale=scale))


class Replanner:
    """Finds the program that gives some tensors of one graph from whole inputs."""

    def __init__(self, session: Session, request: Request) -> None:
        """The request's shapes are ignored."""
        self._session, self._request = session, request
        self._exact: Recent[Program] = Recent()
        self._unguarded: Recent[Program] = Recent()
        self._in_numpy: Recent[Program] = Recent()
        self._precompiled_buckets: Recent[Program] = Recent()
        self._buckets = Buckets(self.plan_bucket, self._largest_tensor_bytes)
        self._in_bucket: dict[Shapes, Program] = {}
        self._pending: tuple[Shapes, BackgroundCompile] | None = None

    def get(self, shapes: Shapes, *, exact: bool = False) -> Program:
        if not (exact or shapes in self._exact) and (bucket := self._bucket_for(shapes)):
            if len(self._in_bucket) == _SHAPES_REMEMBERED:
                self._in_bucket.clear()
            self._in_bucket[shapes] = bucket
            return self.provisional(bucket, shapes)
        return self._exact.get(shapes, lambda: self._plan_exactly(shapes))

    def plan_bucket(self, bucket: Bucket) -> Program:
        return self._plan(self._for(bucket))

    def for_callee(self, shapes: Shapes) -> Program:
        """For a graph that a NumPy step calls. Its shapes may never come again."""

        def in_numpy() -> Program:
            compiled = self._session.bundles.in_numpy(self._for(shapes))
            return self.provisional(Program(self._session.link(compiled)), shapes)

        return self._in_numpy.get(shapes, in_numpy)

    def known_exact(self, shapes: Shapes) -> Program | None:
        """The one that `get` has made for these shapes. It is quick."""
        return self._exact.find(shapes)

    def known_bucket(self, shapes: Shapes) -> Program | None:
        """The one that `get` has chosen for these shapes, and would again. It is quick."""
        return None if shapes in self._exact else self._in_bucket.get(shapes)

    def is_precompiled(self, shapes: Shapes) -> bool:
        return self._precompiled_request(shapes) is not None

    def provisional(self, general: Program, shapes: Shapes) -> Program:
        bundles, manifest = self._session.bundles, general.instance.manifest
        # Who names a precompiled file wants no compiler in the process.
        if not bundles.has_jit or general.instance.request in bundles.precompiled.bundles:
            runs = _NEVER
        elif manifest.numpy_steps:
            runs = _RUNS_WITH_NUMPY_STEPS
        else:  # An exact plan would guess smaller capacities, and a run would wait for larger ones.
            runs = _NEVER if general.instance.guesses_capacities else RUNS_BEFORE_AN_EXACT_PLAN
        return Provisional(general, self, shapes, runs)

    def successor(self, general: Program, shapes: Shapes) -> Program | None:
        """The exact program, or `general` itself if none can be had. None until that is known."""
        if self._pending and not self._pending[1].is_alive():
            (own, finished), self._pending = self._pending, None
            with contextlib.suppress(Error, MemoryError):
                if compiled := finished.result:
                    self._exact.get(own, lambda: self._guarded(self._session.link(compiled)))
            if own == shapes and shapes not in self._exact:
                return general
        if shapes in self._exact:
            return self.get(shapes)
        if self._pending is None:
            bundles, scale = self._session.bundles, general.instance.request.capacity_scale
            request = self._for(shapes)._replace(capacity_scale=scale)
            compile = BackgroundCompile(lambda: bundles.get(request, is_awaited=False))
            try:
                compile.start()
            except RuntimeError:  # The system has no more threads.
                return general
            self._pending = shapes, compile
        return None

    def configured_tensors(self, shapes: Shapes) -> Sequence[Tensor]:
        """The graph's, with the shapes that follow from these."""
        request = self._for(shapes)._replace(capacity_scale=0)
        return self._session.bundles.configure(request).main.tensors

    def _for(self, shapes: Bucket) -> Request:
        return self._request._replace(shapes=shapes)

    def _precompiled_request(self, shapes: Shapes) -> Request | None:
        """Each new shape comes by here, so without a file it makes no Request."""
        precompiled = self._session.bundles.precompiled
        return precompiled.serving(self._for(shapes)) if precompiled.bundles else None

    def _bucket_for(self, shapes: Shapes) -> Program | None:
        bundles = self._session.bundles
        if request := self._precompiled_request(shapes):
            if not request.is_bucket:
                return None
            return self._precompiled_buckets.get(request, lambda: self._plan(request))
        if not bundles.has_jit or self._buckets.shapes_noted < SHAPES_BEFORE_A_BUCKET:
            return None
        if (program := self._buckets.find(shapes)) is None:
            with contextlib.suppress(Error):  # An exact plan may still be within the limits.
                if program := self._buckets.add(shapes):
                    self._in_bucket.clear()
        return program

    def _plan_exactly(self, shapes: Shapes) -> Program:
        request = self._precompiled_request(shapes)
        try:
            program = self._plan(
                request if request and not request.is_bucket else self._for(shapes)
            )
        except (LimitError, UnsupportedError):  # It may only be due to a capacity or a live extent.
            program = self._without_guards(shapes)
        self._buckets.note(shapes)
        return program

    def _plan(self, request: Request) -> Program:
        self._session.initialize(request.graph)
        return self._guarded(self._session.plan(request))

    def _guarded(self, instance: Instance) -> Program:
        otherwise = self._outside_a_bucket if instance.request.is_bucket else self._without_guards
        return Guarded(instance, self._session.state, self._enlarged, otherwise)

    def _outside_a_bucket(self, shapes: Shapes) -> Program:
        with blaming_inputs(self._request.inputs(self._session.model), shapes):
            return self.get(shapes, exact=True)

    def _enlarged(self, request: Request) -> Instance | None:
        with contextlib.suppress(LimitError, UnsupportedError):
            if larger := next(enlarged_requests(request), None):
                return self._session.plan(larger)
        return None

    def _without_guards(self, shapes: Shapes) -> Program:
        request = self._for(shapes)._replace(capacity_scale=0)
        return self._unguarded.get(shapes, lambda: Program(self._session.plan(request)))

    def _largest_tensor_bytes(self, bucket: Bucket) -> int:
        try:
            calls = self._session.bundles.configure(self._for(bucket)).calls
        except LimitError:
            return sys.maxsize
        results = (call.tensors[at] for call in calls for at in call.results)
        return max((extents.capacity(tensor.nbytes) for tensor in results), default=0)


class Provisional(Program):
    """One shape on a general program, until it has come `runs` times and has a successor.

    One is made for each change of shape, so making it must cost next to nothing.
    """

    _tensors: Sequence[Tensor] = ()
    _has_successor = False

    def __init__(self, general: Program, replanner: Replanner, shapes: Shapes, runs: float) -> None:
        self.instance, self._compute = general.instance, general.fastest_compute()
        self._general, self._replanner, self._shapes = general, replanner, shapes
        self.live_inputs = general.instance.live_inputs
        self._runs = self._runs_left = runs

    def move_to(self, shapes: Shapes) -> bool:
        is_current = not self._has_successor and self.instance is self._general.instance
        if not is_current or self._replanner.known_bucket(shapes) is not self._general:
            return False
        self._shapes, self._runs_left, self._tensors = shapes, self._runs, ()
        return True

    def replay(self, inputs: Sequence[np.ndarray]) -> None:
        is_own_shape = tuple([x.shape for x in inputs]) == self._shapes
        (self._compute if is_own_shape else self._general.compute)(inputs)

    def exact_shape(self, index: int) -> Shape | None:
        shape = self.shape(index)
        if shape is not None and -1 not in shape:
            return shape
        self._tensors = self._tensors or self._replanner.configured_tensors(self._shapes)
        return self._tensors[index].shape

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        if self._runs_left:
            self._runs_left -= 1
        elif successor := self._replanner.successor(self._general, self._shapes):
            self._compute, self.shortcut = successor.fastest_compute(), successor.shortcut
            self._has_successor, self._runs_left = True, _NEVER
        return self._compute(inputs)
