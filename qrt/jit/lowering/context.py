"""The state of turning Layers into Ops, and the moves that every rule is made of."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qrt.backend_cpu.layer import Layer
from qrt.errors import Error
from qrt.graph import Shape, Tensor
from qrt.graph.extents import Condition, Size, Undecided, Variable, capacities, capacity, is_live
from qrt.image.image import OUT_OF_ROOM, WRONG_GUESS, FaultRecord
from qrt.image.table import STATUS_WORDS
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import BOOL, F32, I8, I16, I32, I64, U8, Value
from qrt.jit.ir.expression import Expression, apply
from qrt.jit.ir.kernel import Kernel, Routine
from qrt.jit.ir.tile import fill_border
from qrt.jit.kernels import elementwise
from qrt.jit.kernels.checks import Counting, Fault, Guard, StoreExtents
from qrt.jit.kernels.copy import Copy
from qrt.jit.kernels.elementwise import Map, Writer
from qrt.jit.targets import Isa
from qrt.plan.memory import Buffer, Frame, View, dense_strides, merge_axes
from qrt.plan.spaces import Space
from qrt.plan.steps import Label, Step

NATIVE_TYPES = (BOOL, U8, I8, I16, I32, I64, F32, np.dtype(np.complex64))

Rule = Callable[..., "View | Sequence[View]"]
"""(lowering, params, *operands) -> results, which need only have their outputs' sizes."""

RULES: dict[Callable[..., Any], Rule] = {}
LIVE_RULES: set[Callable[..., Any]] = set()
_SomeRule = TypeVar("_SomeRule", bound=Rule)

# A huge dilation would make a frame that is nearly all border.
_MOST_FRAME_GROWTH, _ANY_FRAME_ELEMENTS = 8, 2**20


def lowers(*kernels: Callable[..., Any], live: bool = False) -> Callable[[_SomeRule], _SomeRule]:
    """Register the native counterpart of cker kernels.

    With `live`, its shapes and Params may hold live extents, as those of elementwise rules always
    may. Where it then needs a plain number, it declines.
    """

    def register(rule: _SomeRule) -> _SomeRule:
        RULES.update(dict.fromkeys(kernels, rule))
        LIVE_RULES.update(kernels if live else ())
        return rule

    return register


class Declined(Exception):
    """A rule does not cover this case, so the Layer runs in NumPy."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def constant(view: View) -> np.ndarray:
    require(view.is_constant)
    return view.values()


def is_constant(view: View) -> bool:
    return view.is_constant


class Padding(NamedTuple):
    inner: View
    widths: Sequence[tuple[int, int]]
    value: float | np.ndarray


class Definition(NamedTuple):
    """A tensor as an elementwise expression, which may be a plain copy."""

    result: View
    expression: Expression
    operator: int


class Origin(NamedTuple):
    """A tensor as the result of a Layer."""

    result: View
    layer: Layer
    operands: Sequence[View]
    operator: int


@dataclass
class Reusable:
    """What later rules can build on. Entries are only added, so the newest can be taken back."""

    results: dict[object, Any] = field(default_factory=dict)
    """Common subexpressions, by a key that the rule chooses."""
    in_frames: dict[View, View] = field(default_factory=dict)
    """Where a tensor also lies inside a frame. Reading it there spares its other copy."""
    paddings: dict[View, Padding] = field(default_factory=dict)
    """What a padded tensor was made from, so that a frame's border can do the padding."""
    originals: dict[View, View] = field(default_factory=dict)
    """The slice that a tensor is a copy of, so that a concatenation can update in place."""
    tables: dict[View, Any] = field(default_factory=dict)
    """The tensors that are functions of one 8-bit tensor."""
    definitions: dict[Buffer, Definition] = field(default_factory=dict)
    origins: dict[Buffer, Origin] = field(default_factory=dict)
    """How each buffer was made, so that a rule can recognize a pattern that it ends."""
    variables: dict[Variable, None] = field(default_factory=dict)
    """The live extents that have been stored."""

    def mark(self) -> list[int]:
        return [len(entries) for entries in vars(self).values()]

    def forget_since(self, mark: Sequence[int]) -> None:
        for entries, count in zip(vars(self).values(), mark):
            while len(entries) > count:
                entries.popitem()


class Loop(NamedTuple):
    subject: str
    top: Label
    end: Label
    counters: Buffer
    free_iterations: int


class Lowering:
    def __init__(
        self,
        isa: Isa,
        state_name: Callable[[np.ndarray], str],
        add_graph: Callable[[Any, Sequence[View | None]], list[View | None]],
    ) -> None:
        self.isa, self._state_name = isa, state_name
        self.add_graph = add_graph
        """Adds the steps of a called graph's `Body`, and gives its outputs."""
        self.steps: list[Step] = []
        self.reusable = Reusable()
        self.faults: dict[FaultRecord, int] = {}  # with the number of each
        self.loops: list[Loop] = []
        self.status = View.named(Space.EXTERNAL, "status", I64, (STATUS_WORDS,))
        self.extents = Buffer(I64, 0, Space.EXTERNAL, name="extents")
        self._state: dict[int, View] = {}
        self._callers: list[str] = []
        # Of the operator that is being lowered:
        self.operator = 0  # its index, or that of the main graph's operator that calls it
        self.outputs: Sequence[Tensor] = ()
        self.is_live = False
        self._describe: Callable[[], str] = str

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def subject(self) -> str:
        """How an error names the operator."""
        return ": ".join([*self._callers, self._describe()])

    def begin(self, index: int, describe: Callable[[], str], *, is_live: bool) -> None:
        self.operator = self.operator if self._callers else index
        self._describe, self.is_live = describe, is_live

    def add(self, step: Step) -> None:
        if self.is_live and isinstance(step, Writer):
            require(all(place.fits for place in step.places() if isinstance(place, View)))
        step.operators, step.uses_extents = [self.operator], self.is_live
        self.steps.append(step)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """For steps that a run may skip or repeat, so that later ones cannot build on them."""
        mark = self.reusable.mark()
        try:
            yield
        finally:
            self.reusable.forget_since(mark)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """For the operators of a called graph. Afterwards, the caller is being lowered again."""
        caller = self.outputs, self.is_live, self._describe
        self._callers.append(self._describe())
        try:
            with self.block():
                yield
        finally:
            self._callers.pop()
            self.outputs, self.is_live, self._describe = caller

    @contextlib.contextmanager
    def making(self, output: Tensor) -> Iterator[None]:
        """For a rule that is applied to make something else than the operator's own output."""
        outputs, self.outputs = self.outputs, [output]
        try:
            yield
        finally:
            self.outputs = outputs

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Collect steps, and what they make reusable, apart from the others."""
        outer = self.steps, self.reusable
        self.steps, self.reusable = [], Reusable()
        try:
            yield self.steps
        finally:
            self.steps, self.reusable = outer

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A rule that declines leaves nothing behind."""
        count, mark = len(self.steps), self.reusable.mark()
        try:
            yield
        except (Declined, Undecided):
            del self.steps[count:]
            self.reusable.forget_since(mark)

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.reusable.results:
            self.reusable.results[key] = make()
        return self.reusable.results[key]

    def fault(self, error: type[Error], problem: str) -> Fault:
        """What a kernel can report. `problem` has a {} for each detail."""
        return self._fault(FaultRecord(error.__name__, self.subject, problem))

    def _fault(self, record: FaultRecord) -> Fault:
        return Fault(self.faults.setdefault(record, len(self.faults) + 1), self.status)

    def guard(self, conditions: Sequence[Condition]) -> None:
        if conditions:
            kinds = (OUT_OF_ROOM if x.is_capacity else WRONG_GUESS for x in conditions)
            faults = [self._fault(FaultRecord(kind, "", "")) for kind in kinds]
            self.add(Guard(list(zip(conditions, faults))))

    def store_extents(self, values: Mapping[Any, View | Size]) -> None:
        if values:
            self.add(StoreExtents(values, self.extents))
            self.reusable.variables.update(dict.fromkeys(values))

    def counting(self, body: Callable[..., None], inputs: list[View], outputs: list[View]) -> None:
        """A Routine that finds a live extent of its outputs, and stores it with `Kernel.define`."""
        self.add(Counting(body, inputs, outputs, self.extents))

    def state(self, array: np.ndarray) -> View:
        """Of an array that the Context lends: a variable or a random stream."""
        if id(array) not in self._state:
            name = "" if array.dtype.hasobject else self._state_name(array)
            self._state[id(array)] = View.named(Space.STATE, name, array.dtype, array.shape)
        return self._state[id(array)]

    def stored_type(self, dtype: np.dtype) -> np.dtype:
        return self.isa.byte_type if dtype in (U8, I8) else dtype

    def new(self, dtype: np.dtype, shape: Sequence[int]) -> View:
        return replace(View.new(self.stored_type(dtype), shape), dtype=dtype)

    def routine(self, body: Callable[..., None], inputs: list[View], outputs: list[View]) -> None:
        self.add(Routine(body, inputs, outputs))

    def write(self, expression: Expression, target: View | Frame) -> None:
        self.add(Map(expression=expression, destinations=[target]))

    def compute(self, expression: Expression) -> View:
        """Its views must have one shape."""
        result = self.new(expression.dtype, expressions.views(expression)[0].shape)
        self.write(expression, result)
        self.reusable.definitions[result.buffer] = Definition(result, expression, self.operator)
        return result

    def map(
        self, function: Callable[..., Value], dtype: np.dtype, *operands: View, cost: int = 2
    ) -> View:
        """A function of operands that broadcast."""
        return self.compute(apply(function, dtype, *self.broadcast(*operands), cost=cost))

    def map_to_pair(self, function: Callable[..., Sequence[Value]], *operands: View) -> list[View]:
        """A long function with two int32 results, such as a multiplier and its shift."""

        def packed(k: Kernel, *values: Value) -> Value:
            low, high = function(*values)
            return low & 0xFFFFFFFF | high << 32

        both = self.map(packed, I64, *operands, cost=150)
        return [
            self.map(lambda k, both: both.astype(I32), I32, both),
            self.map(lambda k, both: (both >> 32).astype(I32), I32, both),
        ]

    def load_state(self, state: View, *shape: int) -> View:
        """A copy of a variable tensor's present value, with the sign that kernels prefer."""
        require(state.buffer.is_state)
        copy = self.new(state.dtype, shape)
        self.add(Copy(state.regrouped(*shape), copy))
        return copy

    def store_state(self, value: View, state: View) -> None:
        self.add(
            Copy(self.like(value, state.regrouped(*value.shape)), state.regrouped(*value.shape))
        )

    def like(self, value: View, model: View) -> View:
        """A copy of `value`, stored as `model` is, so that the two buffers can coalesce."""
        result = replace(model, buffer=Buffer(model.buffer.dtype, model.buffer.size))
        if value.capacity:
            exact = Copy(value, replace(result, shape=value.shape))
            if exact.copied() or result.is_live or value.is_live or value.dtype not in NATIVE_TYPES:
                self.add(exact)
            else:
                self.copy(value, result)
        return result

    def broadcast(self, *operands: View) -> list[View]:
        shape = self.common_shape(*(operand.shape for operand in operands))
        return [self.streamable(operand).broadcast_to(shape) for operand in operands]

    def common_shape(self, *shapes: Shape) -> Shape:
        """Guards have made the sizes of an axis equal or 1, so the smallest capacity serves all."""
        by_axis = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return tuple(
            min((n for n in sizes if n != 1), key=_tightest, default=1) for sizes in by_axis
        )[::-1]

    def streamable(self, view: View) -> View:
        """The view, or a copy where its last axis is scattered."""
        _, (strides,) = merge_axes(view.shape, [view.strides])
        return view if not strides or strides[-1] in (0, 1) else self.dense(view)

    def dense(self, view: View) -> View:
        return view if view.is_dense else self._copied(view, self.stored_type(view.dtype))

    def fitted(self, view: View) -> View:
        """The view, or a copy if overhanging its live extents would leave its buffer."""
        if view.fits:
            return view
        copy = self.new(view.dtype, view.shape)
        self.add(Copy(view, copy))
        self.reusable.originals[copy] = view
        return copy

    def reshape(self, view: View, *shape: int) -> View:
        """One size may be -1."""
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(view.size // known if size == -1 else size for size in shape)
        if reshaped := view.reshape(shape):
            return reshaped
        if (
            len(shape) == len(view.shape)
            and all(a == b or is_live((a, b)) for a, b in zip(shape, view.shape))
            and sum(a != b for a, b in zip(shape, view.shape)) == 1
        ):
            return self.fitted(replace(view, shape=shape))  # One size is written in two ways.
        if not (view.is_live or is_live(shape)):
            return self.dense(view).regrouped(*shape)
        return self.once((view, shape, capacities(shape)), lambda: self._regrouped(view, shape))

    def _regrouped(self, view: View, shape: Shape) -> View:
        """Live extents leave gaps between rows, so the elements pass through a form without any."""
        size = max(view.capacity, math.prod(capacities(shape)))
        flat, result = self.new(view.dtype, (size,)), self.new(view.dtype, shape)
        self.add(Copy(view, replace(flat, shape=view.shape, strides=dense_strides(view.shape))))
        gapless = replace(flat, shape=shape, strides=dense_strides(shape))
        if not is_live(gapless.strides):
            return gapless
        self.add(Copy(gapless, result))
        return result

    def plain(self, view: View) -> View:
        """Dense, at a fixed place and with its own sign, as NumPy reads it."""
        if view.is_dense and view.buffer.dtype == view.dtype and not is_live([view.offset]):
            return view
        return self._copied(view, view.dtype)

    def _copied(self, view: View, stored: np.dtype) -> View:
        def copied() -> View:
            target = replace(View.new(stored, view.shape), dtype=view.dtype)
            self.copy(view, target)
            self.reusable.definitions[target.buffer] = Definition(target, view, self.operator)
            return target

        return self.once((view, stored), copied)

    def copy(self, source: View, target: View) -> None:
        """As a Map, which can fuse, unless it is a large transpose or must be exact."""
        source = replace(source, shape=target.shape)
        if not (source.fits and target.fits) or source.dtype not in NATIVE_TYPES:
            self.add(Copy(source, target))
            return
        sizes, (a, b) = merge_axes(source.shape, [source.strides, target.strides])
        if len(sizes) > 1 and b[-1] == 1 and 1 in a[:-1]:
            along, last = a.index(1), len(sizes) - 1
            tile = elementwise.transpose_tile(source.dtype, self.isa.vector_bytes)
            if min(capacities((sizes[along], sizes[last]))) >= tile:
                axes = [*(axis for axis in range(last) if axis != along), along, last]
                ends = (view.regrouped(*sizes).transpose(axes) for view in (source, target))
                self.routine(elementwise.transpose, [next(ends)], [next(ends)])
                return
        self.write(source, target)

    def concatenate(self, parts: Sequence[View], axis: int) -> View:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        result, start = self.new(parts[0].dtype, shape), 0
        for part in parts:
            target = result.narrow(axis, start, part.shape[axis])
            if is_live([part.shape[axis]]):  # A Map would overhang into the next part.
                self.add(Copy(replace(part, shape=target.shape), target))
            elif part.capacity:
                self.copy(part, target)
            start += part.shape[axis]
        return result

    def fill(self, target: View, value: float | np.ndarray) -> None:
        if target.capacity:
            self.copy(View.of(np.array(value, target.dtype)).broadcast_to(target.shape), target)

    def pad(self, x: View, widths: Sequence[tuple[int, int]], value: float | np.ndarray) -> View:
        if all(width == 0 for pair in widths for width in pair):
            return x
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
        result = inside = self.new(x.dtype, shape)
        is_exact = is_live([*x.shape, *shape])  # since a Map would overhang into its neighbours
        filler = View.of(np.full(capacity(shape[-1]) if is_exact else (), value, x.dtype))

        def put(source: View, target: View) -> None:
            if target.capacity and is_exact:
                self.add(Copy(source, target))
            elif target.capacity:
                self.copy(source, target)

        for axis, (before, after) in enumerate(widths):
            for start, width in (0, before), (before + x.shape[axis], after):
                border = inside.narrow(axis, start, width)
                put(filler.broadcast_to(border.shape), border)
            inside = inside.narrow(axis, before, x.shape[axis])
        put(x, inside)
        self.reusable.paddings[result] = Padding(x, widths, value)
        return result

    def framed(self, x: View, before: Shape, extent: Shape, fill: float, phases: int = 1) -> View:
        """Images with a border, as a Frame's planes. A PAD with the same value folds into it."""
        padding = self.reusable.paddings.get(x)
        if padding and padding.value == fill and padding.widths[0] == padding.widths[3] == (0, 0):
            x, (_, (top, _), (left, _), _) = padding.inner, padding.widths
            before = before[0] + top, before[1] + left
        batch, height, width, channels = x.shape
        is_inside = all((size >= needed) is True for size, needed in zip((height, width), extent))
        if before == (0, 0) and is_inside and phases == 1:
            x = x if x.narrow(0, 0, 1).narrow(1, 0, 1).is_dense else self.dense(x)
            return x.regrouped(batch, height, 1, width, channels)

        def planes() -> View:
            frame = Frame.around(x, before, extent, fill, phases)
            frame.buffer.dtype = self.stored_type(x.dtype)
            require(frame.buffer.size <= _MOST_FRAME_GROWTH * x.capacity + _ANY_FRAME_ELEMENTS)
            self.write(self.streamable(x), frame)
            if frame.is_live:
                self.routine(functools.partial(_border, frame), [], [frame.planes])
            elif phases == 1 and not x.is_constant:
                self.reusable.in_frames.setdefault(x, frame.interior())
            return frame.planes

        return self.once((x, before, extent, fill, phases), planes)


def _border(frame: Frame, k: Kernel, planes: View) -> None:
    fill_border(k, frame)


def _tightest(size: Size) -> tuple[bool, bool, int]:
    """A live extent that is never above 1 broadcasts, and a fixed size beats a live one."""
    return capacity(size) == 1, is_live([size]), capacity(size)
