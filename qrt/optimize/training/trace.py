"""Graphs written as expressions. Each operator is configured as it is added, for its shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from qrt.backend_cpu.layer import Context
from qrt.backend_cpu.registry import INTERNAL
from qrt.format.schema import default_options
from qrt.graph import OMITTED, Graph, Operator, Shape
from qrt.graph.builder import (
    GraphBuilder,
    activation,
    constant,
    needed_operators,
    without_unused_tensors,
)
from qrt.planning.configure import configure_operator

Operand: TypeAlias = "Symbol | np.ndarray | Sequence[int] | float | None"
"""A number is a float32 constant, and a list an int32 one. None is an omitted input."""

F32, BOOL = np.dtype(np.float32), np.dtype(bool)


@dataclass(frozen=True, eq=False)
class Applied:
    """An operator of a trace."""

    name: str
    inputs: tuple[Symbol | None, ...]
    outputs: tuple[Symbol, ...]
    options: Mapping[str, Any]
    params: Any  # of its kernel

    def input(self, position: int = 0) -> Symbol:
        symbol = self.inputs[position]
        assert symbol is not None
        return symbol

    @property
    def output(self) -> Symbol:
        return self.outputs[0]


class Trace:
    def __init__(self, name: str, context: Context) -> None:
        self.applied: list[Applied] = []
        self.builder = GraphBuilder(name)
        self._context = context
        self._handles: dict[str, int] = {}

    def input(self, name: str, shape: Shape, dtype: np.dtype = F32) -> Symbol:
        return Symbol(self, self.builder.input(activation(name, shape, dtype)))

    def constant(self, data: np.ndarray) -> Symbol:
        return Symbol(self, self.builder.add(constant("", data)))

    def read(self, variable: str, shape: Shape) -> Symbol:
        value = activation(variable, shape)
        options = default_options("READ_VARIABLE")
        handle = self._handle(variable)
        return Symbol(self, self.builder.operator("READ_VARIABLE", [handle], [value], **options))

    def assign(self, variable: str, value: Symbol) -> None:
        self.builder.operator("ASSIGN_VARIABLE", [self._handle(variable), value.index], [])

    def apply(self, name: str, *inputs: Operand, dtype: Any = F32, **options: Any) -> Symbol:
        return self.apply_many(name, inputs, [dtype], **options)[0]

    def apply_many(
        self, name: str, inputs: Sequence[Operand], dtypes: Sequence[Any], /, **options: Any
    ) -> tuple[Symbol, ...]:
        """With one output for each of `dtypes`."""
        symbols, tensors = tuple(map(self._symbol, inputs)), self.builder.tensors
        operator = Operator(
            name,
            tuple(OMITTED if symbol is None else symbol.index for symbol in symbols),
            self.builder.add_all(activation("", (), dtype) for dtype in dtypes),
            options if name.startswith(INTERNAL) else default_options(name) | options,
        )
        layer = configure_operator(operator, tensors, self._context)
        assert layer.shapes is not None
        for at, shape in zip(operator.outputs, layer.shapes):
            tensors[at] = replace(tensors[at], shape=tuple(map(int, shape)))
        outputs = tuple(Symbol(self, at) for at in operator.outputs)
        applied = Applied(name, symbols, outputs, operator.options, layer.params)
        for output in outputs:
            output.source = applied
        self.builder.operators.append(operator)
        self.applied.append(applied)
        return outputs

    def internal(self, name: str, params: object, *inputs: Operand) -> Symbol:
        """An operator of `qrt.backend_cpu.backward`."""
        return self.apply(INTERNAL + name, *inputs, params=params)

    def build(self, *outputs: Symbol) -> Graph:
        """Without the operators that lead to no output and no assignment."""
        graph = self.builder.build(*(output.index for output in outputs))
        operators = needed_operators(graph.operators, graph.outputs)
        return without_unused_tensors(replace(graph, operators=operators))

    def _handle(self, variable: str) -> int:
        if variable not in self._handles:
            handle = replace(activation(f"{variable}/handle", (), object), type="resource")
            names = {"container": "", "shared_name": variable}
            self._handles[variable] = self.builder.operator("VAR_HANDLE", [], [handle], **names)
        return self._handles[variable]

    def _symbol(self, operand: Operand) -> Symbol | None:
        if operand is None or isinstance(operand, Symbol):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return self.constant(np.array(operand, np.int32 if isinstance(operand, Sequence) else F32))


def _binary(name: str, dtype: np.dtype | None = None, *, reflected: bool = False) -> Any:
    def method(self: Symbol, other: Operand) -> Symbol:
        operands = (other, self) if reflected else (self, other)
        return self.trace.apply(name, *operands, dtype=dtype or self.dtype)

    return method


class Symbol:
    """A tensor of a trace. Its methods mean what NumPy's do, and add nothing where they can."""

    __array_ufunc__ = None  # so that `array * symbol` reaches __rmul__

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace, self.index = trace, index
        tensor = trace.builder.tensors[index]
        self.shape, self.dtype, self.size = tensor.shape, tensor.dtype, tensor.size
        self.source: Applied | None = None  # the operator that gives it

    __add__, __radd__ = _binary("ADD"), _binary("ADD", reflected=True)
    __sub__, __rsub__ = _binary("SUB"), _binary("SUB", reflected=True)
    __mul__, __rmul__ = _binary("MUL"), _binary("MUL", reflected=True)
    __truediv__, __rtruediv__ = _binary("DIV"), _binary("DIV", reflected=True)
    __lt__, __le__ = _binary("LESS", BOOL), _binary("LESS_EQUAL", BOOL)
    __gt__, __ge__ = _binary("GREATER", BOOL), _binary("GREATER_EQUAL", BOOL)
    equals = _binary("EQUAL", BOOL)
    maximum = _binary("MAXIMUM")

    def __neg__(self) -> Symbol:
        return self.apply("NEG")

    def apply(self, name: str, *others: Operand, **options: Any) -> Symbol:
        """An operator whose first input this is, and whose output has its type."""
        return self.trace.apply(name, self, *others, dtype=self.dtype, **options)

    def select(self, if_true: Operand, if_false: Operand) -> Symbol:
        return self.trace.apply("SELECT_V2", self, if_true, if_false)

    def flushed(self, least: float) -> Symbol:
        """With zeros for smaller magnitudes, which lead to denormal numbers, and those are slow."""
        return (self.apply("ABS") < least).select(0, self)

    @property
    def unshaped(self) -> Symbol:
        """What this is a reshape of, or else itself."""
        return self.source.input() if self.source and self.source.name == "RESHAPE" else self

    def reshape(self, *shape: int) -> Symbol:
        known = abs(math.prod(shape))
        shape = tuple(self.size // known if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        origin = self.unshaped
        return origin if shape == origin.shape else origin.apply("RESHAPE", shape)

    def transpose(self, *axes: int) -> Symbol:
        moved = [axis for axis in axes if self.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(*(self.shape[axis] for axis in axes))
        return self.apply("TRANSPOSE", axes)

    def broadcast_to(self, shape: Shape) -> Symbol:
        if math.prod(shape) == self.size:
            return self.reshape(*shape)
        return self.apply("BROADCAST_TO", shape)

    def sum(self, *axes: int) -> Symbol:
        """The axes stay, with size 1."""
        long = [axis for axis in axes if self.shape[axis] > 1]
        return self.apply("SUM", long, keep_dims=True) if long else self

    def sum_to(self, shape: Shape) -> Symbol:
        """The adjoint of broadcasting from that shape."""
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return self.sum(*(axis for axis, size in enumerate(padded) if size == 1)).reshape(*shape)

    def __getitem__(self, piece: slice | tuple[slice, ...]) -> Symbol:
        spans = _spans(piece if isinstance(piece, tuple) else (piece,), self.shape)
        if spans == [range(size) for size in self.shape]:
            return self
        to_the_start = sum(1 << axis for axis, span in enumerate(spans) if span.stop < 0)
        bounds = zip(*((span.start, span.stop, span.step) for span in spans))
        return self.apply("STRIDED_SLICE", *bounds, end_mask=to_the_start)

    def along(self, axis: int, piece: slice) -> Symbol:
        return self[(*[slice(None)] * (axis % len(self.shape)), piece)]

    def pad(self, widths: Sequence[tuple[int, int]]) -> Symbol:
        """With zeros. A negative width crops."""
        crops = [
            slice(max(-before, 0), size + min(after, 0))
            for size, (before, after) in zip(self.shape, widths)
        ]
        borders = np.maximum(widths, 0).astype(np.int32)
        kept = self[tuple(crops)]
        return kept.apply("PAD", borders) if borders.any() else kept

    def spread(self, piece: Sequence[slice], shape: Shape) -> Symbol:
        """The adjoint of slicing: zeros of that shape, with this in that piece of them."""
        spans = _spans(piece, shape)
        x = self.reshape(*map(len, spans))[
            tuple(slice(None, None, -1 if span.step < 0 else 1) for span in spans)
        ]
        steps = [abs(span.step) if len(span) > 1 else 1 for span in spans]
        if max(steps, default=1) > 1:
            # A product with a mask puts zeros between the values, and fuses with what follows.
            split = [(size, step) if step > 1 else (size,) for size, step in zip(x.shape, steps)]
            mask = np.zeros([n for sizes in split for n in (1, *sizes[1:])], F32)
            mask.flat[0] = 1
            x = x.reshape(*(n for sizes in split for n in (sizes[0], 1)[: len(sizes)])) * mask
            x = x.reshape(*map(math.prod, split))
        starts = [min(span[0], span[-1]) for span in spans]
        return x.pad([(at, size - at - own) for at, size, own in zip(starts, shape, x.shape)])


def concatenate(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    return parts[0] if len(parts) == 1 else parts[0].apply("CONCATENATION", *parts[1:], axis=axis)


def split(x: Symbol, sizes: Sequence[int], axis: int = 0) -> tuple[Symbol, ...]:
    if len(sizes) == 1:
        return (x,)
    dtypes = [x.dtype] * len(sizes)
    return x.trace.apply_many("SPLIT_V", [x, sizes, [axis]], dtypes, num_splits=len(sizes))


def _spans(piece: Sequence[slice], shape: Shape) -> list[range]:
    whole = [slice(None)] * (len(shape) - len(piece))
    return [range(size)[part] for size, part in zip(shape, (*piece, *whole))]
