"""The portable instruction set: 128-bit vectors in plain IR. The others override its primitives."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from qrt.bundle.spaces import ALIGNMENT, SLACK
from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    Pointer,
    Value,
    concatenate,
    type_name,
)
from qrt.compiler.targets.cost_model import SKYLAKE, CostModel

if TYPE_CHECKING:
    from qrt.compiler.targets.inner_product import InnerProduct

Constants = Callable[[np.ndarray], Value]
"""Loads a register from an array whose last axis is the lanes. Any other axes run over the output
channels, and the kernel indexes them at run time."""

SIGN_BIT = 0x80  # of a byte
_FLOAT16_OVERHEAD = 1.5  # for broadcasting pairs, scaling inputs and moving sums to float32
_BYTES_BY_ELEMENT = 16  # of the register that a dot product picks its inputs from

T = TypeVar("T")


@dataclass(frozen=True)
class Dot:
    """A multiply-accumulate: each 32-bit lane gains the dot product of `depth` neighbours."""

    depth: int
    input_type: np.dtype
    weight_type: np.dtype
    accumulate: Callable[[Value, Value, Value], Value]  # (accumulator, inputs, weights)
    temporaries: int = 0  # registers that it needs beside its operands
    # If not 0, each lane is two 16-bit sums, for `add_words` or `add_float16s`, which hold so many
    # terms together.
    word_terms: int = 0
    # Whether the instruction itself broadcasts its inputs, from any element of a register.
    by_element: bool = False
    pixels: int = 1  # that it takes at once. Its weights and its sums fill as many registers.
    # With two, a register holds the first half of every lane's terms, and then the second halves.
    halves: int = 1
    # A quicker `accumulate`, which overflows where a lane has -128 at one place of both halves.
    accumulate_paired: Callable[[Value, Value, Value], Value] | None = None
    half: Half | None = None  # the format of its operands, if they are 16-bit floats

    @property
    def accumulator_type(self) -> np.dtype:
        return F32 if self.half or self.weight_type == F32 else I32

    def cycles(self, costs: CostModel) -> float:
        """Between one and the next. A Target has a `half_dot` only if it keeps pace with floats."""
        if not self.half:
            return costs.dot(self.weight_type.itemsize)
        return costs.float_dot * (_FLOAT16_OVERHEAD if self.half is Half.FLOAT16 else 1)

    @property
    def input_bytes(self) -> int:
        return self.depth * self.input_type.itemsize

    @property
    def most_unrolled(self) -> int:
        """By element: as many as a register has inputs for. In halves, more only cost code."""
        return _BYTES_BY_ELEMENT // (self.input_bytes * self.halves)

    def for_weights(self, weights: np.ndarray, offset: int = 0) -> Dot:
        """The quickest form that is exact for [..., term], with `offset` taken from each."""
        if not self.accumulate_paired:
            return self
        lowest, apart = offset - 128, self.depth // self.halves
        if int(weights.min()) <= lowest:
            is_lowest = weights == lowest
            if (is_lowest[..., apart:] & is_lowest[..., :-apart]).any():
                return self
        return replace(self, accumulate=self.accumulate_paired)

    def together(self, by_pixel: Sequence[T]) -> list[tuple[T, ...]]:
        """In the groups that it takes at once. The last pixel repeats to fill its group."""
        repeats = [by_pixel[-1]] * (-len(by_pixel) % self.pixels)
        return in_groups([*by_pixel, *repeats], self.pixels)

    def joined(self, sums: Sequence[Value], panels: int) -> list[Value]:
        """From sums by pixel and then by panel, to its own: by group of pixels, then by panel."""
        groups = self.together(in_groups(sums, panels))
        return [self.reorder(concatenate(own)) for group in groups for own in zip(*group)]

    def apart(self, sums: Sequence[Value], panels: int) -> list[Value]:
        """Undoes `joined`, but keeps a repeated last pixel."""
        split = [self.reorder(total).split(total.lanes // self.pixels) for total in sums]
        return [x for group in in_groups(split, panels) for pixel in zip(*group) for x in pixel]

    def reorder(self, sums: Value) -> Value:
        """From its pixels' registers side by side to the order that it keeps, or back."""
        return sums

    def broadcast(self, inputs: Value, number: int, lanes: int) -> Value:
        """Of neighbouring inputs, those of the dot product with this number, in every lane."""
        element = self.input_type if self.depth == 1 else np.dtype(f"i{self.input_bytes}")
        return inputs.view(element).shuffle([number] * lanes).view(inputs.dtype)


def in_groups(items: Sequence[T], size: int) -> list[tuple[T, ...]]:
    return [tuple(items[at : at + size]) for at in range(0, len(items), size)]


def by_register(function: Callable[..., Value], lanes: int, *values: Value) -> Value:
    """Apply a function of `lanes`-wide vectors to vectors of any width."""
    if values[0].lanes == lanes:
        return function(*values)
    results = [function(*parts) for parts in zip(*(value.split(lanes) for value in values))]
    return concatenate(results).slice(0, results[0].lanes * values[0].lanes // lanes)


def settle_in_registers(registers: Sequence[str], values: Sequence[Value]) -> None:
    """`Portable.settle` as empty inline assembly that reads the values. No load moves across it.

    `registers` is the letter of their class, or else has a constraint for each.
    """
    constraints = ",".join(itertools.islice(itertools.cycle(registers), len(values)))
    operands = ", ".join(map(str, values))
    values[0].code.line(f'call void asm sideeffect "", "{constraints}"({operands})')


def pinned_in_register(constraint: str, value: Value) -> Value:
    """`Portable.pinned` as empty inline assembly that claims to change the value."""
    text = f'call {value.type} asm sideeffect "", "={constraint},0"({value})'
    return value.code.value(text, value.dtype, value.lanes)


def load_anew(pointer: Pointer, lanes: int) -> Value:
    """A register of its own. LLVM would merge plain loads into one, and copy that."""
    load = f"load volatile {type_name(pointer.dtype, lanes)}, {pointer}, {pointer.align}"
    return pointer.code.value(load, pointer.dtype, lanes)


def with_sign(value: Value, dtype: np.dtype) -> Value:
    """Convert between uint8 and int8 by an offset of 128, which keeps the values' order."""
    if value.dtype == dtype:
        return value
    return (value ^ SIGN_BIT).view(dtype)


def with_half_added(x: Value) -> Value:
    """Truncating this is C's round(). A whole 0.5 would carry the float just below 0.5 up to 1."""
    almost_half = x.code.constant(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)), x.dtype)
    return x + almost_half.apply("copysign", x)


def sign_offset(source: np.dtype, target: np.dtype) -> int:
    """What `with_sign` adds to a value."""
    return {(I8, U8): 128, (U8, I8): -128}.get((source, target), 0)


class Portable:
    """The sizes that kernels choose their tiles from, and the primitives that they emit."""

    name = "generic"
    vector_bytes = 16
    registers = 16
    prefers_size = False  # whether flash and RAM come first, where speed would cost much of them
    alignment = ALIGNMENT  # of buffers
    slack_bytes = SLACK  # how far a kernel may read past a buffer
    weight_cache_bytes = 384 * 1024  # the block of weights that all pixels reuse: well within an L2
    permutes_floats = False  # whether it has `permute_floats`, and at least 16 lanes
    map_registers = 1  # of floats, that a turn of an elementwise loop takes to repay its indexing
    converts_slowly = False  # whether an int32 takes longer to become a float than to be added
    byte_type = U8  # how 8-bit tensors are held between native kernels
    converts_halves = False  # whether one instruction turns float16 into float32
    # Whether multiply-adds under `rounding_toward_zero` are shorter than its integer `rescaler`.
    rescales_in_floats = False
    # Whether a long tile runs as fast on Loaded sizes, by scalar work beside its vectors.
    hides_index_arithmetic = False
    # Whether it has `multiply_add_high`, `saturating_shift_left`, `top_bytes`, and sdot.
    rescales_to_top_byte = False
    spills_small_tiles = False  # whether even a few sums need `settle`
    copies_cost_arithmetic = False  # whether to copy a register takes a dot product's turn
    transposes_neighbours = False  # whether one shuffle zips the even lanes of two registers
    blends_beside_dots = False  # whether a blend of two registers takes no dot product's turn
    costs = SKYLAKE

    matrix_dot: Dot | None = None  # for 8-bit operands of several pixels
    half_dot: Dot | None = None  # for pairs of 16-bit floats, with `to_half`
    float_dot = Dot(1, F32, F32, lambda total, x, weights: x.multiply_add(weights, total))

    @property
    def lanes(self) -> int:
        """How many 32-bit values a register holds."""
        return self.vector_bytes // 4

    @functools.cached_property
    def word_dot(self) -> Dot:
        """For int16 operands."""
        return Dot(2, I16, I16, self._accumulate_pairs, temporaries=1)

    @functools.cached_property
    def byte_dot(self) -> Dot:
        """For 8-bit operands. Without an exact instruction for those, they are widened."""
        return self.word_dot

    @functools.cached_property
    def hybrid_dot(self) -> Dot:
        """For signed 8-bit inputs. The weights have whichever sign the instruction needs."""
        return self.byte_dot

    @functools.cached_property
    def nibble_dot(self) -> Dot:
        """For signed 8-bit inputs, and weights from 0 to 15."""
        return self.hybrid_dot

    def inner_products(self, input_bytes: int) -> Sequence[InnerProduct]:
        """The forms that an integer Matmul takes in place of `Dot`s, the quickest first."""
        return ()

    def add_word_products(self, total: Value, a: Value, b: Value) -> Value:
        """Add all the products of two registers of int16 to one int32."""
        return sum((a.astype(I32) * b.astype(I32)).split(1), start=total)

    def add_words(self, x: Value) -> Value:
        """The sum of the two signed halves of each 32-bit lane."""
        return (x << 16 >> 16) + (x >> 16)

    def to_half(self, x: Value) -> Value:
        """From float32 to the operands of `half_dot`, as `Half.bits` rounds. Denormals may be 0."""
        raise NotImplementedError

    def add_float16s(self, x: Value) -> Value:
        """The sum of the two halves of each 32-bit lane, as a float32."""
        raise NotImplementedError

    def _accumulate_pairs(self, total: Value, x: Value, weights: Value) -> Value:
        products = x.astype(I32) * weights.astype(I32)
        even, odd = (products.shuffle(range(first, x.lanes, 2)) for first in (0, 1))
        return total + (even + odd)

    def high_multiplier(
        self, constants: Constants, multiplier: np.ndarray, addend: np.ndarray
    ) -> Callable[[Value], Value]:
        """x -> (x * multiplier + addend) >> 32, exact in 64 bits."""
        factor, term = constants(multiplier.astype(I32)), constants(addend.astype(I64))
        return lambda x: ((x.astype(I64) * factor.astype(I64) + term) >> 32).astype(I32)

    def rescaler(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        bound: int,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        """cker's double rounding, for one register of values whose magnitude is at most `bound`.

        That is (x * multiplier + 2^30) >> 31, then a right shift with ties away from zero. Of three
        forms, this picks the shortest that is exact for the given parameters. Unless
        `negatives_matter`, a negative result may come out as any value up to zero.
        """
        # A multiplier of zero gives zero under any shift, and a shift of one allows every form.
        right = np.where(multiplier == 0, 1, np.maximum(-shift, 0))
        left = np.maximum(shift, 0)
        if not negatives_matter and right.min() > 0:
            return self._rescale_ties_up(constants, multiplier, right)
        can_double = bound << int(left.max()) < 2**30
        if can_double and multiplier.min() >= 0:
            return self._rescale_doubled(constants, multiplier, left, right)
        return self._rescale_in_two_roundings(constants, multiplier, left, right)

    def _rescale_ties_up(
        self, constants: Constants, multiplier: np.ndarray, right: np.ndarray
    ) -> Callable[[Value], Value]:
        """For positive results both roundings tie upwards, so their halves make one addend."""
        multiply = self.high_multiplier(constants, multiplier, 2**30 + (2**30 << right))
        remaining_shift = constants((right - 1).astype(I32))  # the high word is >> 32, not >> 31
        return lambda x: multiply(x) >> remaining_shift

    def _rescale_doubled(
        self, constants: Constants, multiplier: np.ndarray, left: np.ndarray, right: np.ndarray
    ) -> Callable[[Value], Value]:
        """Doubling x puts the first rounding's result in the product's high word.

        The addend holds the second rounding's half too. Subtracting one where x is negative,
        which `x >> 31` does, makes its ties go away from zero.
        """
        right_shift, half = constants(right.astype(I32)), (1 << right) >> 1
        multiply = self.high_multiplier(constants, multiplier, 2**31 + (half << 32))
        if right.min() > 0:
            return lambda x: (multiply(x + x) + (x >> 31)) >> right_shift
        left_shift = constants((left + 1).astype(I32)) if left.any() else 1
        has_ties = constants(-(right > 0).astype(I32))  # a mask: a shift of zero does not round
        return lambda x: (multiply(x << left_shift) + ((x >> 31) & has_ties)) >> right_shift

    def _rescale_in_two_roundings(
        self, constants: Constants, multiplier: np.ndarray, left: np.ndarray, right: np.ndarray
    ) -> Callable[[Value], Value]:
        """The definition, which holds for every input."""
        right_shift, left_shift = constants(right.astype(I32)), constants(left.astype(I32))
        factor = constants(multiplier.astype(I32))
        remainder_mask = constants(((1 << right) - 1).astype(I32))

        def rescale(x: Value) -> Value:
            product = (x << left_shift).astype(I64) * factor.astype(I64)
            high = ((product + 2**30) >> 31).astype(I32)
            threshold = (remainder_mask >> 1) - (high >> 31)  # one more for negative values
            return (high >> right_shift) + ((high & remainder_mask) > threshold).astype(I32)

        return rescale

    @staticmethod
    def rescales_to_halves(multiplier: np.ndarray, shift: np.ndarray) -> bool:
        """Whether it has `rescaler_to_halves` for these."""
        return False

    def rescaler_to_halves(
        self,
        constants: Constants,
        multiplier: np.ndarray,
        shift: np.ndarray,
        negatives_matter: bool,
    ) -> Callable[[Value], Value]:
        """`rescaler` but for its last step, which is to add one and halve."""
        raise NotImplementedError

    def shift_counts(self, constants: Constants, counts: np.ndarray) -> Value:
        """A register of int32."""
        return constants(counts.astype(I32))

    def rounding_toward_zero(self, scratch: Pointer) -> contextlib.AbstractContextManager[None]:
        """Float instructions in this block round toward zero. `scratch` has room for one int32."""
        raise NotImplementedError

    def multiply_add_high(self, x: Value, factor: Value, addend: Value) -> Value:
        """((x * factor + 2^30) >> 31) + addend, with saturation."""
        raise NotImplementedError

    def saturating_shift_left(self, x: Value, count: Value) -> Value:
        raise NotImplementedError

    def top_bytes(self, x: Value) -> Value:
        """Pack the highest byte of each int32, as int8."""
        raise NotImplementedError

    def clamp_floats(self, x: Value, low: float, high: float) -> Value:
        """A NaN passes through. A zero at a bound of zero may have either sign."""
        return x.clamp(low, high)

    def broadcast_float(self, pointer: Pointer) -> Value:
        """Load one into every lane of a register."""
        return pointer.load().splat(self.lanes)

    def permute_floats(self, table: Value, indices: Value) -> Value:
        """The lanes of one register that the lowest bits of the int32 indices name."""
        raise NotImplementedError

    def larger_floats(self, a: Value, b: Value) -> Value:
        """Where `b` is NaN, the result is either of them."""
        return a.maximum(b)

    def round_to_int32(self, x: Value) -> Value:
        """C's lround(), of floats within the range of int32."""
        return with_half_added(x).astype(I32)

    def saturate_to_words(self, x: Value) -> Value:
        """Pack int32 values into int16."""
        return x.clamp(-(2**15), 2**15 - 1).astype(I16)

    def saturate_to_bytes(self, x: Value, offset: int, dtype: np.dtype) -> Value:
        """Pack int32 values plus an offset, which fits int16, into uint8 or int8."""
        words, limits = self.saturate_to_words(x), np.iinfo(dtype)
        if offset:
            words = words.apply("sadd.sat", offset)
        return words.clamp(limits.min, limits.max).astype(dtype)

    def saturate_low_words(self, x: Value) -> Value:
        """Pack the low half of each int32, as an int16, into uint8."""
        return x.astype(I16).clamp(0, 255).astype(U8)

    def narrow_to_bytes(self, x: Value, offset: int, low: int, high: int) -> Value:
        """Pack int32 values plus an offset into `byte_type`, and clamp them."""
        return self.saturate_to_bytes(x, offset, self.byte_type).clamp(low, high)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """Look bytes up in a table of 256 bytes. The indices are read as unsigned."""
        return self.gather(table, indices.as_indices())

    def gather(self, table: Pointer, indices: Value) -> Value:
        """Entries of any type. Every lane must have an index within the table."""
        return concatenate([(table + indices.lane(at)).load() for at in range(indices.lanes)])

    def settle(self, values: Sequence[Value]) -> None:
        """A scheduling barrier: these values are computed before any later load.

        Without one, LLVM hoists loads, and spills accumulators of a tile that needs every register.
        """

    def pinned(self, value: Value) -> Value:
        """The same value, hidden from LLVM: no use of it moves ahead of the last `settle`."""
        return value

    def pause(self, code: Builder) -> None:
        """The hint that goes in a spin-wait loop."""

    def transpose(self, rows: list[Value]) -> list[Value]:
        """Transpose a square matrix: log2(size) times, interleave row i with row i + size / 2."""
        size = len(rows)
        zips = [[at // 2 + at % 2 * size + half for at in range(size)] for half in (0, size // 2)]
        for _ in range(size.bit_length() - 1):
            pairs = zip(rows[: size // 2], rows[size // 2 :])
            rows = [a.shuffle(picks, b) for a, b in pairs for picks in zips]
        return rows
