"""What a native kernel is written against: an Op emits its code into a Kernel."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from qrt.graph import Shape
from qrt.jit.ir.builder import I64, Builder, Index, Pointer, Value, minimum, offset_of, unravel
from qrt.jit.targets import Isa
from qrt.plan.memory import ALIGNMENT, Buffer, View

SHARE_BITS = 20
"""A call does the share [begin, end) of a kernel's work, in units of 2^-SHARE_BITS."""

_ENOUGH_TASKS = 32  # to share evenly; loops within a task need no divisions

PARAMETERS = "(ptr %arguments, i64 %begin, i64 %end, ptr %scratch)"


class Kernel(Builder):
    """One native function. It holds no addresses and no weights, so equal Ops share their code."""

    def __init__(self, isa: Isa, threads: int) -> None:
        super().__init__()
        self.isa, self.threads = isa, threads
        self.arguments: list[Buffer] = []
        self.scratch_bytes = 0
        self.cycles = 0.0  # a rough cost, which decides what is worth a second thread
        self.tasks = 1  # into how many shares the work can be split
        self._is_unshared = False
        self._finishers: list[Callable[[], None]] = []
        self._pointers: dict[Buffer, Pointer] = {}
        self._tables: dict[Hashable, Pointer] = {}

    def pointer(self, buffer: Buffer) -> Pointer:
        if buffer not in self._pointers:
            slot, address = self.fresh(), f"%{self.fresh()}"
            self.entry += [
                f"%{slot} = getelementptr ptr, ptr %arguments, i64 {len(self.arguments)}",
                f"{address} = load ptr, ptr %{slot}",
            ]
            self.arguments.append(buffer)
            self.alias(buffer, Pointer(self, address, buffer.dtype))
        return self._pointers[buffer]

    def at(self, view: View, coordinates: Sequence[Index] = ()) -> Pointer:
        """Where an element is, given its leading coordinates."""
        return self.pointer(view.buffer) + view.offset + offset_of(coordinates, view.strides)

    def table(self, constants: np.ndarray) -> Pointer:
        return self.pointer(Buffer.of(constants))

    def table_for(self, key: Hashable, make: Callable[[], np.ndarray]) -> Pointer:
        """One table for all the unrolled places that ask with the same key."""
        if key not in self._tables:
            self._tables[key] = self.table(make())
        return self._tables[key]

    def scratch(self, dtype: np.dtype, count: int) -> Pointer:
        """Memory of the running thread's own."""
        pointer = Pointer(self, "%scratch", dtype, self.scratch_bytes)
        self.scratch_bytes += -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return pointer

    def share(self, *shape: int, cycles: float) -> Iterator[list[Index]]:
        """A loop over this call's share of a grid of independent tasks, of `cycles` each."""
        count = math.prod(shape)
        self.cycles += count * cycles
        if self._is_unshared:
            yield from (unravel(task, shape) for task in self.range(0, count))
            return
        self.tasks = max(self.tasks, count)
        first, last = (Value(self, name, I64) * count >> SHARE_BITS for name in ("%begin", "%end"))
        with self.when(first < last):
            for task in self.range(first, last):
                yield unravel(task, shape)

    def in_sequence(self, count: int) -> Iterator[Index]:
        """A loop whose turns depend on each other, so that one thread does all the work in it."""
        for _ in self.share(1, cycles=0):
            before, self._is_unshared = self.cycles, True
            yield from self.range(0, count)
            self.cycles, self._is_unshared = before + (self.cycles - before) * count, False

    def alias(self, buffer: Buffer, pointer: Pointer) -> None:
        """From here on, the buffer lies there."""
        self._pointers[buffer] = pointer

    def tiles(self, shape: Shape, tile: Shape, cycles: float) -> Iterator[list[Index]]:
        """A loop over the corners of this call's share of the tiles that cover a shape."""
        counts = [ceil_div(size, step) for size, step in zip(shape, tile)]
        shared = 1
        while shared < len(counts) and math.prod(counts[:shared]) < _ENOUGH_TASKS:
            shared += 1

        def inner(place: list[Index]) -> Iterator[list[Index]]:
            if len(place) == len(counts):
                yield [start_within(at * n, n, size) for at, n, size in zip(place, tile, shape)]
                return
            for at in self.range(0, counts[len(place)]):
                yield from inner([*place, at])

        for place in self.share(*counts[:shared], cycles=cycles * math.prod(counts[shared:])):
            yield from inner(place)

    def cover(self, size: int, step: int, carry: list[Value] | None = None) -> Iterator[Index]:
        """The starts of steps that cover a range. The last steps back, so it needs no own code."""
        for start in self.range(0, size, step, carry):
            yield start_within(start, step, size)

    def on_finish(self, action: Callable[[], None]) -> None:
        self._finishers.append(action)

    def finish(self) -> str:
        for action in self._finishers:
            action()
        text = self.body()
        self.lines.clear()
        return text


def start_within(start: Index, step: int, size: int) -> Index:
    """Move a last, overhanging step back, to do some work twice rather than leave the range."""
    return minimum(start, max(size - step, 0)) if size % step else start


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@dataclass(eq=False, kw_only=True)
class Step(abc.ABC):
    """A step of a plan, native or not."""

    operators: list[int] = field(default_factory=list)  # of the graph, whose work it does

    @abc.abstractmethod
    def reads(self) -> list[Buffer]: ...

    @abc.abstractmethod
    def writes(self) -> list[Buffer]: ...


class Op(Step):
    """A native step. It has no effects but on the buffers that it writes."""

    @abc.abstractmethod
    def emit(self, k: Kernel) -> None: ...


@dataclass(eq=False)
class Routine(Op):
    """An Op that fuses with nothing: a function `body(k, *inputs, *outputs)` of views."""

    body: Callable[..., None]
    inputs: Sequence[View]
    outputs: Sequence[View]

    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs]

    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]

    def emit(self, k: Kernel) -> None:
        self.body(k, *self.inputs, *self.outputs)
