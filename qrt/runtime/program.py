"""Programs: plans with what it takes to finish a run, when a guard fails or a batch is split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qrt.bundle.request import Request, Shapes
from qrt.errors import InputError
from qrt.graph import Shape, Tensor
from qrt.graph.batches import Batch
from qrt.runtime.instance import GuardFailed, Instance, Results
from qrt.runtime.live import LiveArray
from qrt.runtime.state import State

Compute = Callable[[Sequence[np.ndarray]], Results]
Shortcut = Callable[[tuple[Any, ...]], Results | None]
"""Runs inputs that nobody has checked, or gives None and leaves the state as it was."""


def no_shortcut(inputs: tuple[Any, ...]) -> None:
    return None


class Program:
    """Runs a plan on whole inputs. `run` and `compute` are as an Instance's."""

    is_one_plan = False
    """Whether a caller may start `instance` itself, and turn to `compute` if a guard fails."""
    live_inputs: Sequence[LiveArray | None] | None = None
    """As an Instance's. An input that already lies in its live array is not copied."""
    shortcut: Shortcut = staticmethod(no_shortcut)
    """For more runs on the shapes that it was chosen for. Any run may change it."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        return self.instance.compute(inputs)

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
        return self.instance.manifest.shapes[index]

    def exact_shape(self, index: int) -> Shape | None:
        """With all that the inputs' shapes settle, which may take some configuring."""
        return self.shape(index)


class Guarded(Program):
    """A plan with live extents or guesses. If a guard fails, another plan runs the same inputs."""

    def __init__(
        self,
        instance: Instance,
        state: State,
        enlarged: Callable[[Request], Instance | None],
        otherwise: Callable[[Shapes], Program],
    ) -> None:
        self._state, self._enlarged, self._otherwise = state, enlarged, otherwise
        self._may_enlarge = True
        self._use(instance)

    def fastest_compute(self) -> Compute:
        return self.compute if self.instance.has_guards else self.instance.compute

    def _use(self, instance: Instance) -> None:
        self.instance = instance
        # Copies of the state that a stopped run would leave changed. None stands for all of it.
        written = instance.state_written_before_guards()
        self._undo = None if written is None else [(array, array.copy()) for array in written]
        self.is_one_plan = written is not None and not written
        has_shortcut = self.is_one_plan and instance.has_fixed_inputs
        self.shortcut = instance.shortcut if has_shortcut else no_shortcut

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        while True:
            snapshot = self._state.snapshot() if self._undo is None else None
            for array, saved in self._undo or ():
                saved[...] = array
            try:
                return self.instance.compute(inputs)
            except GuardFailed as failure:
                is_over_capacity = failure.is_over_capacity
            if snapshot:
                self._state.restore(snapshot)
            for array, saved in self._undo or ():
                array[...] = saved
            if not (is_over_capacity and self._enlarge()):
                return self._otherwise(tuple([x.shape for x in inputs])).compute(inputs)

    def _enlarge(self) -> bool:
        if self._may_enlarge and (instance := self._enlarged(self.instance.request)):
            self._use(instance)
        else:
            self._may_enlarge = False
        return self._may_enlarge


class SampleBySample(Program):
    """Runs a program for one sample on each sample of a batch."""

    def __init__(self, one: Program, batch: Batch, tensors: Sequence[Tensor]) -> None:
        self.instance, self._one, self._batch, self._tensors = one.instance, one, batch, tensors

    def sample(self, inputs: Sequence[np.ndarray], n: int) -> list[np.ndarray]:
        return self._batch.sample(inputs, n)

    def shape(self, index: int) -> Shape | None:
        return self._of_batch(index, self._one.shape(index))

    def exact_shape(self, index: int) -> Shape | None:
        return self._of_batch(index, self._one.exact_shape(index))

    def _of_batch(self, index: int, shape: Shape | None) -> Shape | None:
        is_shared = self._tensors[index].data is not None
        return shape if shape is None or is_shared else self._joined(shape)

    def _joined(self, shape: Shape) -> Shape:
        return (self._batch.size, *(shape[1:] if shape[:1] == (1,) else shape))

    def compute(self, inputs: Sequence[np.ndarray]) -> Results:
        return self.run(inputs)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs: list[np.ndarray] = []
        for n in range(self._batch.size):
            results = self._one.run(self.sample(inputs, n))
            outputs = outputs or [np.empty(self._joined(x.shape), x.dtype) for x in results]
            for output, result in zip(outputs, results):
                if self._joined(result.shape) != output.shape:
                    raise InputError("these samples give results of unlike shapes: run each alone")
                output[n : n + 1] = result
        return outputs
