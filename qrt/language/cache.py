"""A decoder's state: which steps have written it, and how to take some of them back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from qrt.language.signatures import DecoderSpec
from qrt.language.steps import Step

# A chat's next prompt may lack the last few tokens of this one, which the latest may hold.
_CHECKPOINTS = 2

_Result = TypeVar("_Result")


class Contents(NamedTuple):
    steps: list[Step]
    arrays: list[np.ndarray]
    checkpoints: dict[int, list[np.ndarray]]


class Cache:
    """Its arrays are of two kinds.

    One has a slot for each position. Going back costs nothing, since a step overwrites its slots
    before it reads them. The other is rolling state, such as a ring buffer or a recurrent layer's.
    That goes back to a checkpoint, which is a copy from after a full prefill of the longest kind.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], spec: DecoderSpec) -> None:
        self.steps: list[Step] = []
        slot_axes = spec.slot_axes
        self._slots = [np.moveaxis(arrays[name], axis, 0) for name, axis in slot_axes.items()]
        self._rolling = [array for name, array in arrays.items() if name not in slot_axes]
        self._longest_prefill = max((forward.length for forward in spec.prefills), default=0)
        self._checkpoints: dict[int, list[np.ndarray]] = {}  # by the number of steps before each
        self._is_torn = False  # by an interrupt, so that the rolling state is after no step

    def keep_common(self, steps: Sequence[Step]) -> None:
        """Go back to as long a start of these steps as it can."""
        unequal = (at for at, (a, b) in enumerate(zip(self.steps, steps)) if a != b)
        self.rewind(next(unequal, len(steps)))

    def rewind(self, count: int) -> None:
        """Keep that many steps at most."""
        if count >= len(self.steps) and not self._is_torn:
            return
        self._is_torn = True
        if self._rolling:
            self._checkpoints = {at: x for at, x in self._checkpoints.items() if at <= count}
            count = max(self._checkpoints, default=0)
            for at, array in enumerate(self._rolling):
                array[...] = self._checkpoints[count][at] if count else 0
        del self.steps[count:]
        self._is_torn = False

    def append(self, step: Step, run: Callable[[Step], _Result]) -> _Result:
        self._is_torn = True
        result = run(step)
        self.steps.append(step)
        self._is_torn = False
        if self._rolling and len(step.tokens) == self._longest_prefill:
            if len(self._checkpoints) == _CHECKPOINTS:
                del self._checkpoints[min(self._checkpoints)]
            self._checkpoints[len(self.steps)] = [array.copy() for array in self._rolling]
        return result

    def save(self) -> Contents:
        """A copy of the part that is in use."""
        self.rewind(len(self.steps))
        arrays = [array.copy(order="K") for array in self._in_use(self.steps)]
        return Contents(self.steps.copy(), arrays, self._checkpoints.copy())

    def load(self, contents: Contents) -> None:
        self._is_torn, self._checkpoints, self.steps = True, {}, []
        for array, saved in zip(self._in_use(contents.steps), contents.arrays):
            array[...] = saved
        self.steps, self._checkpoints = contents.steps.copy(), contents.checkpoints.copy()
        self._is_torn = False

    def _in_use(self, steps: Sequence[Step]) -> list[np.ndarray]:
        end = steps[-1].end if steps else 0
        return [*(array[:end] for array in self._slots), *self._rolling]
