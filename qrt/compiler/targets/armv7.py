"""32-bit Arm NEON, as a Raspberry Pi 2 and every later one has it."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import F32, I8, I16, I32, U8, Pointer, Value, concatenate
from qrt.compiler.targets.arm import Neon
from qrt.compiler.targets.portable import Dot, Portable, by_register

_YIELD = 1  # among the hint instructions
_HALF = 8  # bytes of a d register, which is half of a q register
_ENTRIES_PER_LOOKUP = 4 * _HALF
_NAMES = {"smull": "vmulls", "sqrdmulh": "vqrdmulh", "srshl": "vrshifts"}  # by those of 64-bit Arm


class _DotInDRegisters(Dot):
    most_unrolled = 4  # No load takes an offset, so each turn of a loop computes many addresses.

    def broadcast(self, inputs: Value, number: int, lanes: int) -> Value:
        """A vdup for each d register. Without the `freeze`, LLVM would shuffle bytes by a table."""
        pairs = inputs.code.value(f"freeze {inputs.view(I16)}", I16, inputs.lanes // 2)
        return concatenate([pairs.shuffle([2 * number + at] * lanes).view(I8) for at in (0, 1)])


def _narrowed(instruction: str, dtype: np.dtype, x: Value) -> Value:
    """Each q register becomes a d register, with saturation. LLVM does not find these itself."""
    lanes = 2 * _HALF // x.dtype.itemsize
    like = x.code.constant(0, dtype, lanes)

    def register(wide: Value) -> Value:
        return x.code.call(f"llvm.arm.neon.{instruction}.{like.suffix}", like, wide)

    return by_register(register, lanes, x.slice(0, max(x.lanes, lanes))).slice(0, x.lanes)


class Armv7(Neon):
    name = "armv7"
    registers = 16
    spills_small_tiles = True
    converts_halves = False  # A Cortex-A8 cannot.
    round_to_int32 = Portable.round_to_int32  # vcvta came with Armv8.

    @functools.cached_property
    def byte_dot(self) -> Dot:
        """Both halves' inputs fit one register, so it needs fewer than on 64 bits."""
        return replace(_DotInDRegisters(**vars(super().byte_dot)), temporaries=2)

    def _shared(self, instruction: str, like: Value, *operands: Value) -> Value:
        return like.code.call(f"llvm.arm.neon.{_NAMES[instruction]}.{like.suffix}", like, *operands)

    def _add_neighbours(self, total: Value, words: Value) -> Value:
        return total.code.call("llvm.arm.neon.vpadals.v4i32.v8i16", total, total, words)

    def broadcast_float(self, pointer: Pointer) -> Value:
        """As an integer, since LLVM takes a float that may be unaligned through a core register."""
        return pointer.view(I32).load().splat(self.lanes).view(F32)

    def saturate_to_words(self, x: Value) -> Value:
        return _narrowed("vqmovns", I16, x)

    def saturate_to_bytes(self, x: Value, offset: int, dtype: np.dtype) -> Value:
        words = self.saturate_to_words(x)
        if offset:
            words = words.apply("sadd.sat", offset)
        return _narrowed("vqmovns" if dtype == I8 else "vqmovnsu", dtype, words)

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
