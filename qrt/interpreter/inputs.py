"""The input tensors that users set, which a plan reads where they are."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qrt.bundle.spaces import Space, zeros
from qrt.format.tensors import check_size
from qrt.graph import Shape, Tensor
from qrt.runtime.builtins import Fill
from qrt.runtime.instance import GuardFailed, Results
from qrt.runtime.live import LiveArray
from qrt.runtime.program import Program


def blank(tensor: Tensor, shape: Shape) -> np.ndarray:
    """What a tensor holds before anything has written it."""
    check_size(shape, tensor.dtype)
    array = zeros(shape, tensor.dtype)
    if tensor.type == "string":
        array[...] = b""
    return array


class Input:
    """It has two arrays, so that setting it keeps the value that repeating the last run needs.

    A graph with a History has that value there. It counts no runs, and so uses only one.
    """

    def __init__(self, tensor: Tensor, shape: Shape) -> None:
        self.array = self._other = blank(tensor, shape)
        self._is_text = tensor.dtype.hasobject  # which must be checked and encoded
        self._fill: Fill | None = None
        self.set_after = 0  # the number of runs before `array` was last swapped in
        self._tensor, self._memory = tensor, self.array.reshape(-1)
        self._borrows = False  # whether one of the two lies in a plan's memory
        self._addresses = [0, 0]  # of `array` and `_other`, once a plan reads them
        self._binding: tuple[memoryview, int, int] | None = None

    def prepare(self, shape: Shape, live: LiveArray | None, fill: Fill, runs: int) -> None:
        """For another plan. A new shape lies in the plan's own `live` input, to save a copy.

        As in the peers, its memory is then used again, and holds anything until it is set.
        """
        self.set_after, self._fill = runs, None if self._is_text else fill
        if self._binding:
            self.unbind()
        if shape != self.array.shape:
            self.array = self._other = live.part(shape) if live else self._own(shape)
            self._borrows = live is not None
        elif self._borrows:
            self._give_back()

    def _own(self, shape: Shape) -> np.ndarray:
        size = math.prod(shape)
        if not 0 < size <= self._memory.size:
            self._memory = blank(self._tensor, shape).reshape(-1)
        return self._memory[:size].reshape(shape)

    def _give_back(self) -> None:
        """Move to dense memory of its own, with the value that was set last."""
        own = self._own(self.array.shape)
        own[...] = self.array
        self.array = self._other = own
        self._borrows = False

    def set(self, value: object, runs: int) -> bool:
        """Whether it took the value, which it does if that needs no conversion."""
        fill = self._fill
        if fill is None or self.set_after == runs:
            return fill is not None and fill((self.array,), (value,))
        if self._other is self.array:
            self._add_other()
        if not fill((self._other,), (value,)):
            return False
        self._swap(runs)
        return True

    def _add_other(self) -> None:
        self._other = zeros(self.array.shape, self.array.dtype)
        self._addresses = [self.array.ctypes.data, self._other.ctypes.data]

    def _swap(self, runs: int) -> None:
        """For the first write after a run."""
        if self._other is self.array:
            self._add_other()
        self.array, self._other, self.set_after = self._other, self.array, runs
        self._addresses.reverse()
        if self._binding:
            self._binding[0][self._binding[1]] = self._addresses[0]

    def writable(self, runs: int) -> np.ndarray:
        if self._borrows:  # A view must be dense.
            last = self.of_last_run(runs).copy()
            self._give_back()
            self._swap(runs)
            self.array[...], self._other[...] = self._other, last
        if self.set_after != runs:
            self._swap(runs)
            self.array[...] = self._other
        return self.array

    def of_last_run(self, runs: int) -> np.ndarray:
        return self._other if self.set_after == runs else self.array

    def bind(self, addresses: memoryview, buffer: int) -> None:
        """Keep that entry of a plan's table of addresses pointing at `array`."""
        self._binding = addresses, buffer, addresses[buffer]
        addresses[buffer] = self.array.ctypes.data

    def unbind(self) -> None:
        if self._binding:
            addresses, buffer, own = self._binding
            addresses[buffer] = own
            self._binding = None

    @contextlib.contextmanager
    def unbound(self) -> Iterator[None]:
        """While the plan takes inputs the ordinary way."""
        binding = self._binding
        self.unbind()
        try:
            yield
        finally:
            if binding:
                self.bind(*binding[:2])


def runner(
    program: Program, inputs: Sequence[Input], *, state_is_shared: bool
) -> Callable[[], Results]:
    """A run that copies neither inputs nor outputs, as far as the program allows.

    Its results last until the next run. So they must not lie in state that others can change.
    """
    plan, compute = program.instance, program.run if state_is_shared else program.compute

    def on_copies() -> Results:
        return compute([input.array for input in inputs])

    if not program.is_one_plan or plan.manifest.numpy_steps or plan.has_unplaced_ends:
        return on_copies
    spaces = plan.output_spaces
    if Space.EXTERNAL in spaces or (state_is_shared and Space.STATE in spaces):
        return on_copies
    for input, place in zip(inputs, plan.manifest.inputs):
        assert place
        input.bind(plan.linked.addresses.data, place.buffer)
    start, outputs = plan.start, plan.outputs

    def in_place() -> Results:
        if program.instance is not plan:  # It has made way for one with larger capacities.
            return on_copies()
        if rows_left := start():
            try:
                plan.finish(rows_left)
            except GuardFailed:
                return on_copies()
        return outputs

    return in_place
