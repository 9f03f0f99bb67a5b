"""The functions that a C program calls. Each takes the arena, and nothing else has any state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from qrt.bundle.target import Architecture
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import BOOL, I32, I64, U8, Pointer, Value, type_name
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.standalone.calls import KernelCall
from qrt.compiler.standalone.memory import Address, Memory
from qrt.compiler.standalone.module import CONSTANTS, Module
from qrt.compiler.steps import Jump, Label, Step
from qrt.graph import extents

_ARENA = "ptr %arena"
_STEPS_PER_BLOCK = 128  # LLVM's time grows with the square of a basic block's length.


class _Function(Builder):
    def __init__(self, architecture: Architecture, memory: Memory) -> None:
        super().__init__(architecture)
        self.memory = memory

    def pointer(self, address: Address, dtype: np.dtype = U8) -> Pointer:
        return Pointer(self, CONSTANTS if address.is_constant else "%arena", dtype, address.offset)

    def at(self, view: View) -> Pointer:
        return self.pointer(self.memory.address(view.buffer), view.dtype) + view.offset

    def call_kernel(self, call: KernelCall) -> None:
        pointers = [str(self.pointer(self.memory.address(buffer))) for buffer in call.arguments]
        self.line(f"call void @{call.kernel}({', '.join(pointers)})")

    def end_block(self) -> None:
        """With no instruction. LLVM would join the blocks again across a plain branch."""
        following = self.fresh()
        self.line(f'callbr void asm sideeffect "", ""() to label %{following} []\n{following}:')

    def jump_unless(self, flag: Value | str, label: str) -> None:
        following = self.fresh()
        self.line(f"br {flag}, label %{following}, label %{label}\n{following}:")

    def return_unless_zero(self, number: Value) -> None:
        stop, following = self.fresh(), self.fresh()
        self.line(f"br {number.differs(0)}, label %{stop}, label %{following}")
        self.line(f"{stop}:\nret {number}\n{following}:")

    def fill(self, address: Address, byte: int, count: int) -> None:
        self._on_bytes("memset.p0", address, "i8", f"i8 {byte}", count)

    def copy(self, source: Address, address: Address, count: int) -> None:
        self._on_bytes("memcpy.p0.p0", address, "ptr", str(self.pointer(source)), count)

    def _on_bytes(self, name: str, address: Address, kind: str, operand: str, count: int) -> None:
        size = type_name(self.index_type)
        self.declare(intrinsic := f"llvm.{name}.{size}", "void", f"ptr, {kind}, {size}, i1")
        target = self.pointer(address)
        self.line(f"call void @{intrinsic}({target}, {operand}, {size} {count}, i1 false)")


class Interface:
    """Each method adds functions to the module, whose names start with `name`."""

    def __init__(self, module: Module, memory: Memory, name: str) -> None:
        self._module, self._memory, self._name = module, memory, name

    def _begin(self) -> _Function:
        return _Function(self._module.architecture, self._memory)

    def add_init(self, state: Mapping[str, np.ndarray]) -> None:
        f, memory = self._begin(), self._memory
        f.fill(Address(False, memory.kept_from), 0, memory.kept_bytes)
        for address, values in memory.initial_values(state):
            if (values == values[0]).all():  # such as a zero point
                f.fill(address, int(values[0]), values.size)
            else:
                f.copy(memory.add_constant(values), address, values.size)
        self._module.add_global("void", f"{self._name}_init", _ARENA, f.body(), f)

    def add_run(
        self, steps: Sequence[Step], calls: Mapping[Step, KernelCall], status: View
    ) -> None:
        """It returns after the first step that reports a fault."""
        f = self._begin()
        labels = {step: f.fresh() for step in steps if isinstance(step, Label)}
        if any(status.buffer in step.writes() for step in steps):
            f.at(status).store(0)
        for count, step in enumerate(steps, 1):
            if count % _STEPS_PER_BLOCK == 0:
                f.end_block()
            if isinstance(step, Label):
                f.line(f"br label %{labels[step]}\n{labels[step]}:")
            elif isinstance(step, Jump):
                flag = f.at(step.unless).view(BOOL).load() if step.unless else "i1 false"
                f.jump_unless(flag, labels[step.target])
            else:
                f.call_kernel(calls[step])
                if status.buffer in step.writes():
                    f.return_unless_zero(f.at(status).view(I32).load())
        self._module.add_global("i32", f"{self._name}_run", _ARENA, f.body(f.constant(0, I32)), f)

    def add_tensors(self, role: str, views: Sequence[View], slots: Buffer) -> None:
        for at, view in enumerate(views):
            f, name = self._begin(), f"{self._name}_{role}_{at}"
            self._module.add_global("ptr", name, _ARENA, f.body(f.at(view)), f)
            if view.is_live:
                self._add_shape(f"{name}_shape", view, slots)

    def _add_shape(self, name: str, view: View, slots: Buffer) -> None:
        f = self._begin()
        for axis, size in enumerate(view.shape):
            variable = extents.as_variable(size)
            live = variable and (f.pointer(self._memory.address(slots), I64) + variable.slot).load()
            (Pointer(f, "%shape", I32) + axis).store(live.astype(I32) if live else size)
        self._module.add_global("void", name, f"{_ARENA}, ptr %shape", f.body(), f)
