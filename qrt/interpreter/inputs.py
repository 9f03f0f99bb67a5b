"""The input tensors that users set, which a plan reads where they are."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qrt.bundle.spaces import Space, zeros
from qrt.format.tensors import check_size
from qrt.graph import Shape, Tensor
from qrt.runtime import copying
from qrt.runtime.instance import GuardFailed, Results
from qrt.runtime.live import LiveArray
from qrt.runtime.program import Program

_NO_RUN = -1


def blank(tensor: Tensor, shape: Shape) -> np.ndarray:
    """What a tensor holds before anything has written it."""
    check_size(shape, tensor.dtype)
    array = zeros(shape, tensor.dtype)
    if tensor.type == "string":
        array[...] = b""
    return array


class _Memory:
    """It grows, and as in the peers holds anything after a resize."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._flat, self.address = tensor, np.empty(0), 0

    def array(self, shape: Shape) -> np.ndarray:
        size = math.prod(shape)
        if not 0 < size <= self._flat.size:
            self._flat = blank(self._tensor, shape).reshape(-1)
            self.address = self._flat.ctypes.data
        return self._flat[:size].reshape(shape)


class Input:
    """It has two arrays, so that setting it keeps the value that repeating the last run needs.

    A graph with a History has that value there. It counts no runs, and so uses only one.
    """

    def __init__(self, tensor: Tensor, shape: Shape) -> None:
        self._memory, self._other_memory = _Memory(tensor), _Memory(tensor)
        self.array = self._other = self._memory.array(shape)
        self.is_plain = not tensor.dtype.hasobject  # Text must be checked and encoded.
        self._set_after = 0  # the number of runs before `array` was last swapped in
        self._borrows = False  # whether one of the two lies in a plan's memory
        self._binding: tuple[memoryview, int, int] | None = None

    def prepare(self, shape: Shape, live: LiveArray | None, runs: int) -> None:
        """For another plan. A new shape lies in the plan's own `live` input, to save a copy."""
        self._set_after = runs
        if self._binding:
            self.unbind()
        if shape != self.array.shape:
            self.array = self._other = live.part(shape) if live else self._memory.array(shape)
            self._borrows = live is not None
        elif self._borrows:
            self._give_back(self.array)

    def _give_back(self, value: np.ndarray) -> None:
        """Move to dense memory of its own, with this value."""
        own = self._memory.array(value.shape)
        own[...] = value
        self.array = self._other = own
        self._borrows = False

    def set(self, value: object, runs: int) -> bool:
        """Whether it took the value, which it does if that needs no conversion."""
        if self._set_after == runs:
            return copying.fill((self.array,), (value,))
        if self._other is self.array:
            self._other = self._other_memory.array(self.array.shape)
        if not copying.fill((self._other,), (value,)):
            return False
        self.array, self._other, self._set_after = self._other, self.array, runs
        self._memory, self._other_memory = self._other_memory, self._memory
        if self._binding:
            addresses, buffer, _ = self._binding
            addresses[buffer] = self._memory.address
        return True

    def writable(self, runs: int) -> np.ndarray:
        present = self.array
        if self._borrows:  # A view must be dense.
            present = present.copy()
            self._give_back(self.of_last_run(runs))
            self._set_after = _NO_RUN
        if self._set_after != runs:
            self.set(present, runs)
        return self.array

    def of_last_run(self, runs: int) -> np.ndarray:
        return self._other if self._set_after == runs else self.array

    def bind(self, addresses: memoryview, buffer: int) -> None:
        """Keep that entry of a plan's table of addresses pointing at `array`."""
        self._binding = addresses, buffer, addresses[buffer]
        addresses[buffer] = self._memory.address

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
