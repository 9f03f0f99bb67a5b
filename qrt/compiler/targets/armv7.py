"""32-bit Arm NEON, as a Raspberry Pi 2 and every later one has it."""

from __future__ import annotations

from qrt.compiler.ir.builder import U8, Builder, Pointer, Value, concatenate
from qrt.compiler.targets.arm import Neon

_YIELD = 1  # among the hint instructions
_HALF = 8  # bytes of a d register, which is half of a q register
_ENTRIES_PER_LOOKUP = 4 * _HALF


class Armv7(Neon):
    name = "armv7"
    registers = 16
    converts_halves = False  # A Cortex-A8 cannot.

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """vtbx looks up 32 entries, and keeps the lanes whose index is out of range.

        The whole table would take every register, so each part in turn serves all the indices.
        """
        wanted = indices.view(U8).slice(0, max(indices.lanes, _HALF))
        found = wanted.split(_HALF)
        for start in range(0, 256, _ENTRIES_PER_LOOKUP):
            part = (table + start).view(U8).load(_ENTRIES_PER_LOOKUP).split(_HALF)
            found = [
                x.code.call("llvm.arm.neon.vtbx4", x, kept, *part, x)
                for kept, x in zip(found, wanted.split(_HALF))
            ]
            wanted -= _ENTRIES_PER_LOOKUP
            self.settle(found)
        return concatenate(found).slice(0, indices.lanes)

    def pause(self, code: Builder) -> None:
        code.declare("llvm.arm.hint", "void", "i32")
        code.line(f"call void @llvm.arm.hint(i32 {_YIELD})")
