"""Typed values and pointers, whose Python operators emit LLVM IR into their Builder.

A Value is a scalar or a vector, typed by a NumPy dtype. Integers wrap and floats round as IEEE
says: no instruction carries `nsw` or a fast-math flag. A vector may be wider than a register,
and LLVM then splits it.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from qrt.compiler.ir.loaded import Loaded

if TYPE_CHECKING:
    from qrt.compiler.ir.builder import Builder

BOOL, U8, I8, I16, U32, I32, U64, I64, F16, F32, F64 = map(
    np.dtype, ("?", "u1", "i1", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
)
HALF = np.dtype("u2")
"""The bits of a 16-bit float, in the format of the instruction set's `half_dot`."""

BFLOAT = np.dtype("V2")  # NumPy has no such type. Only intrinsics take it.
_TYPE_NAMES = {BOOL: "i1", BFLOAT: "bfloat", F16: "half", F32: "float", F64: "double"}

Operand: TypeAlias = "Value | int | float | np.ndarray | np.generic"
Index: TypeAlias = "Value | int"

_BYTES_PER_SHUFFLE = 16  # LLVM moves bytes across such a boundary one by one

UNUSED = -1
"""In a shuffle, a lane whose value does not matter."""


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    scalar = _TYPE_NAMES.get(dtype) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@functools.cache
def _suffix(dtype: np.dtype, lanes: int) -> str:
    scalar = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    if dtype == BOOL:
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


def _binary(signed: str, unsigned: str = "", real: str = "", *, compares: bool = False) -> Any:
    """An operator method and its reflection, from the opcode for each kind of type."""
    opcodes = {"i": signed, "u": unsigned or signed, "b": unsigned or signed, "f": real}

    def forward(self: Value, other: Operand) -> Value:
        a, b = self, other
        if type(b) is int:  # the usual case, which `alike` would take much longer over
            b = a.code.constant(b, a.dtype, a.lanes)
        elif not isinstance(b, Value) or b.type != a.type:
            a, b = self.code.alike(a, b)
        opcode = opcodes[a.dtype.kind]
        if opcode in a.code.expansions and (expanded := a.code.expansions[opcode](a, b)):
            return expanded
        text = f"{opcode} {a.type} {a.name}, {b.name}"
        return a.code.value(text, BOOL if compares else a.dtype, a.lanes)

    def reflected(self: Value, other: Operand) -> Value:
        return forward(*self.code.alike(other, self))

    return forward if compares else (forward, reflected)


class Value:
    __slots__ = ("code", "dtype", "lanes", "name", "number", "type")
    __array_ufunc__ = None  # so that `numpy_scalar * value` reaches __rmul__

    def __init__(self, code: Builder, name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_name(dtype, lanes)
        self.number: float | None = None  # of a constant that has it in every lane

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _binary("add", real="fadd")
    __sub__, __rsub__ = _binary("sub", real="fsub")
    __mul__, __rmul__ = _binary("mul", real="fmul")
    __truediv__, __rtruediv__ = _binary("sdiv", "udiv", "fdiv")  # integers truncate, as in C
    __lshift__, __rlshift__ = _binary("shl")
    __rshift__, __rrshift__ = _binary("ashr", "lshr")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lt__ = _binary("icmp slt", "icmp ult", "fcmp olt", compares=True)
    __le__ = _binary("icmp sle", "icmp ule", "fcmp ole", compares=True)
    __gt__ = _binary("icmp sgt", "icmp ugt", "fcmp ogt", compares=True)
    __ge__ = _binary("icmp sge", "icmp uge", "fcmp oge", compares=True)
    equals = _binary("icmp eq", real="fcmp oeq", compares=True)
    differs = _binary("icmp ne", real="fcmp une", compares=True)

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.code.value(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.dtype.kind == "f" else self.maximum(-self)

    def __divmod__(self, divisor: Index) -> tuple[Index, Index]:
        """For indices, which are never negative."""
        if divisor == 1:
            return self, 0
        a, b = self.code.alike(self, divisor)
        quotient = self.code.expanded("udiv", a, b) or a.code.value(f"udiv {a}, {b.name}", a.dtype)
        return quotient, self - quotient * divisor

    def __rdivmod__(self, dividend: int) -> tuple[Index, Index]:
        return divmod(self.code.alike(dividend, self)[0], self)

    def apply(self, intrinsic: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result share one type: "sqrt", "sadd.sat"."""
        operands = self.code.alike(self, *others)
        first = operands[0]
        expanded = self.code.expanded(intrinsic, *operands)
        return expanded or self.code.call(f"llvm.{intrinsic}.{first.suffix}", first, *operands)

    def leading_zeros(self) -> Value:
        """Of zero, the number of bits."""
        is_zero_poison = self.code.constant(False, BOOL)
        return self.code.call(f"llvm.ctlz.{self.suffix}", self, self, is_zero_poison)

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell this type."""
        return _suffix(self.dtype, self.lanes)

    def minimum(self, other: Operand) -> Value:
        """A NaN in self passes through."""
        if self.dtype.kind == "f":
            return (self > other).select(other, self)
        return self.apply("smin" if self.dtype.kind == "i" else "umin", other)

    def maximum(self, other: Operand) -> Value:
        if self.dtype.kind == "f":
            return (self < other).select(other, self)
        return self.apply("smax" if self.dtype.kind == "i" else "umax", other)

    def clamp(self, low: float, high: float) -> Value:
        """Bounds that the type itself keeps cost nothing."""
        limits = np.iinfo(self.dtype) if self.dtype.kind in "iu" else None
        above = self.maximum(low) if low > (limits.min if limits else -np.inf) else self
        return above.minimum(high) if high < (limits.max if limits else np.inf) else above

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """self * factor + addend in floats, with one rounding where the CPU has that."""
        return self.apply("fmuladd", factor, addend)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.code.alike(if_true, if_false, lanes=self.lanes)
        return self.code.value(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def astype(self, dtype: np.dtype) -> Value:
        """As C casts. A float must be within the range of the integer type."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if type_name(source) == type_name(dtype):
            return Value(self.code, self.name, dtype, self.lanes)
        grows = dtype.itemsize > source.itemsize or source == BOOL
        if source.kind == "f":
            opcode = "fptosi" if dtype.kind in "iu" else "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = ("sext" if source.kind == "i" else "zext") if grows else "trunc"
        if "f" in (source.kind, dtype.kind) and (
            expanded := self.code.expanded(opcode, self, dtype)
        ):
            return expanded
        target = type_name(dtype, self.lanes)
        return self.code.value(f"{opcode} {self} to {target}", dtype, self.lanes)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        if dtype == self.dtype:
            return self
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        target = type_name(dtype, lanes)
        if target == self.type:
            return Value(self.code, self.name, dtype, lanes)
        return self.code.value(f"bitcast {self} to {target}", dtype, lanes)

    def as_indices(self) -> Value:
        """Its bits as unsigned numbers. Unused lanes get some number too, so any lane may load."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        return self.code.value(f"freeze {self}", unsigned, self.lanes).astype(I64)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = type_name(self.dtype, lanes)
        first = self.code.value(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        mask = f"{type_name(I32, lanes)} zeroinitializer"
        return self.code.value(f"shufflevector {first}, {vector} poison, {mask}", self.dtype, lanes)

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self.code.value(f"extractelement {self}, i32 {index}", self.dtype)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes. Those of `other` are numbered after self's."""
        picks = tuple(lanes)
        if picks == _in_order(self.lanes):
            return self
        if self.lanes == 1:
            return concatenate([self, other]).shuffle(picks) if other else self.splat(len(picks))
        if len(picks) == 1 and other is None:
            return self.lane(picks[0])
        return _Shuffle(self, other, picks)

    def slice(self, start: int, lanes: int) -> Value:
        """Lanes past the end are unspecified."""
        if lanes == self.lanes and not start:
            return self
        inside = _in_order(self.lanes)[start : start + lanes]
        return self.shuffle(inside + (UNUSED,) * (lanes - len(inside)))

    def split(self, lanes: int) -> list[Value]:
        return [self.slice(start, lanes) for start in range(0, self.lanes, lanes)]


class _Shuffle(Value):
    """Kernels join registers into wide vectors and split those again, which LLVM is slow to undo.

    So a shuffle of a shuffle goes back to the source, and one that nothing uses is not emitted.
    """

    __slots__ = ("_line", "_name", "_picks", "_sources")

    def __init__(self, first: Value, second: Value | None, picks: tuple[int, ...]) -> None:
        self.code, self.dtype, self.lanes = first.code, first.dtype, len(picks)
        self.type, self.number = type_name(self.dtype, self.lanes), None
        self._sources = [first, second] if second else [first]
        self._picks, self._name, self._line = picks, f"%{self.code.fresh()}", self.code.reserve()

    @property
    def name(self) -> str:  # type: ignore[override]
        if not self._line.text:
            first, *others = self._sources
            second = others[0] if others else f"{first.type} poison"
            mask = _shuffle_mask(self._picks)
            self._line.text = f"{self._name} = shufflevector {first}, {second}, {mask}"
        return self._name

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        picks = tuple(lanes)
        if other is None and picks != _in_order(self.lanes):
            sources, direct = _composed(self._picks, picks, self._sources[0].lanes)
            if len(sources) == 1:
                return self._sources[sources[0]].shuffle(direct)
        return super().shuffle(picks, other)


@functools.cache
def _in_order(lanes: int) -> tuple[int, ...]:
    return tuple(range(lanes))


@functools.lru_cache(maxsize=1024)
def _composed(
    inner: tuple[int, ...], outer: tuple[int, ...], lanes: int
) -> tuple[list[int], tuple[int, ...]]:
    """Which sources of `inner` the lanes of `outer` come from, and their places within them."""
    picks = [UNUSED if at == UNUSED else inner[at] for at in outer]
    sources = sorted({at // lanes for at in picks if at != UNUSED})
    return sources, tuple(UNUSED if at == UNUSED else at % lanes for at in picks)


@functools.lru_cache(maxsize=1024)
def _shuffle_mask(picks: tuple[int, ...]) -> str:
    entries = ", ".join("i32 poison" if pick == UNUSED else f"i32 {pick}" for pick in picks)
    return f"{type_name(I32, len(picks))} <{entries}>"


def concatenate(parts: Sequence[Value]) -> Value:
    """Equal parts side by side, with unspecified lanes after them up to a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, half = parts[0], next_power_of_two(len(parts)) // 2
    if first.lanes == 1:
        vector = Value(first.code, "zeroinitializer", first.dtype, 2 * half)
        for at, part in enumerate(parts):
            text = f"insertelement {vector}, {part}, i32 {at}"
            vector = first.code.value(text, first.dtype, vector.lanes)
        return vector
    low, high = concatenate(parts[:half]), concatenate(parts[half:])
    return low.shuffle(_in_order(2 * low.lanes), high.slice(0, low.lanes))


def reduce_each(
    rows: Sequence[Value], combine: Callable[[Value, Value], Value], per_value: int = 1
) -> Value:
    """Lane n combines all the lanes of row n. There are at most as many rows as lanes.

    Each Value may hold several rows side by side.
    """
    lanes = rows[0].lanes
    halves = [range(first, 2 * lanes, 2) for first in (0, 1)]
    for _ in range((lanes // per_value).bit_length() - 1):
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]])
        rows = [combine(*(a.shuffle(half, b) for half in halves)) for a, b in pairs]
    return rows[0]


def minimum(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return a.minimum(b)
    return b.minimum(a) if isinstance(b, Value) else min(a, b)


def unravel(index: Index, shape: Sequence[Index]) -> list[Index]:
    """The coordinates of a row-major index."""
    coordinates: list[Index] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        index, coordinates[axis] = divmod(index, shape[axis])
    if axes:
        coordinates[axes[0]] = index
    return coordinates


def offset_of(coordinates: Iterable[Index], strides: Iterable[int]) -> Index:
    pairs = zip(coordinates, strides)
    terms = [at if stride == 1 else at * stride for at, stride in pairs if stride != 0]
    first, *rest = [term for term in terms if term != 0] or [0]
    return sum(rest, start=first)


@dataclass(unsafe_hash=True, slots=True)  # It never changes, but a frozen one is slow to make.
class Pointer:
    """Typed memory. Constant offsets stay symbolic, so that neighbours can be recognised."""

    code: Builder
    base: str
    dtype: np.dtype
    offset: int = 0  # in bytes
    alignment: int = field(default=1, compare=False)  # that `base` is known to have

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, Loaded) and elements:
            elements = self.code.constant(elements, self.code.index_type)
        elements = self.code.index(elements)
        if not isinstance(elements, Value):
            offset = self.offset + int(elements) * self.dtype.itemsize
            return Pointer(self.code, self.base, self.dtype, offset, self.alignment)
        base = self.code.moved(self.base, elements, self.dtype.itemsize)
        alignment = min(self.alignment, self.dtype.itemsize)
        return Pointer(self.code, base, self.dtype, self.offset, alignment)

    def view(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.code, self.base, dtype, self.offset, self.alignment)

    def aligned(self, alignment: int) -> Pointer:
        """The caller knows this address to be a multiple of a power of two."""
        if self.offset % alignment:
            base = self.code.displaced(self.base, self.offset)
            return Pointer(self.code, base, self.dtype, 0, alignment)
        return Pointer(self.code, self.base, self.dtype, self.offset, alignment)

    @property
    def align(self) -> str:
        """The last operand of a load or a store."""
        useful = self.code.architecture.useful_alignment
        return f"align {math.gcd(self.alignment, self.offset, useful)}"

    def __str__(self) -> str:
        if not self.offset:
            return f"ptr {self.base}"
        return f"ptr {self.code.displaced(self.base, self.offset)}"

    def load(self, lanes: int = 1) -> Value:
        if self.dtype == BOOL:
            return self.view(U8).load(lanes).astype(BOOL)
        text = f"load {type_name(self.dtype, lanes)}, {self}, {self.align}"
        return self.code.value(text, self.dtype, lanes)

    def store(self, value: Operand, count: int | None = None) -> None:
        """Write exactly the first `count` lanes."""
        if not isinstance(value, Value):
            value = self.code.constant(value, self.dtype, next_power_of_two(count or 1))
        if value.dtype == BOOL:
            value = value.astype(U8)
        elif value.type == "i32" and self.dtype == I64:  # an index, where those have 32 bits
            value = value.astype(I64)
        count = count or value.lanes
        head = next_power_of_two(count + 1) // 2
        self.code.line(f"store {value.slice(0, head)}, {self}, {self.align}")
        if count == head:
            return
        tail = next_power_of_two(count - head)
        if head >= _BYTES_PER_SHUFFLE and value.dtype.itemsize == 1:
            (self + head).store(value.slice(head, tail), count - head)
        else:  # a second store, which may overlap the first
            (self + (count - tail)).store(value.slice(count - tail, tail))
