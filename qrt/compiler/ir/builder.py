"""The body of one function as the text of LLVM IR: its lines, constants, loops and branches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from qrt.bundle.target import Architecture
from qrt.compiler.ir.values import I64, Index, Operand, Pointer, Value, literal, type_name
from qrt.graph.extents import Extent

Expansion: TypeAlias = "Callable[..., Value | None]"
"""Emits an operation in terms of others, or gives None where LLVM's own code for it will do."""

_OFFSETS_TO_FREEZE = 3
"""LLVM's loop strength reduction weighs formulas for each constant offset from a moving address,
which takes a third of a tiled kernel's compile. Behind a `freeze`, it sees only the one address."""


class _Reserved:
    """A place among a function's lines, whose text depends on what comes later."""

    text = ""


class _Address(_Reserved):
    """A pointer that the run computes."""

    def __init__(self, name: str, instruction: str) -> None:
        self._name, self._instruction = name, instruction
        self.offsets: set[int] = set()  # at which it is used

    @property
    def text(self) -> str:  # type: ignore[override]
        if len(self.offsets) < _OFFSETS_TO_FREEZE:
            return f"{self._name} = {self._instruction}"
        moving = f"{self._name}.moving"
        return f"{moving} = {self._instruction}\n{self._name} = freeze ptr {moving}"


class Builder:
    """The body of one function."""

    def __init__(
        self, architecture: Architecture, expansions: Mapping[str, Expansion] | None = None
    ) -> None:
        """`expansions` go by the names of LLVM's instructions and intrinsics."""
        self.architecture, self.expansions = architecture, expansions or {}
        self.index_type = np.dtype(f"i{architecture.index_bits // 8}")
        self.entry: list[str | _Reserved] = []  # emitted late, yet dominating everything
        self.lines: list[str | _Reserved] = []
        self.declarations: dict[str, str] = {}
        self._addresses: dict[str, _Address] = {}
        self._block, self._names = "entry", 0

    def line(self, text: str) -> None:
        self.lines.append(text)

    def reserve(self) -> _Reserved:
        self.lines.append(reserved := _Reserved())
        return reserved

    def fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def name(self, instruction: str) -> str:
        self._names += 1
        name = f"%v{self._names}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def moved(self, base: str, elements: Value, itemsize: int) -> str:
        """The name of the address that lies a number of elements past another."""
        name = f"%{self.fresh()}"
        address = _Address(name, f"getelementptr i{8 * itemsize}, ptr {base}, {elements}")
        self._addresses[name] = address
        self.lines.append(address)
        return name

    def displaced(self, base: str, offset: int) -> str:
        """The name of the address that lies a constant number of bytes past another."""
        if base in self._addresses:
            self._addresses[base].offsets.add(offset)
        return self.name(f"getelementptr i8, ptr {base}, i64 {offset}")

    def value(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        return Value(self, self.name(instruction), dtype, lanes)

    def expanded(self, operation: str, *operands: object) -> Value | None:
        return self.expansions[operation](*operands) if operation in self.expansions else None

    def constant(self, numbers: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        """One number in every lane, or a vector of them."""
        scalar = type_name(dtype)
        if isinstance(numbers, np.ndarray) and numbers.size > 1:
            entries = ", ".join(f"{scalar} {literal(n, dtype)}" for n in numbers.ravel().tolist())
            return Value(self, f"<{entries}>", dtype, numbers.size)
        number = numbers.item() if isinstance(numbers, np.ndarray) else numbers
        text = literal(number, dtype)
        constant = Value(self, text if lanes == 1 else f"splat ({scalar} {text})", dtype, lanes)
        constant.number = number
        return constant

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """Operands as Values of one type: numbers become constants, and scalars are splat.

        A 32-bit index widens where it meets an int64, as in C.
        """
        dtype, has_int64 = I64, False
        for operand in operands:
            if isinstance(operand, Value):
                dtype, lanes = operand.dtype, max(lanes, operand.lanes)
                has_int64 |= operand.type == "i64"
        if has_int64 and any(isinstance(x, Value) and x.type == "i32" for x in operands):
            return self.alike(*(x.astype(I64) if isinstance(x, Value) else x for x in operands))
        return [
            x.splat(lanes) if isinstance(x, Value) else self._number(x, dtype, lanes)
            for x in operands
        ]

    def _number(self, number: Operand, dtype: np.dtype, lanes: int) -> Value:
        if isinstance(number, Extent):
            return self.extent(number).astype(dtype).splat(lanes)
        return self.constant(number, dtype, lanes)

    def extent(self, extent: Extent) -> Value:
        """Its value in this run. Only a Kernel has live extents."""
        raise NotImplementedError

    def index(self, index: Index) -> Index:
        """A number, or a Value of the width of an address."""
        known = self.extent(index) if isinstance(index, Extent) else index
        return known.astype(self.index_type) if isinstance(known, Value) else known

    def call(self, function: str, like: Value, *arguments: Value) -> Value:
        """Call an intrinsic whose result has the type of `like`."""
        if function not in self.declarations:
            parameters = ", ".join(argument.type for argument in arguments)
            self.declare(function, like.type, parameters)
        operands = ", ".join([f"{x.type} {x.name}" for x in arguments])
        return self.value(f"call {like.type} @{function}({operands})", like.dtype, like.lanes)

    def declare(self, function: str, result: str, parameters: str) -> None:
        self.declarations[function] = f"declare {result} @{function}({parameters})"

    def range(
        self, start: Index, stop: Index, step: int = 1, carry: list[Value] | None = None
    ) -> Iterator[Index]:
        """A loop in the generated code. It may be empty if its end is an int or a live extent.

        The entries of `carry` are its variables: the body assigns to them, and they hold their
        last values afterwards.
        """
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield from range(start, stop, step)
            return
        variables = [] if carry is None else carry
        if isinstance(stop, Extent):
            with self.when(self.extent(stop) > start, variables):
                yield from self.range(start, self.extent(stop), step, variables)
            return
        start, stop = self.index(start), self.index(stop)
        counter = [start if isinstance(start, Value) else self.constant(start, self.index_type)]
        with self.repeat(counter, variables) as again:
            index = counter[0]
            yield index
            counter[0] = index + step
            if isinstance(start, int) and isinstance(stop, int):
                # With an exact end, LLVM can test an address and drop the counter.
                again(counter[0].differs(stop + (start - stop) % step))
            else:
                again(counter[0] < stop)

    @contextlib.contextmanager
    def repeat(self, *carries: list[Value]) -> Iterator[Callable[[Value], None]]:
        """A do-while loop. The body's last act is to call what this yields with the condition."""
        before, body, after = self._block, self.fresh(), self.fresh()
        self.line(f"br label %{body}")
        self._begin(body)
        top, initial = len(self.lines), [value for carry in carries for value in carry]
        for carry in carries:
            carry[:] = [Value(self, f"%{self.fresh()}", x.dtype, x.lanes) for x in carry]
        phis = [value for carry in carries for value in carry]
        yield lambda condition: self.line(f"br {condition}, label %{body}, label %{after}")
        final = [value for carry in carries for value in carry]
        self.lines[top:top] = [
            f"{phi.name} = phi {phi.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
            for phi, a, b in zip(phis, initial, final)
        ]
        self._begin(after)

    @contextlib.contextmanager
    def when(self, condition: Value, carry: list[Value] | None = None) -> Iterator[None]:
        """The body may assign to the entries of `carry`, which otherwise keep their values."""
        carry = [] if carry is None else carry
        before, initial, then, after = self._block, carry.copy(), self.fresh(), self.fresh()
        self.line(f"br {condition}, label %{then}, label %{after}")
        self._begin(then)
        yield
        inside = self._block
        self.line(f"br label %{after}")
        self._begin(after)
        carry[:] = [
            self.value(
                f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{inside}]", a.dtype, a.lanes
            )
            for a, b in zip(initial, carry)
        ]

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit code without branches at the function's start, where it dominates everything."""
        lines, self.lines = self.lines, self.entry
        try:
            yield
        finally:
            self.lines = lines

    def _begin(self, block: str) -> None:
        self.line(f"{block}:")
        self._block = block

    def body(self, result: Value | Pointer | None = None) -> str:
        last = f"ret {result or 'void'}"  # first, since an address takes a line to compute
        lines = ["entry:", *self.entry, *self.lines, last]
        return "\n".join(filter(None, [x if isinstance(x, str) else x.text for x in lines]))
