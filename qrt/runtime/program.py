"""Programs: plans with what it takes to finish a run, when a guard fails or a batch is split."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from qrt.bundle.request import Request
from qrt.errors import InputError, LimitError
from qrt.graph import Shape, Tensor
from qrt.runtime.instance import GuardFailed, Instance, Results
from qrt.runtime.live import LiveArray
from qrt.runtime.session import Session

Shapes = tuple[Shape, ...]
Compute = Callable[[Sequence[np.ndarray]], Results]

_ROOM_FACTOR, _MOST_ROOM = 4, 1 << 16


class Program:
    """Runs a plan on whole inputs. `run` and `compute` are as an Instance's."""

    is_one_plan = False
    """Whether a caller may start `plan` itself, and turn to `compute` if a guard fails."""
    input_rooms: Sequence[LiveArray | None] | None = None
    """As an Instance's. An input that already lies in its room is not copied."""

    def __init__(self, plan: Instance) -> None:
        self.plan = plan

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        return self.plan.compute(inputs)

    def fastest_compute(self) -> Compute:
        """`compute`, or what it comes down to: a small model feels each Python call."""
        return self.compute

    def move_to(self, shapes: Shapes) -> bool:
        """Serve these input shapes from here on, if its plan is the one for them too."""
        return False

    def replay(self, inputs: Sequence[np.ndarray]) -> None:
        """Repeat an earlier run for its effect on the state, though the program has moved since."""
        self.compute(inputs)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [x.copy() for x in self.compute(inputs)]

    def sample(self, inputs: Sequence[np.ndarray], n: int) -> list[np.ndarray]:
        """What the plan takes for the n-th sample."""
        return list(inputs)

    def shape(self, index: int) -> Shape | None:
        """A tensor's, with -1 for a live extent. None if it has not even a capacity."""
        return self.plan.manifest.shapes[index]

    def exact_shape(self, index: int) -> Shape | None:
        """With all that the inputs' shapes settle, which may take some configuring."""
        return self.shape(index)


class Guarded(Program):
    """A plan with live extents or guesses. If a guard fails, another plan runs the same inputs."""

    def __init__(
        self, session: Session, request: Request, otherwise: Callable[[Shapes], Program]
    ) -> None:
        super().__init__(session.plan(request))
        self._session, self._request, self._otherwise = session, request, otherwise
        self._prepare_undo()

    def fastest_compute(self) -> Compute:
        return self.compute if self.plan.has_guards else self.plan.compute

    def _prepare_undo(self) -> None:
        """Room for the state that a stopped run would leave changed. None stands for all of it."""
        written = self.plan.state_written_before_guards()
        self._undo = None if written is None else [(array, array.copy()) for array in written]
        self.is_one_plan = written is not None and not written

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        while True:
            snapshot = self._session.state.snapshot() if self._undo is None else None
            for array, saved in self._undo or ():
                saved[...] = array
            try:
                return self.plan.compute(inputs)
            except GuardFailed as failure:
                needs_room = failure.needs_room
            if snapshot:
                self._session.state.restore(snapshot)
            for array, saved in self._undo or ():
                array[...] = saved
            if not (needs_room and self._make_room()):
                return self._otherwise(tuple([x.shape for x in inputs])).compute(inputs)

    def _make_room(self) -> bool:
        if self._request.room >= _MOST_ROOM:
            return False
        self._request = self._request._replace(room=self._request.room * _ROOM_FACTOR)
        try:
            self.plan = self._session.plan(self._request)
        except LimitError:
            self._request = self._request._replace(room=_MOST_ROOM)
            return False
        self._prepare_undo()
        return True


class SampleBySample(Program):
    """Runs a program for one sample on each slice of the inputs at the `batched` positions."""

    def __init__(
        self, one: Program, batched: Sequence[int], samples: int, tensors: Sequence[Tensor]
    ) -> None:
        self.plan, self._one = one.plan, one
        self._batched, self._samples, self._tensors = batched, samples, tensors

    def sample(self, inputs: Sequence[np.ndarray], n: int) -> list[np.ndarray]:
        return [x[n : n + 1] if at in self._batched else x for at, x in enumerate(inputs)]

    def shape(self, index: int) -> Shape | None:
        return self._of_batch(index, self._one.shape(index))

    def exact_shape(self, index: int) -> Shape | None:
        return self._of_batch(index, self._one.exact_shape(index))

    def _of_batch(self, index: int, shape: Shape | None) -> Shape | None:
        is_shared = self._tensors[index].data is not None
        return shape if shape is None or is_shared else self._joined(shape)

    def _joined(self, shape: Shape) -> Shape:
        return (self._samples, *(shape[1:] if shape[:1] == (1,) else shape))

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        return self.run(inputs)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs: list[np.ndarray] = []
        for n in range(self._samples):
            results = self._one.run(self.sample(inputs, n))
            outputs = outputs or [np.empty(self._joined(x.shape), x.dtype) for x in results]
            for output, result in zip(outputs, results):
                if self._joined(result.shape) != output.shape:
                    raise InputError("these samples give results of unlike shapes: run each alone")
                output[n : n + 1] = result
        return outputs
