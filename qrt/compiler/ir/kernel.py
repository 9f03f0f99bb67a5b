"""What a native kernel is written against: an Op emits its code into a Kernel."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrt.bundle.spaces import aligned
from qrt.bundle.table import SHARE_BITS
from qrt.bundle.target import ARCHITECTURES, Target
from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.expansions import expansions_for
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import (
    I32,
    I64,
    U8,
    Index,
    Pointer,
    Value,
    concatenate,
    minimum,
    offset_of,
    unravel,
)
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.compiler.steps import Step
from qrt.compiler.targets import INSTRUCTION_SETS, Isa
from qrt.graph import Shape
from qrt.graph.extents import Atom, Extent, Size, Variable, as_variable, capacities, capacity

_ENOUGH_TASKS = 32  # to share evenly; loops within a task need no divisions

PARAMETERS = "(ptr %arguments, ptr %addresses, i64 %begin, i64 %end, ptr %scratch)"
"""`arguments` has the numbers of the kernel's buffers, and `addresses` where each number lies."""


class Kernel(Builder):
    """One native function. It holds no addresses and no weights, so equal Ops share their code."""

    def __init__(self, target: Target, extents: Buffer) -> None:
        """`extents` is the run's table of live extents."""
        architecture = ARCHITECTURES[target.architecture]
        super().__init__(architecture, expansions_for(architecture))
        self.isa, self.threads = INSTRUCTION_SETS[target.isa], target.threads
        self._extents = extents
        self.arguments: list[Buffer] = []
        self.windows: dict[Buffer, Buffer] = {}  # each stands for a band of a larger tensor
        self.scratch_bytes = 0
        self.cycles = 0.0  # a rough cost, which decides what is worth a second thread
        self.tasks = 1  # into how many shares the work can be split
        self.half: Half | None = None  # the format of its products' factors, if they have 16 bits
        self._is_unshared = False
        self.turns = 1  # how often a step runs the Op that is being emitted
        self._finishers: list[Callable[[], None]] = []
        self._pointers: dict[Buffer, Pointer] = {}
        self._tables: dict[Hashable, Pointer] = {}
        self._loaded: dict[tuple[int, np.dtype, int], Value] = {}
        self._entries: dict[tuple[int, np.dtype], tuple[Loaded, Value]] = {}
        self._entry_words: list[int] = []
        self._loaded_table = Buffer.of(np.zeros(0, I64))
        self._atoms: dict[Atom, Value] = {}

    def pointer(self, buffer: Buffer) -> Pointer:
        if buffer not in self._pointers:
            address, dtype = self._address(len(self.arguments)), buffer.dtype
            self.alias(buffer, Pointer(self, address, dtype, alignment=dtype.itemsize))
            self.arguments.append(buffer)
        return self._pointers[buffer]

    def _address(self, argument: int) -> str:
        with self.at_entry():
            number = (Pointer(self, "%arguments", I64) + argument).load()
            return self.name(f"load ptr, {Pointer(self, '%addresses', I64) + number}")

    def at(self, view: View, coordinates: Sequence[Index] = ()) -> Pointer:
        """Where an element is, given its leading coordinates."""
        return self.pointer(view.buffer) + view.offset + offset_of(coordinates, view.strides)

    def extent(self, extent: Extent) -> Value:
        """As it is when the kernel starts."""
        with self.at_entry():
            total = self.constant(extent.constant, I64)
            for atom, coefficient in extent.terms.items():
                if atom not in self._atoms:
                    self._atoms[atom] = self._evaluate(atom)
                total += self._atoms[atom] * coefficient
        return total

    def _evaluate(self, atom: Atom) -> Value:
        if isinstance(atom, Variable):
            return self.slot(atom).load()
        if atom.name == "floor_divide":
            dividend, divisor = atom.operands
            sign = self.extent(dividend) >> 63  # flips negative numbers, since `/` truncates
            return (self.extent(dividend) ^ sign) / divisor ^ sign
        functions: dict[str, Callable[[Value, Value], Value]] = {
            "product": operator.mul,
            "minimum": Value.minimum,
            "maximum": Value.maximum,
        }
        return functools.reduce(functions[atom.name], self.alike(*atom.operands))

    def slot(self, variable: Variable) -> Pointer:
        return self.pointer(self._extents) + variable.slot

    def define(self, extent: Size, value: Index) -> None:
        """Give its value to an extent that this kernel counts, which must be within its bounds."""
        variable = as_variable(extent)
        assert variable
        self.slot(variable).store(self.alike(value)[0].astype(I64))

    def constant(self, numbers: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        """For speed, a Loaded zero stays a constant, since LLVM drops what it makes idle."""
        if not isinstance(numbers, Loaded) or dtype.kind not in "iu":
            return super().constant(numbers, dtype, lanes)
        if self.isa.prefers_size:
            return self._load_alone(numbers, dtype).splat(lanes)
        if not numbers:
            return super().constant(numbers, dtype, lanes)
        if lanes == 1:
            return self._load_at_entry(numbers, dtype, 1)
        register = self._load_at_entry(numbers, dtype, self.isa.vector_bytes // dtype.itemsize)
        return concatenate([register] * ceil_div(lanes, register.lanes)).slice(0, lanes)

    def _load_at_entry(self, number: int, dtype: np.dtype, lanes: int) -> Value:
        """Each entry is an int64. Every Target is little-endian, so a narrower load serves too."""
        if (key := (number, dtype, lanes)) not in self._loaded:
            entry = (self.pointer(self._loaded_table) + len(self._loaded)).view(dtype)
            with self.at_entry():
                self._loaded[key] = entry.load().splat(lanes)
            table = np.array([number for number, _, _ in self._loaded], I64)
            self._loaded_table.data, self._loaded_table.size = table, len(table)
        return self._loaded[key]

    def _load_alone(self, number: Loaded, dtype: np.dtype) -> Value:
        """An entry for each Loaded object, so that numbers equal by chance do not change the text.

        It is an int32, or two of them for 64 bits.
        """
        if (key := (id(number), dtype)) not in self._entries:
            table, count = self._loaded_table, ceil_div(dtype.itemsize, I32.itemsize)
            entry = self.pointer(table).view(I32) + len(self._entry_words)
            with self.at_entry():
                words = entry.load(count)
                value = words.astype(dtype) if count == 1 else words.view(dtype)
            self._entries[key] = number, value  # The object is kept, so that its id stays its own.
            self._entry_words += np.array([number], I64).view(I32)[:count].tolist()
            table.data = np.array(self._entry_words, I32)
            table.dtype, table.size = I32, len(table.data)
        return self._entries[key][1]

    def with_loaded_sizes(self, view: View) -> View:
        """Its shape and strides become Loaded, unless they are live or in a larger Op's loop."""
        if self._is_unshared or view.is_live:
            return view

        def loaded(numbers: Sequence[int]) -> tuple[int, ...]:
            return tuple(Loaded(n) if n > 1 else n for n in numbers)

        return replace(view, shape=loaded(view.shape), strides=loaded(view.strides))

    def table(self, constants: np.ndarray) -> Pointer:
        return self.pointer(Buffer.of(constants))

    def table_for(self, key: Hashable, make: Callable[[], np.ndarray]) -> Pointer:
        """One table for all the unrolled places that ask with the same key."""
        if key not in self._tables:
            self._tables[key] = self.table(make())
        return self._tables[key]

    def scratch(self, dtype: np.dtype, count: int) -> Pointer:
        """Memory of the running thread's own. For size, places after a Loaded count are too."""
        start = self.scratch_bytes if self.isa.prefers_size else int(self.scratch_bytes)
        self.scratch_bytes += aligned(capacity(count) * dtype.itemsize, self.isa.alignment)
        with self.at_entry():
            return (Pointer(self, "%scratch", U8) + start).view(dtype).aligned(dtype.itemsize)

    def share(self, *shape: int, cycles: float) -> Iterator[list[Index]]:
        """A loop over this call's share of a grid of independent tasks, of `cycles` each."""
        most = math.prod(capacities(shape))
        self.cycles += most * cycles
        count = math.prod(shape)
        if self._is_unshared:
            yield from (unravel(task, shape) for task in self.range(0, count))
            return
        self.tasks = max(self.tasks, most)
        first, last = (Value(self, name, I64) * count >> SHARE_BITS for name in ("%begin", "%end"))
        with self.when(first < last):
            for task in self.range(first, last):
                yield unravel(task, shape)

    def in_sequence(self, count: int) -> Iterator[Index]:
        """A loop whose iterations depend on each other, so that one thread does all the work."""
        for _ in self.share(1, cycles=0):
            with self.repeated(capacity(count)):
                yield from self.range(0, count)

    def share_whole_ops(self, *shape: int) -> Iterator[list[Index]]:
        """Like `share`, for tasks that emit Ops: each does all their work, and costs as much."""
        for task in self.share(*shape, cycles=0):
            with self.repeated(math.prod(capacities(shape))):
                yield task

    @contextlib.contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        """Around Ops in a loop of so many turns. One thread does all the work of a turn."""
        before, was_unshared, self._is_unshared = self.cycles, self._is_unshared, True
        outer_turns, self.turns = self.turns, self.turns * times
        yield
        self.cycles, self._is_unshared = before + (self.cycles - before) * times, was_unshared
        self.turns = outer_turns

    def alias(self, buffer: Buffer, pointer: Pointer) -> None:
        """From here on, the buffer lies there."""
        self._pointers[buffer] = pointer

    def tiles(self, shape: Shape, tile: Shape, cycles: float) -> Iterator[list[Index]]:
        """A loop over the corners of this call's share of the tiles that cover a shape."""
        counts = [ceil_div(size, step) for size, step in zip(shape, tile)]
        most = capacities(counts)
        shared = 1
        enough = 1 if self._is_unshared else _ENOUGH_TASKS
        while shared < len(counts) and math.prod(most[:shared]) < enough:
            shared += 1

        def inner(place: list[Index]) -> Iterator[list[Index]]:
            if len(place) == len(counts):
                yield [start_within(at * n, n, size) for at, n, size in zip(place, tile, shape)]
                return
            for at in self.range(0, counts[len(place)]):
                yield from inner([*place, at])

        for place in self.share(*counts[:shared], cycles=cycles * math.prod(most[shared:])):
            yield from inner(place)

    def cover(self, size: int, step: int) -> Iterator[Index]:
        """The starts of pieces that cover a range. The last steps back, so it needs no own code."""
        for start in self.range(0, size, step):
            yield start_within(start, step, size)

    def on_finish(self, action: Callable[[], None]) -> None:
        self._finishers.append(action)

    def finish(self) -> str:
        for action in self._finishers:
            action()
        text = self.body()
        self.lines.clear()
        self._addresses.clear()
        return text


def start_within(start: Index, step: int, size: int) -> Index:
    """Move a last, overhanging piece back, to do some work twice rather than leave the range.

    A piece may overhang a live extent, since the buffer reaches to its capacity.
    """
    size = capacity(size)
    may_overhang = size % step or isinstance(size, Loaded)
    return minimum(start, max(size - step, 0)) if may_overhang else start


class Op(Step):
    """A native step. It has no effects but on the buffers that it writes."""

    @abc.abstractmethod
    def emit(self, k: Kernel) -> None: ...

    def tiled(self, isa: Isa) -> list[Op]:
        """The Ops that replace it after fusion: those that pack its operands, then itself."""
        return [self]


class Foldable(Op):
    """An Op with one source and one target, which runs while planning if its source is constant.

    `layout` says all that it does. Its repr and the source's bytes are the key in the pool.
    """

    layout: object
    source: View
    target: View

    @abc.abstractmethod
    def fold(self, source: np.ndarray) -> np.ndarray: ...

    def reads(self) -> list[Buffer]:
        return [self.source.buffer]

    def writes(self) -> list[Buffer]:
        return [self.target.buffer]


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

    @property
    def kind(self) -> str:
        function = self.body.func if isinstance(self.body, functools.partial) else self.body
        return function.__name__.strip("_")

    def emit(self, k: Kernel) -> None:
        self.body(k, *self.inputs, *self.outputs)
