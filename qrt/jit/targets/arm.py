"""64-bit Arm NEON, with and without the dot product."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from qrt.jit.ir.builder import I8, I16, I32, U8, Builder, Pointer, Value
from qrt.jit.targets.portable import Constants, Dot, Portable, by_register


def _neon(instruction: str, like: Value, *operands: Value) -> Value:
    return like.code.call(f"llvm.aarch64.neon.{instruction}.{like.suffix}", like, *operands)


class Neon(Portable):
    name = "neon"
    registers = 32
    features = "+neon"
    byte_type = I8

    @functools.cached_property
    def word_dot(self) -> Dot:
        """LLVM fuses the smull and the add into smlal."""
        return Dot(1, I16, I16, lambda total, x, weights: total + _neon("smull", total, x, weights))

    def rescaler(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        bound: int,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        factor = constants(multiplier.astype(I32))
        down = constants(np.minimum(shift, 0).astype(I32))
        up = constants(np.maximum(shift, 0).astype(I32)) if shift.max() > 0 else None

        def rescale(x: Value) -> Value:
            high = _neon("sqrdmulh", x, x if up is None else x << up, factor)
            if negatives_matter:  # srshl ties upwards, so negatives that shift lose one first
                high += (high & down) >> 31
            return _neon("srshl", high, high, down)

        return rescale

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """tbx looks 64 entries up, and leaves lanes whose index is past them alone."""
        rows = [(table + start).load(16) for start in range(0, 256, 16)]

        def register(x: Value) -> Value:
            found = _neon("tbl4", rows[0], *rows[:4], x)
            for at in (4, 8, 12):
                found = _neon("tbx4", found, found, *rows[at : at + 4], x - 16 * at)
            return found

        return by_register(register, 16, indices.view(U8))

    def pause(self, code: Builder) -> None:
        """A barrier, since `yield` takes no time on most cores."""
        code.declare("llvm.aarch64.isb", "void", "i32")
        code.line("call void @llvm.aarch64.isb(i32 15)")


class NeonDot(Neon):
    name = "neondot"
    features = "+neon,+dotprod"

    @functools.cached_property
    def byte_dot(self) -> Dot:
        def sdot(total: Value, x: Value, weights: Value) -> Value:
            return total.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, x, weights)

        return Dot(4, I8, I8, sdot)
