"""The state of turning Layers into Ops, and the moves that every rule is made of."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from qrt.graph import Shape, Tensor
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import BOOL, F32, I8, I16, I32, I64, U8, Value
from qrt.jit.ir.expression import Expression, apply
from qrt.jit.ir.kernel import Kernel, Op, Routine, Step
from qrt.jit.kernels import elementwise
from qrt.jit.kernels.elementwise import Map
from qrt.jit.kernels.gather import copy_exactly
from qrt.jit.targets import Isa
from qrt.plan.memory import Frame, View, merge_axes

NATIVE_TYPES = (BOOL, U8, I8, I16, I32, I64, F32)

Rule = Callable[..., "View | Sequence[View]"]
"""(lowering, params, *operands) -> results, which need only have their outputs' sizes."""

RULES: dict[Callable[..., Any], Rule] = {}
_SomeRule = TypeVar("_SomeRule", bound=Rule)


def lowers(*kernels: Callable[..., Any]) -> Callable[[_SomeRule], _SomeRule]:
    """Register the native counterpart of cker kernels."""

    def register(rule: _SomeRule) -> _SomeRule:
        RULES.update(dict.fromkeys(kernels, rule))
        return rule

    return register


class Declined(Exception):
    """A rule does not cover this case, so the Layer runs in NumPy."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def constant(view: View) -> np.ndarray:
    if view.buffer.data is None or view.buffer.is_state or not view.is_whole:
        raise Declined
    return view.buffer.data.reshape(view.shape)


def is_constant(view: View) -> bool:
    return view.buffer.data is not None and not view.buffer.is_state


class Lowering:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.steps: list[Step] = []
        self.operator = 0  # the index of the one at hand
        self.outputs: Sequence[Tensor] = ()  # and its outputs
        self.status = np.zeros(3, I64)
        """Where a kernel that meets a bad index leaves its operator's number plus one, that index
        and the axis's size."""
        self.remembered: dict[object, Any] = {}
        """What later rules can build on. No entry is ever replaced, so `attempt` can undo them."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def add(self, op: Op) -> None:
        op.operators = [self.operator]
        self.steps.append(op)

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Collect steps, and what they remember, apart from the others."""
        outer = self.steps, self.remembered
        self.steps, self.remembered = [], {}
        try:
            yield self.steps
        finally:
            self.steps, self.remembered = outer

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A rule that declines leaves nothing behind."""
        steps, remembered = len(self.steps), len(self.remembered)
        try:
            yield
        except Declined:
            del self.steps[steps:]
            while len(self.remembered) > remembered:
                self.remembered.popitem()

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.remembered:
            self.remembered[key] = make()
        return self.remembered[key]

    def current(self, view: View) -> View:
        """Once a tensor has a frame, later operators read it there, and it needs no other copy."""
        return self.remembered.get(("moved", view), view)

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
        """A copy in the arena, since state has no slack."""
        require(state.buffer.is_state)
        copy = self.new(state.dtype, shape)
        self.routine(copy_exactly, [state], [copy])
        return copy

    def store_state(self, value: View, state: View) -> None:
        self.routine(copy_exactly, [value], [state])

    def broadcast(self, *operands: View) -> list[View]:
        rank = max(len(operand.shape) for operand in operands)
        padded = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in operands]
        shape = tuple(map(max, zip(*padded)))
        return [self.streamable(operand).broadcast_to(shape) for operand in operands]

    def streamable(self, view: View) -> View:
        """The view, or a copy where its last axis is scattered."""
        _, (strides,) = merge_axes(view.shape, [view.strides])
        return view if not strides or strides[-1] in (0, 1) else self.dense(view)

    def dense(self, view: View) -> View:
        return view if view.is_dense else self._copied(view, self.stored_type(view.dtype))

    def reshape(self, view: View, *shape: int) -> View:
        """One size may be -1."""
        known = abs(math.prod(shape))
        shape = tuple(view.size // known if size == -1 else size for size in shape)
        return view.reshape(shape) or self.dense(view).regrouped(*shape)

    def plain(self, view: View) -> View:
        """Dense, and with its own sign, as NumPy reads it."""
        if view.is_dense and view.buffer.dtype == view.dtype:
            return view
        return self._copied(view, view.dtype)

    def _copied(self, view: View, stored: np.dtype) -> View:
        def copied() -> View:
            target = replace(View.new(stored, view.shape), dtype=view.dtype)
            self.copy(view, target)
            return target

        return self.once((view, stored), copied)

    def copy(self, source: View, target: View) -> None:
        sizes, _ = merge_axes(source.shape, [source.strides, target.strides])
        a, b = source.regrouped(*sizes), target.regrouped(*sizes)
        if len(sizes) > 1 and b.strides[-1] == 1 and 1 in a.strides[:-1]:
            along, last = a.strides.index(1), len(sizes) - 1
            tile = elementwise.transpose_tile(a.dtype, self.isa.vector_bytes)
            if min(sizes[along], sizes[last]) >= tile:
                axes = [*(axis for axis in range(last) if axis != along), along, last]
                self.routine(elementwise.transpose, [a.transpose(axes)], [b.transpose(axes)])
                return
        self.write(source, target)

    def concatenate(self, parts: Sequence[View], axis: int) -> View:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        result, start = self.new(parts[0].dtype, shape), 0
        for part in parts:
            self.copy(part, result.narrow(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return result

    def fill(self, target: View, value: float | np.ndarray) -> None:
        if target.size:
            self.write(View.of(np.array(value, target.dtype)).broadcast_to(target.shape), target)

    def pad(self, x: View, widths: Sequence[tuple[int, int]], value: float | np.ndarray) -> View:
        if not any(map(any, widths)):
            return x
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
        result = inside = self.new(x.dtype, shape)
        for axis, (before, after) in enumerate(widths):
            self.fill(inside.narrow(axis, 0, before), value)
            self.fill(inside.narrow(axis, before + x.shape[axis], after), value)
            inside = inside.narrow(axis, before, x.shape[axis])
        self.copy(x, inside)
        self.remembered["unpadded", result] = x, widths, value
        return result

    def framed(self, x: View, before: Shape, extent: Shape, fill: float, phases: int = 1) -> View:
        """Images with a border, as a Frame's planes. A PAD with the same value folds into it."""
        inner, widths, value = self.remembered.get(("unpadded", x), (None, (), None))
        if inner and value == fill and widths[0] == widths[3] == (0, 0):
            x, before = inner, (before[0] + widths[1][0], before[1] + widths[2][0])
        batch, height, width, channels = x.shape
        fits = before == (0, 0) and extent[0] <= height and extent[1] <= width
        if fits and phases == 1:
            x = x if x.narrow(0, 0, 1).narrow(1, 0, 1).is_dense else self.dense(x)
            return x.regrouped(batch, height, 1, width, channels)

        def planes() -> View:
            frame = Frame.around(x, before, extent, fill, phases)
            frame.buffer.dtype = self.stored_type(x.dtype)
            require(frame.buffer.size <= 8 * x.size + 2**20)  # or a huge dilation eats the memory
            self.write(self.streamable(x), frame)
            if phases == 1 and not is_constant(x):
                self.remembered.setdefault(("moved", x), frame.interior(0))
            return frame.planes

        return self.once((x, before, extent, fill, phases), planes)
