"""The portable instruction set: 128-bit vectors in plain IR. The others override its primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.jit.ir.builder import F32, I8, I16, I32, I64, U8, Builder, Pointer, Value, concatenate

Constants = Callable[[np.ndarray], Value]
"""Makes a vector of an array whose last axis is the lanes. Other axes select at run time."""


@dataclass(frozen=True)
class Dot:
    """A multiply-accumulate: each 32-bit lane gains the dot product of `depth` neighbours."""

    depth: int
    input_type: np.dtype
    weight_type: np.dtype
    accumulate: Callable[[Value, Value, Value], Value]  # (accumulator, inputs, weights)
    temporaries: int = 0  # registers that it needs on the way

    @property
    def accumulator_type(self) -> np.dtype:
        return F32 if self.weight_type == F32 else I32


def by_register(function: Callable[..., Value], lanes: int, *values: Value) -> Value:
    """Apply a function of `lanes`-wide vectors to vectors of any width."""
    if values[0].lanes == lanes:
        return function(*values)
    results = [function(*parts) for parts in zip(*(value.split(lanes) for value in values))]
    return concatenate(results).slice(0, results[0].lanes * values[0].lanes // lanes)


def with_sign(value: Value, dtype: np.dtype) -> Value:
    """Bytes move between uint8 and int8 by an offset of 128, which keeps their order."""
    if value.dtype == dtype:
        return value
    return (value ^ 0x80).view(dtype)


def sign_offset(source: np.dtype, target: np.dtype) -> int:
    """What `with_sign` adds to a value."""
    return {(I8, U8): 128, (U8, I8): -128}.get((source, target), 0)


class Portable:
    name = "generic"
    vector_bytes = 16
    registers = 16
    weight_cache_bytes = 384 * 1024  # of the weights that pixels take turns on: well within an L2
    features: str | None = None  # for LLVM; None is whatever the host has
    byte_type = U8  # how 8-bit tensors are held between native kernels

    float_dot = Dot(1, F32, F32, lambda total, x, weights: x.multiply_add(weights, total))

    @property
    def lanes(self) -> int:
        """Of 32 bits."""
        return self.vector_bytes // 4

    @functools.cached_property
    def word_dot(self) -> Dot:
        return Dot(2, I16, I16, self._accumulate_pairs, temporaries=1)

    @functools.cached_property
    def byte_dot(self) -> Dot:
        return self.word_dot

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
        """cker's double rounding, for one register of values no larger than `bound`.

        Where a clamp hides negative results, they need only come out as zero or less.
        """
        right = np.where(multiplier == 0, 1, np.maximum(-shift, 0))
        left = np.maximum(shift, 0)
        if not negatives_matter and right.min() > 0:
            # Both roundings tie upwards here, so they merge into one addend.
            multiply = self.high_multiplier(constants, multiplier, 2**30 + (2**30 << right))
            rest = constants((right - 1).astype(I32))
            return lambda x: multiply(x) >> rest

        down = constants(right.astype(I32))
        if bound << int(left.max()) < 2**30 and multiplier.min() >= 0:
            # Doubling x puts the high multiply's result in the upper word, with the second
            # rounding's half already added. Ties go away from zero if negatives lose one.
            half = (1 << right) >> 1
            multiply = self.high_multiplier(constants, multiplier, 2**31 + (half << 32))
            up = constants((left + 1).astype(I32)) if left.any() else 1
            if right.min() > 0:
                return lambda x: (multiply(x + x) + (x >> 31)) >> down
            rounds = constants(-(right > 0).astype(I32))
            return lambda x: (multiply(x << up) + ((x >> 31) & rounds)) >> down

        up, factor = constants(left.astype(I32)), constants(multiplier.astype(I32))
        mask = constants(((1 << right) - 1).astype(I32))

        def rescale(x: Value) -> Value:
            high = (((x << up).astype(I64) * factor.astype(I64) + 2**30) >> 31).astype(I32)
            past_half = (high & mask) > (mask >> 1) - (high >> 31)
            return (high >> down) + past_half.astype(I32)

        return rescale

    def saturate_to_words(self, x: Value) -> Value:
        return x.clamp(-(2**15), 2**15 - 1).astype(I16)

    def saturate_to_bytes(self, x: Value, offset: int, dtype: np.dtype) -> Value:
        """Of int32 values plus a small offset."""
        words, limits = self.saturate_to_words(x), np.iinfo(dtype)
        if offset:
            words = words.apply("sadd.sat", offset)
        return words.clamp(limits.min, limits.max).astype(dtype)

    def lookup(self, table: Pointer, indices: Value) -> Value:
        """Bytes from a table of 256."""
        wide = indices.as_indices()
        return concatenate([(table + wide.lane(at)).load() for at in range(indices.lanes)])

    def settle(self, values: Sequence[Value]) -> None:
        """Have these registers computed before anything more is loaded."""

    def pause(self, code: Builder) -> None:
        """Tell the core that it spins."""

    def transpose(self, rows: list[Value]) -> list[Value]:
        """A square matrix, by rounds of zips."""
        size = len(rows)
        zips = [[at // 2 + at % 2 * size + half for at in range(size)] for half in (0, size // 2)]
        for _ in range(size.bit_length() - 1):
            pairs = zip(rows[: size // 2], rows[size // 2 :])
            rows = [a.shuffle(picks, b) for a, b in pairs for picks in zips]
        return rows
