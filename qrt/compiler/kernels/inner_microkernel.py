"""The loops through the depth of a product on a small core, and the order of their weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import I8, I16, I32, I64, Index, Pointer, Value
from qrt.compiler.kernels.matmul_tiles import INT16_TERMS
from qrt.compiler.targets.inner_product import InnerProduct, signed

_LARGEST_INT16 = 2**15  # in magnitude
_USUAL_MULTIPLE = 8  # of the depths that networks are designed with


class _Loop(NamedTuple):
    start: int  # its first term
    terms: int  # of each turn
    turns: int


@dataclass(frozen=True)
class InnerMicrokernel:
    """It takes the head, which is the terms that fill no turn of its loop, and then whole turns.

    Zero weights fill up the last step. Code for a usual layer has its head unrolled. Odd sizes, as
    pruning leaves them, are too many for that: their code is general, and loops through the head.
    """

    product: InnerProduct
    terms: int
    may_overflow: bool  # whether int16 inputs could take a sum past 32 bits
    is_general: bool = False

    @classmethod
    def of(cls, product: InnerProduct, weights: np.ndarray, channels: int) -> InnerMicrokernel:
        """For weights of [channel, term]. `channels` is Loaded if layers may share the code."""
        largest_sum = int(np.abs(weights).sum(1, dtype=I64).max()) * _LARGEST_INT16
        usual = cls(product, weights.shape[1], product.input_bytes > 1 and largest_sum >= 2**31)
        is_odd = usual.depth % _USUAL_MULTIPLE > 0 or channels % product.channels > 0
        return replace(usual, is_general=is_odd and isinstance(channels, Loaded))

    @property
    def depth(self) -> int:
        """With padding, so that one step takes the terms that fill none of the longest."""
        rest = self.terms % self.product.steps[0]
        return self.terms - rest + min(n for n in (0, *self.product.steps) if n >= rest)

    @property
    def _head(self) -> int:
        return self.depth % self.product.turn

    def _steps(self, terms: int) -> Iterator[tuple[int, int]]:
        """Where each step through so many terms starts, and its length."""
        start = 0
        while start < terms:
            length = next(n for n in self.product.steps if start + n <= terms)
            yield start, length
            start += length

    @property
    def _loops(self) -> tuple[_Loop, _Loop]:
        """Through the head, and through the whole turns."""
        head, turn, step = self._head, self.product.turn, self.product.steps[-1]
        if self.is_general and step < turn:
            return _Loop(0, step, head // step), _Loop(Loaded(head), turn, self.depth // turn)
        return _Loop(0, head, 1), _Loop(head, turn, self.depth // turn)

    def _through(self, k: Kernel, loop: _Loop, carry: list[Value] | None = None) -> Iterator[Index]:
        """The first term of each turn."""
        turns: Index = Loaded(loop.turns)
        guard: AbstractContextManager[None] = nullcontext()
        if self.is_general and loop.terms:
            turns = k.constant(turns, k.index_type)
            guard = k.when(turns > 0, carry)
        with guard:
            for turn in k.range(0, turns, 1, carry):
                yield turn * loop.terms + loop.start

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """From [block, channel, term] to a row of bytes for each block."""
        padded = np.pad(weights.astype(I8), [(0, 0), (0, 0), (0, self.depth - self.terms)])
        arranged = (
            self.product.arrange(padded[..., start + turn * terms + at :][..., :length])
            for start, terms, turns in self._loops
            for turn in range(turns)
            for at, length in self._steps(terms)
        )
        return np.concatenate([step.reshape(len(weights), -1) for step in arranged], axis=1)

    def interleaved_scratch(self, k: Kernel) -> Pointer:
        return k.scratch(I16, Loaded(self.product.pixels * self.depth))

    def interleave(self, k: Kernel, patch: Pointer, scratch: Pointer, pixel: Index) -> None:
        """Store one pixel's inputs between those of the tile's others, pair by pair."""
        pixels, own = self.product.pixels, scratch + pixel * 2
        for loop in self._loops:
            for first in self._through(k, loop):
                source, target = patch + first, (own + first * pixels).aligned(I32.itemsize)
                for at, _ in self._steps(loop.terms):
                    self.product.interleave(source + at, target + at * pixels)

    def total(self, k: Kernel, patch: Pointer) -> Value:
        """Of a patch's bytes."""
        turn = self.product.turn
        total, rest = [k.constant(0, I32)], Loaded(self.terms % turn)
        for at in k.range(0, rest, 1, total):
            total[0] += signed((patch + at).load()).astype(I32)
        for number in k.range(0, Loaded(self.terms // turn), 1, total):
            terms = signed((patch + rest + number * turn).load(turn)).astype(I32)
            total[0] += k.call(f"llvm.vector.reduce.add.{terms.suffix}", total[0], terms)
        return total[0]

    def accumulate(
        self, k: Kernel, initial: list[Value], inputs: Pointer, weights: Pointer
    ) -> list[Value]:
        """The sums are listed by pixel, then by channel.

        If they may overflow, they move to 64 bits chunk by chunk.
        """
        pixels, (head, rest) = self.product.pixels, self._loops
        channels = len(initial) // pixels

        def add(sums: list[Value], first: Index, terms: int) -> None:
            x, factors = inputs + first * pixels, (weights + first * channels).aligned(I32.itemsize)
            for at, length in self._steps(terms):
                self.product.accumulate(sums, x + at * pixels, factors + at * channels, length)

        sums = self.product.joined(initial.copy())
        for loop in [head] if self.may_overflow else [head, rest]:
            for first in self._through(k, loop, sums):
                add(sums, first, loop.terms)
        if not self.may_overflow:
            return self.product.apart(sums)
        totals, chunk = [total.astype(I64) for total in sums], INT16_TERMS // rest.terms
        turns = k.constant(Loaded(rest.turns), k.index_type)
        for first in k.range(0, turns, chunk, totals):
            parts = [k.constant(0, I32)] * len(totals)
            for turn in k.range(first, turns.minimum(first + chunk), 1, parts):
                add(parts, turn * rest.terms + rest.start, rest.terms)
            totals[:] = [total + part.astype(I64) for total, part in zip(totals, parts)]
        return totals
