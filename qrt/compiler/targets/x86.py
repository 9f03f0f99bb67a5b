"""AVX2 and AVX-512, each with and without VNNI."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import BFLOAT, F32, HALF, I8, I16, I32, I64, U8, Pointer, Value
from qrt.compiler.targets.portable import (
    SIGN_BIT,
    Constants,
    Dot,
    Portable,
    by_register,
    pinned_in_register,
    settle_in_registers,
)

_SHUFFLE_BYTES = 16  # vpshufb looks up this many entries
_NIBBLE_TERMS = 32  # Two int16 hold 16 products each, of up to 15 * 128.
_MXCSR_TOWARD_ZERO = 0b11 << 13  # the rounding control field
_CURRENT_ROUNDING = 4  # as an intrinsic's operand
_INFINITIES_TO_FINITE = 0x00EF0000  # vfixupimmps has a digit for each class of float. 0 keeps it.


@functools.cache
def _packed_order(lanes: int, parts: int) -> tuple[int, ...]:
    """The shuffle of 32-bit groups that restores the order after packing `parts` registers.

    A pack instruction works on each 128 bits apart, so it interleaves its operands.
    """
    groups = np.arange(lanes).reshape(-1, parts, 4 // parts)
    return tuple(groups.transpose(1, 0, 2).ravel().tolist())


class Avx2(Portable):
    """Bytes are widened for vpmaddwd, because vpmaddubsw saturates."""

    name = "avx2"
    vector_bytes = 32
    weight_cache_bytes = 128 * 1024  # Many of these processors have an L2 of 256 KiB.
    converts_halves = True
    rescales_in_floats = True
    hides_index_arithmetic = True
    blends_beside_dots = True

    def _call(self, instruction: str, dtype: np.dtype, *operands: Value) -> Value:
        """The intrinsic for this vector width, whose result is a register of `dtype`."""
        name = f"avx512.{instruction}.512" if self.vector_bytes == 64 else f"avx2.{instruction}"
        code = operands[0].code
        like = Value(code, "poison", dtype, self.vector_bytes // dtype.itemsize)
        return code.call(f"llvm.x86.{name}", like, *operands)

    def _multiply_pairs(self, a: Value, b: Value) -> Value:
        return self._call("pmaddw.d" if self.vector_bytes == 64 else "pmadd.wd", I32, a, b)

    def _accumulate_pairs(self, total: Value, x: Value, weights: Value) -> Value:
        return total + self._multiply_pairs(x, weights)

    @functools.cached_property
    def nibble_dot(self) -> Dot:
        """With one operand this small, vpmaddubsw cannot saturate."""
        instruction = "pmaddubs.w" if self.vector_bytes == 64 else "pmadd.ub.sw"

        def accumulate(total: Value, x: Value, weights: Value) -> Value:
            return (total.view(I16) + self._call(instruction, I16, weights, x)).view(I32)

        return Dot(4, I8, U8, accumulate, temporaries=1, word_terms=_NIBBLE_TERMS)

    def add_words(self, x: Value) -> Value:
        return self._multiply_pairs(*x.code.alike(x.view(I16), 1))

    def high_multiplier(
        self, constants: Constants, multiplier: np.ndarray, addend: np.ndarray
    ) -> Callable[[Value], Value]:
        """vpmuldq multiplies even lanes alone, so the odd ones take a second pass."""
        halves = [(..., slice(first, None, 2)) for first in (0, 1)]
        factors = [constants(multiplier[half].astype(I64)) for half in halves]
        terms = [constants(addend[half].astype(I64)) for half in halves]
        factors = [factor.view(I32) for factor in factors]
        odd_lanes = tuple(at | 1 for at in range(self.lanes))
        high_words = tuple(at + self.lanes if at % 2 else at + 1 for at in range(self.lanes))

        def multiply(x: Value) -> Value:
            even, odd = (
                (self._call("pmul.dq", I64, part, factor) + term).view(I32)
                for part, factor, term in zip((x, x.shuffle(odd_lanes)), factors, terms)
            )
            return even.shuffle(high_words, odd)

        return multiply

    @contextlib.contextmanager
    def rounding_toward_zero(self, scratch: Pointer) -> Iterator[None]:
        """The mode is the thread's own. LLVM moves no load or store across a change of it."""
        code = scratch.code

        def mxcsr(instruction: str) -> None:
            code.declare(f"llvm.x86.sse.{instruction}", "void", "ptr")
            code.line(f"call void @llvm.x86.sse.{instruction}({scratch})")

        mxcsr("stmxcsr")
        callers = scratch.load()
        scratch.store(callers | _MXCSR_TOWARD_ZERO)
        mxcsr("ldmxcsr")
        yield
        scratch.store(callers)
        mxcsr("ldmxcsr")

    def saturate_to_words(self, x: Value) -> Value:
        def pack(pair: Value) -> Value:
            words = self._call("packssdw", I16, *pair.split(self.lanes))
            return words.view(I32).shuffle(_packed_order(self.lanes, 2)).view(I16)

        if x.lanes <= self.lanes:
            return super().saturate_to_words(x)
        return by_register(pack, 2 * self.lanes, x)

    def saturate_to_bytes(self, x: Value, offset: int, dtype: np.dtype) -> Value:
        def pack(four: Value) -> Value:
            parts = four.split(self.lanes)
            words = [self._call("packssdw", I16, *parts[at : at + 2]) for at in (0, 2)]
            if offset:
                words = [half.apply("sadd.sat", offset) for half in words]
            return self._pack_words(words, dtype)

        return by_register(pack, 4 * self.lanes, x)

    def saturate_low_words(self, x: Value) -> Value:
        # They go in the order that vpackssdw would leave.
        low_words = (
            np.arange(0, 4 * self.lanes, 2).reshape(2, -1, 4).swapaxes(0, 1).ravel().tolist()
        )

        def pack(four: Value) -> Value:
            parts = [part.view(I16) for part in four.split(self.lanes)]
            return self._pack_words([parts[n].shuffle(low_words, parts[n + 1]) for n in (0, 2)], U8)

        return by_register(pack, 4 * self.lanes, x)

    def _pack_words(self, words: Sequence[Value], dtype: np.dtype) -> Value:
        """Two registers, each of which vpackssdw made from two, as bytes in their first order."""
        packed = self._call("packuswb" if dtype == U8 else "packsswb", dtype, *words)
        return packed.view(I32).shuffle(_packed_order(self.lanes, 4)).view(dtype)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """One vpshufb for each of the table's 16 rows, and an OR of the results.

        vpshufb gives zero where an index has its top bit set. XOR with the row's start brings the
        indices within that row below 16, and a saturating addition sets the top bit of all others.
        """

        def register(x: Value) -> Value:
            found = []
            for row in range(0, 256, _SHUFFLE_BYTES):
                repeated = [at % _SHUFFLE_BYTES for at in range(x.lanes)]
                entries = (table + row).load(_SHUFFLE_BYTES).shuffle(repeated)
                picks = (x ^ row).apply("uadd.sat", SIGN_BIT - _SHUFFLE_BYTES)
                found.append(self._call("pshuf.b", table.dtype, entries, picks))
            # LLVM can loop for ever when it merges a later shuffle into these.
            return pinned_in_register("v", functools.reduce(operator.or_, found))

        return by_register(register, self.vector_bytes, indices.view(U8))

    def transpose(self, rows: list[Value]) -> list[Value]:
        """32-bit lanes move within 128 bits, and then as blocks of those, in one shuffle each."""
        size, rows = len(rows), list(rows)
        if (size, rows[0].dtype.itemsize) != (self.lanes, 4):
            return super().transpose(rows)
        blocks = np.arange(2 * size).reshape(-1, 4)  # of a pair of rows
        zipped = np.stack(np.split(blocks, 2), axis=-1)
        within, across = (zipped[:, :2], zipped[:, 2:]), (blocks[::2], blocks[1::2])
        for distance in (2, 1, 4, 8)[: size.bit_length() - 1]:
            picks = [x.ravel().tolist() for x in (within if distance < 4 else across)]
            for at in (n for n in range(size) if not n & distance):
                a, b = rows[at], rows[at + distance]
                rows[at], rows[at + distance] = (a.shuffle(x, b) for x in picks)
        return rows

    def settle(self, values: Sequence[Value]) -> None:
        """Empty inline assembly that reads the values. LLVM moves no load across it."""
        settle_in_registers("v", values)

    def pause(self, code: Builder) -> None:
        code.declare("llvm.x86.sse2.pause", "void", "")
        code.line("call void @llvm.x86.sse2.pause()")


class AvxVnni(Avx2):
    """VNNI adds dot products that do not saturate: uint8 by int8, and int16 by int16."""

    name = "avxvnni"
    weight_cache_bytes = Portable.weight_cache_bytes

    def _dot(self, instruction: str, total: Value, x: Value, weights: Value) -> Value:
        name = f"llvm.x86.avx512.{instruction}.{8 * self.vector_bytes}"
        return total.code.call(name, total, total, x, weights)

    @functools.cached_property
    def byte_dot(self) -> Dot:
        return Dot(4, U8, I8, functools.partial(self._dot, "vpdpbusd"))

    @functools.cached_property
    def word_dot(self) -> Dot:
        return Dot(2, I16, I16, functools.partial(self._dot, "vpdpwssd"))

    @functools.cached_property
    def hybrid_dot(self) -> Dot:
        return Dot(4, I8, U8, lambda total, x, weights: self._dot("vpdpbusd", total, weights, x))

    @functools.cached_property
    def nibble_dot(self) -> Dot:
        return self.hybrid_dot


class Avx512(Avx2):
    name = "avx512"
    vector_bytes = 64
    registers = 32
    weight_cache_bytes = Portable.weight_cache_bytes
    permutes_floats = True

    def clamp_floats(self, x: Value, low: float, high: float) -> Value:
        """Without an activation only the infinities change, which takes one instruction."""

        def finite(x: Value) -> Value:
            constant = x.code.constant
            responses, no_faults = constant(_INFINITIES_TO_FINITE, I32, x.lanes), constant(0, I32)
            unmasked = constant(-1, I16), constant(_CURRENT_ROUNDING, I32)
            return self._call("mask.fixupimm.ps", F32, x, x, responses, no_faults, *unmasked)

        if -low == high == float(np.finfo(F32).max) and x.lanes >= self.lanes:
            return by_register(finite, self.lanes, x)
        return super().clamp_floats(x, low, high)

    def permute_floats(self, table: Value, indices: Value) -> Value:
        return by_register(lambda x: self._call("permvar.sf", F32, table, x), self.lanes, indices)


class Avx512Vnni(Avx512, AvxVnni):
    name = "avx512vnni"


class Avx512Vbmi(Avx512Vnni):
    """Every AVX-512 VNNI processor after Cascade Lake also permutes bytes."""

    name = "avx512vbmi"

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """vpermi2b looks up 128 entries, and the index's top bit chooses between two of those."""
        quarters = [(table + start).load(64) for start in range(0, 256, 64)]

        def register(x: Value) -> Value:
            low, high = (
                self._call("vpermi2var.qi", table.dtype, quarters[at], x, quarters[at + 1])
                for at in (0, 2)
            )
            return (x < 0).select(high, low)

        return by_register(register, 64, indices.view(I8))


def _vdpbf16ps(total: Value, x: Value, weights: Value) -> Value:
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return total.code.call(name, total, total, x.view(BFLOAT), weights.view(BFLOAT))


class Avx512Bf16(Avx512Vbmi):
    name = "avx512bf16"
    half_dot = Dot(2, HALF, HALF, _vdpbf16ps, half=Half.BFLOAT16)

    def to_half(self, x: Value) -> Value:
        """One instruction takes two registers in the time that another takes one."""

        def one(floats: Value) -> Value:
            like = Value(x.code, "poison", BFLOAT, floats.lanes)
            return x.code.call("llvm.x86.avx512bf16.cvtneps2bf16.512", like, floats).view(HALF)

        def two(floats: Value) -> Value:
            like, (low, high) = Value(x.code, "poison", BFLOAT, floats.lanes), floats.split(16)
            return x.code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", like, high, low).view(HALF)

        return by_register(two, 32, x) if x.lanes > 16 else by_register(one, 16, x)
