"""The functions that a C program calls. Each takes the arena, and nothing else has any state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qrt.bundle.target import Architecture
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import BOOL, I32, I64, U8, Pointer, type_name
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.standalone.memory import Address, Memory
from qrt.compiler.steps import Jump, Label, Step
from qrt.graph import extents

CONSTANTS = "@constants"


class KernelCall(NamedTuple):
    kernel: str
    arguments: Sequence[Buffer]


class Function(Builder):
    def __init__(self, architecture: Architecture, memory: Memory) -> None:
        super().__init__(architecture)
        self.memory = memory

    def pointer(self, address: Address, dtype: np.dtype = U8) -> Pointer:
        return Pointer(self, CONSTANTS if address.is_constant else "%arena", dtype, address.offset)

    def at(self, view: View) -> Pointer:
        return self.pointer(self.memory.address(view.buffer), view.dtype) + view.offset

    def fill(self, address: Address, byte: int, count: int) -> None:
        self._on_bytes("memset.p0", address, "i8", f"i8 {byte}", count)

    def copy(self, source: Address, address: Address, count: int) -> None:
        self._on_bytes("memcpy.p0.p0", address, "ptr", str(self.pointer(source)), count)

    def _on_bytes(self, name: str, address: Address, kind: str, operand: str, count: int) -> None:
        size = type_name(self.index_type)
        self.declare(intrinsic := f"llvm.{name}.{size}", "void", f"ptr, {kind}, {size}, i1")
        target = self.pointer(address)
        self.line(f"call void @{intrinsic}({target}, {operand}, {size} {count}, i1 false)")


def init(f: Function, state: Mapping[str, np.ndarray]) -> str:
    memory = f.memory
    f.fill(Address(False, memory.kept_from), 0, memory.kept_bytes)
    for address, values in memory.initial_values(state):
        if (values == values[0]).all():  # such as a zero point
            f.fill(address, int(values[0]), values.size)
        else:
            f.copy(memory.add_constant(values), address, values.size)
    return f.body()


def run(f: Function, steps: Sequence[Step], calls: Mapping[Step, KernelCall], status: View) -> str:
    """It returns after the first step that reports a fault."""
    labels = {step: f.fresh() for step in steps if isinstance(step, Label)}
    if any(status.buffer in step.writes() for step in steps):
        f.at(status).store(0)
    for step in steps:
        if isinstance(step, Label):
            f.line(f"br label %{labels[step]}\n{labels[step]}:")
        elif isinstance(step, Jump):
            following, target = f.fresh(), labels[step.target]
            flag = f.at(step.unless).view(BOOL).load() if step.unless else "i1 false"
            f.line(f"br {flag}, label %{following}, label %{target}\n{following}:")
        else:
            kernel, arguments = calls[step]
            pointers = [str(f.pointer(f.memory.address(buffer))) for buffer in arguments]
            f.line(f"call void @{kernel}({', '.join(pointers)})")
            if status.buffer in step.writes():
                fault, stop, following = f.at(status).view(I32).load(), f.fresh(), f.fresh()
                f.line(f"br {fault.differs(0)}, label %{stop}, label %{following}")
                f.line(f"{stop}:\nret {fault}\n{following}:")
    return f.body(f.constant(0, I32))


def tensor(f: Function, view: View) -> str:
    return f.body(str(f.at(view)))


def shape(f: Function, view: View, slots: Buffer) -> str:
    """Stores the sizes that the last run settled at `%shape`."""
    for axis, size in enumerate(view.shape):
        variable = extents.as_variable(size)
        live = variable and (f.pointer(f.memory.address(slots), I64) + variable.slot).load()
        (Pointer(f, "%shape", I32) + axis).store(live.astype(I32) if live else size)
    return f.body()
