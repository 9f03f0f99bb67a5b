"""Elementwise work as trees, which fuse by substitution. Their leaves are views of one shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from qrt.jit.ir.builder import BOOL, F32, I8, U8, Value
from qrt.jit.ir.kernel import Kernel
from qrt.jit.targets.portable import with_sign
from qrt.plan.memory import View


@dataclass(frozen=True, eq=False)
class Computed:
    """The leaf that stands for a kernel's own result, in the work that is fused after it."""

    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    function: Callable[..., Value]  # (k, *operands), on vectors of any width
    dtype: np.dtype
    operands: tuple[Expression, ...]
    operand_types: tuple[np.dtype, ...]  # bytes may come with the other sign
    cost: int  # instructions per register of 32-bit lanes


@dataclass(frozen=True, eq=False)
class Lookup:
    """A function of 8 bits. The table is in the order of the operand's values."""

    table: np.ndarray
    operands: tuple[Expression]

    @property
    def cost(self) -> int:
        return self.dtype.itemsize**2 + 1

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype


Expression: TypeAlias = View | Computed | Apply | Lookup


def apply(
    function: Callable[..., Value], dtype: np.dtype, *operands: Expression, cost: int = 2
) -> Apply:
    return Apply(function, dtype, operands, tuple(operand.dtype for operand in operands), cost)


def values_of(dtype: np.dtype) -> np.ndarray:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def look_up(table: np.ndarray, operand: Expression) -> Lookup:
    """A table of a table is one table."""
    if isinstance(operand, Lookup):
        inner = operand.table.astype(np.intp) - np.iinfo(operand.dtype).min
        return Lookup(table[inner], operand.operands)
    return Lookup(table, (operand,))


def nodes(root: Expression) -> list[Expression]:
    """Each node once, operands first."""
    seen: dict[Expression, None] = {}

    def visit(node: Expression) -> None:
        if node not in seen:
            for operand in getattr(node, "operands", ()):
                visit(operand)
            seen[node] = None

    visit(root)
    return list(seen)


def views(root: Expression) -> list[View]:
    return [node for node in nodes(root) if isinstance(node, View)]


def cost(root: Expression) -> int:
    return sum(getattr(node, "cost", 1) for node in nodes(root))


def substitute(
    root: Expression, replacement: Callable[[View], Expression | None]
) -> Expression | None:
    """Replace each view. None if `replacement` has none for one of them."""
    new: dict[Expression, Expression] = {}
    for node in nodes(root):
        if isinstance(node, Apply):
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = replace(node, operands=operands)
        elif isinstance(node, Lookup):
            new[node] = look_up(node.table, new[node.operands[0]])
        elif (leaf := replacement(node) if isinstance(node, View) else node) is None:
            return None
        else:
            new[node] = leaf
    return new[root]


def block_lanes(k: Kernel, root: Expression) -> int:
    """How many elements to take at once: enough for the narrowest type to fill a register."""
    return k.isa.vector_bytes // min(4, *(node.dtype.itemsize for node in nodes(root)))


def chains(root: Expression) -> int:
    """A long float function waits on its own latencies, unless registers take it side by side."""
    is_long = any(isinstance(node, Apply) and node.cost >= 16 for node in nodes(root))
    return 4 if is_long and all(node.dtype == F32 for node in nodes(root)) else 1


def evaluate(
    k: Kernel, root: Expression, load: Callable[[View], Value], computed: Value | None = None
) -> Value:
    """Bytes flow with whichever sign they come in, and change it only for arithmetic."""
    values: dict[Expression, Value] = {}
    for node in nodes(root):
        if isinstance(node, Apply):
            operands = [values[operand] for operand in node.operands]
            values[node] = node.function(k, *map(with_sign, operands, node.operand_types))
        elif isinstance(node, Lookup):
            values[node] = _lookup(k, node, values[node.operands[0]])
        elif isinstance(node, View):
            values[node] = load(node)
        else:
            assert computed is not None
            values[node] = computed
    return values[root]


def _lookup(k: Kernel, node: Lookup, indices: Value) -> Value:
    """Entries wider than a byte are looked up byte by byte."""
    size, is_byte = node.dtype.itemsize, node.dtype in (U8, I8)

    def planes() -> np.ndarray:
        table = np.roll(node.table, 128) if indices.dtype == I8 else node.table
        flip = 0x80 if is_byte and node.dtype != k.isa.byte_type else 0
        return np.ascontiguousarray(table).view(U8).reshape(256, size).T ^ np.uint8(flip)

    table, whole = k.table_for((node, indices.dtype), planes), np.dtype(f"u{size}")
    found = k.isa.lookup(table, indices).astype(whole)
    for at in range(1, size):
        found |= k.isa.lookup(table + 256 * at, indices).astype(whole) << 8 * at
    if node.dtype == BOOL:
        return found.astype(BOOL)
    return found.view(k.isa.byte_type if is_byte else node.dtype)
