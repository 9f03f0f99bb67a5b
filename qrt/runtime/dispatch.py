"""Which program runs a graph on inputs of given shapes: exact, in a bucket, or sample by sample."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

from qrt.bundle.request import Request
from qrt.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from qrt.graph import Shape, Tensor
from qrt.graph.calls import has_state
from qrt.graph.extents import capacity
from qrt.graph.variables import Feedback
from qrt.runtime import buckets
from qrt.runtime.instance import Results
from qrt.runtime.program import Guarded, Program, SampleBySample, Shapes
from qrt.runtime.recent import Recent
from qrt.runtime.session import Session

SHAPES_BEFORE_A_BUCKET = 2
RUNS_BEFORE_AN_EXACT_PLAN = 100
"""In a row, on one shape of a bucket. Tiles chosen for exact shapes are a little faster."""
_RUNS_WITH_NUMPY_STEPS = 2  # Those are configured in each run, which an exact plan soon repays.
_SHAPES_REMEMBERED = 1024


class InBucket(Program):
    """One shape on its bucket's plan, until it has come often enough to earn a plan of its own.

    One is made for each change of shape, so making it must cost next to nothing.
    """

    _tensors: Sequence[Tensor] = ()

    def __init__(self, bucket: Program, dispatcher: Dispatcher, shapes: Shapes) -> None:
        self.plan, self._compute = bucket.plan, bucket.fastest_compute()
        self._bucket, self._dispatcher, self._shapes = bucket, dispatcher, shapes
        self.input_rooms = bucket.plan.input_rooms
        has_numpy_steps = bucket.plan.manifest.numpy_steps
        self._runs = _RUNS_WITH_NUMPY_STEPS if has_numpy_steps else RUNS_BEFORE_AN_EXACT_PLAN
        self._runs_left = self._runs

    def move_to(self, shapes: Shapes) -> bool:
        is_current = self._runs_left >= 0 and self.plan is self._bucket.plan
        if not is_current or self._dispatcher.shared_program(shapes) is not self._bucket:
            return False
        self._shapes, self._runs_left, self._tensors = shapes, self._runs, ()
        return True

    def replay(self, inputs: Sequence[np.ndarray]) -> None:
        is_own_shape = tuple([x.shape for x in inputs]) == self._shapes
        (self._compute if is_own_shape else self._bucket.compute)(inputs)

    def exact_shape(self, index: int) -> Shape | None:
        shape = self.shape(index)
        if shape is not None and -1 not in shape:
            return shape
        self._tensors = self._tensors or self._dispatcher.configured_tensors(self._shapes)
        return self._tensors[index].shape

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        if self._runs_left == 0:
            self._compute = self._dispatcher.get(self._shapes, exact=True).fastest_compute()
        self._runs_left -= 1
        return self._compute(inputs)


class Dispatcher:
    """Finds the program that gives some tensors of one graph. Each is made on first use."""

    def __init__(
        self,
        session: Session,
        index: int,
        outputs: tuple[int, ...],
        feedback: tuple[Feedback, ...] = (),
    ) -> None:
        self._session, self._request = session, Request(index, (), outputs, feedback)
        self._graph = graph = session.model.graphs[index]
        fed = {pair.input for pair in feedback}
        self._positions = [at for at in graph.inputs if at not in fed]
        self._inputs = [graph.tensors[at] for at in self._positions]
        self._exact: Recent[Program] = Recent()
        self._unguarded: Recent[Program] = Recent()
        self._shapes_seen = 0
        self._buckets = buckets.Buckets(self._plan_bucket, self._largest_tensor_bytes)
        self._takes_batches: bool | None = None  # whole, once a plan has shown whether it does
        self._shortcut = functools.lru_cache(_SHAPES_REMEMBERED)(self._bucket_without_splitting)

    def get(self, shapes: Shapes, *, exact: bool = False) -> Program:
        if not exact and (bucket := self.shared_program(shapes)):
            return InBucket(bucket, self, shapes)
        batched = [at for at, shape in enumerate(shapes) if _is_batch(shape, self._inputs[at])]
        sizes = {shapes[at][0] for at in batched}
        # A lone dimension of 1 is as often a placeholder for a length as it is a batch.
        if len(sizes) != 1 or all(len(shapes[at]) == 1 for at in batched):
            return self._explaining(shapes, exact)
        if self._takes_batches is not False and self._may_take_batches(batched):
            # Converters also mark the batch free in graphs that have a 1 built in.
            with contextlib.suppress(ModelError):
                program = self._whole(shapes, exact or not self._takes_batches)
                self._takes_batches = True
                return program
        if self._request.feedback or has_state(self._session.model, self._request.graph):
            raise InputError(
                f"the model keeps state for one sample, so a batch of {sizes.pop()} has no clear "
                "meaning: run the steps of a stream in turn, and give each stream its own executor"
            )
        sample = tuple((1, *s[1:]) if at in batched else s for at, s in enumerate(shapes))
        with contextlib.suppress(ModelError):
            program = SampleBySample(
                self._whole(sample, exact), batched, sizes.pop(), self._graph.tensors
            )
            self._takes_batches = self._takes_batches or False
            return program
        return self._explaining(shapes, exact=True)

    def shared_program(self, shapes: Shapes) -> Program | None:
        """A bucket's, if it is the one for these shapes with no more ado."""
        return None if shapes in self._exact else self._shortcut(shapes)

    def configured_tensors(self, shapes: Shapes) -> Sequence[Tensor]:
        """The graph's, with the shapes that follow from these."""
        return self._session.configure(self._request._replace(shapes=shapes, room=0)).main.tensors

    def require_a_result_per_sample(self, program: Program, shapes: Shapes) -> None:
        """Refuse a sample of the wrong size that a RESHAPE to [-1, n] would pass off as several."""
        for position, axis, size in self._fixed_sample_sizes:
            shape = shapes[position]
            if shape[axis] == size:
                continue
            batches = self._output_batches(program.shape)
            if -1 in batches:
                batches = self._output_batches(program.exact_shape)
            if batches - {-1} and shape[0] not in batches:
                misfit = _misfit(self._inputs[position], shape)
                raise InputError(f"{misfit}: it would not give one result per sample")

    @functools.cached_property
    def _fixed_sample_sizes(self) -> list[tuple[int, int, int]]:
        """(input, axis, size) for each size of a sample that the file does not leave free."""
        return [
            (position, axis, size)
            for position, tensor in enumerate(self._inputs)
            for axis, size in enumerate(
                (tensor.shape_signature or tensor.shape)[: len(tensor.shape)]
            )
            if tensor.shape[:1] == (1,) and axis > 0 and size != -1
        ]

    def _output_batches(self, shape_of: Callable[[int], Shape | None]) -> set[int | None]:
        """The first sizes of the outputs that the file gives a batch of 1."""
        batched = (at for at in self._graph.outputs if self._graph.tensors[at].shape[:1] == (1,))
        return {
            shape[0] if shape else None for shape in map(shape_of, batched) if shape is not None
        }

    def _may_take_batches(self, batched: Sequence[int]) -> bool:
        """Where the file marks the batch free, or the user has resized the state for one."""
        state = self._session.variables[self._request.graph]
        is_resized = any(
            array.shape != self._graph.tensors[at].shape for at, array in state.items()
        )
        return is_resized or all(
            (self._inputs[at].shape_signature or ())[:1] == (-1,) for at in batched
        )

    def _explaining(self, shapes: Shapes, exact: bool) -> Program:
        """As `_whole`, but an error blames the inputs that differ from the file's."""
        try:
            return self._whole(shapes, exact)
        except ModelError as error:
            pairs = zip(self._inputs, shapes)
            changed = [_misfit(tensor, shape) for tensor, shape in pairs if shape != tensor.shape]
            if not changed:
                raise
            raise InputError(f"{'; '.join(changed)}: {error}") from error

    def _whole(self, shapes: Shapes, exact: bool) -> Program:
        """One that does not split the inputs into samples."""
        keeps_changing = self._shapes_seen >= SHAPES_BEFORE_A_BUCKET and shapes not in self._exact
        may_share = keeps_changing and not exact and self._session.images.jit
        if may_share and (bucket := self._bucket_for(shapes)):
            return InBucket(bucket, self, shapes)
        return self._exact.get(shapes, lambda: self._plan_exactly(shapes))

    def _plan_exactly(self, shapes: Shapes) -> Program:
        self._session.initialize(self._request.graph)
        try:
            program: Program = Guarded(
                self._session, self._request._replace(shapes=shapes), self._without_guards
            )
        except (LimitError, UnsupportedError):  # It may only be due to a capacity or a live extent.
            program = self._without_guards(shapes)
        self._shapes_seen += 1
        self._buckets.note(shapes)
        return program

    def _without_guards(self, shapes: Shapes) -> Program:
        request = self._request._replace(shapes=shapes, room=0)
        return self._unguarded.get(shapes, lambda: Program(self._session.plan(request)))

    def _bucket_for(self, shapes: Shapes) -> Program | None:
        if program := self._buckets.find(shapes):
            return program
        with contextlib.suppress(Error):  # An exact plan may still be within the limits.
            program = self._buckets.add(shapes)
            self._shortcut.cache_clear()
        return program

    def _plan_bucket(self, bucket: buckets.Bucket) -> Program:
        request = self._request._replace(shapes=bucket)
        return Guarded(self._session, request, lambda own: self.get(own, exact=True))

    def _largest_tensor_bytes(self, bucket: buckets.Bucket) -> int:
        try:
            calls = self._session.configure(self._request._replace(shapes=bucket)).calls
        except LimitError:
            return sys.maxsize
        results = (call.tensors[at] for call in calls for at in call.results)
        return max((capacity(tensor.nbytes) for tensor in results), default=0)

    def _bucket_without_splitting(self, shapes: Shapes) -> Program | None:
        is_one_axis = all(len(shape) <= 1 for shape in shapes)
        may_split = any(map(_is_batch, shapes, self._inputs)) and not is_one_axis
        return None if may_split and not self._takes_batches else self._buckets.find(shapes)


def _misfit(tensor: Tensor, shape: Shape) -> str:
    built = list(tensor.shape_signature or tensor.shape)
    return f"input {tensor.name!r} is built for shape {built} and cannot take {list(shape)}"


def _is_batch(shape: Shape, tensor: Tensor) -> bool:
    return len(shape) == len(tensor.shape) and tensor.shape[:1] == (1,) and shape[0] > 1
