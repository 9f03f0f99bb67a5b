"""Elementwise expressions: graphs of functions whose leaves are views of one shape.

Fusion substitutes one expression for a leaf of another, and `evaluate` emits the result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from qrt.compiler.ir import costs
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, F32, I8, U8, Value
from qrt.compiler.memory.views import View
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import SIGN_BIT, with_sign

_INTERLEAVED_REGISTERS = 4  # enough independent work to cover a multiply-add's latency
_TABLE_ENTRIES = 256


@dataclass(frozen=True, eq=False)
class Computed:
    """In a kernel's epilogue, the leaf that stands for the result of its main loop."""

    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    """A function of other expressions."""

    function: Callable[..., Value]  # (k, *operands), on vectors of any width
    dtype: np.dtype
    operands: tuple[Expression, ...]
    operand_types: tuple[np.dtype, ...]  # as `function` expects them, whatever sign is stored
    cost: int  # see `costs`
    is_integer: bool = False  # whether it is known to do no float arithmetic


@dataclass(frozen=True, eq=False)
class Lookup:
    """A function of one 8-bit operand. Its table starts at the operand's lowest value."""

    table: np.ndarray
    operands: tuple[Expression]

    @property
    def cost(self) -> int:
        """Each byte of an entry is one lookup, whose result is widened to the entry's size."""
        return self.dtype.itemsize**2 + 1

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype


Expression: TypeAlias = View | Computed | Apply | Lookup


def apply(
    function: Callable[..., Value],
    dtype: np.dtype,
    *operands: Expression,
    cost: int = costs.ARITHMETIC,
) -> Apply:
    return Apply(function, dtype, operands, tuple(operand.dtype for operand in operands), cost)


def values_of(dtype: np.dtype) -> np.ndarray:
    """Every value of an integer type, in ascending order."""
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def look_up(table: np.ndarray, operand: Expression) -> Lookup:
    """A Lookup. If the operand is one too, their tables are composed into one."""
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
    """The sum over its nodes. A leaf counts as one load."""
    return sum(node.cost if isinstance(node, Apply | Lookup) else 1 for node in nodes(root))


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


def block_lanes(isa: Isa, root: Expression) -> int:
    """How many elements to take at once: enough for the narrowest type to fill a register."""
    return isa.vector_bytes // min(4, *(node.dtype.itemsize for node in nodes(root)))


def chains(isa: Isa, root: Expression) -> int:
    """How many registers to evaluate side by side.

    Each instruction of a long float function waits for the one before, so one register alone would
    leave the processor idle. Expressions with narrower types already span several registers.
    """
    is_long = any(isinstance(n, Apply) and n.cost >= costs.LATENCY_BOUND for n in nodes(root))
    is_all_float = all(node.dtype == F32 for node in nodes(root))
    return _INTERLEAVED_REGISTERS if is_long and is_all_float and not isa.prefers_size else 1


def evaluate(
    k: Kernel, root: Expression, load: Callable[[View], Value], computed: Value | None = None
) -> Value:
    """Emit the expression for one vector. `load` reads a view, and `computed` is that leaf's value.

    An 8-bit value keeps the sign that it was stored with until a function needs its own.
    """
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
    """The hardware looks up bytes, so wider entries are split into one table for each byte."""
    size, is_byte = node.dtype.itemsize, node.dtype in (U8, I8)

    def byte_tables() -> np.ndarray:
        # The index is a byte's bits read as unsigned, so int8's negative values come last.
        table = np.roll(node.table, _TABLE_ENTRIES // 2) if indices.dtype == I8 else node.table
        if is_byte and node.dtype != k.isa.byte_type:  # Store it with the target's sign.
            table = table.view(U8) ^ np.uint8(SIGN_BIT)
        return np.ascontiguousarray(table).view(U8).reshape(_TABLE_ENTRIES, size).T.copy()

    if size > 1 and k.isa.prefers_size:  # It loads entry by entry, so they can stay whole.
        whole = k.table_for((node, indices.dtype), lambda: byte_tables().T.copy().view(node.dtype))
        return k.isa.gather(whole, indices.as_indices())
    tables, unsigned = k.table_for((node, indices.dtype), byte_tables), np.dtype(f"u{size}")
    found = k.isa.lookup(tables, indices).astype(unsigned)
    for byte in range(1, size):
        found |= k.isa.lookup(tables + _TABLE_ENTRIES * byte, indices).astype(unsigned) << 8 * byte
    if node.dtype == BOOL:
        return found.astype(BOOL)
    return found.view(k.isa.byte_type if is_byte else node.dtype)
