"""The loops through the depth of a product on a small core, and the order of their weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import I8, I16, I32, I64, Index, Pointer, Value
from qrt.compiler.kernels.matmul_tiles import INT16_TERMS
from qrt.compiler.targets.inner_product import InnerProduct, signed

_LARGEST_INT16 = 2**15  # in magnitude


@dataclass(frozen=True)
class InnerMicrokernel:
    """It takes the terms that fill no turn of its loop first, and then the whole turns.

    So the code depends only on that remainder. Zero weights fill up the last step.
    """

    product: InnerProduct
    terms: int
    may_overflow: bool  # whether int16 inputs could take a sum past 32 bits

    @classmethod
    def of(cls, product: InnerProduct, weights: np.ndarray) -> InnerMicrokernel:
        """For weights of [channel, term]."""
        largest_sum = int(np.abs(weights).sum(1, dtype=I64).max()) * _LARGEST_INT16
        return cls(product, weights.shape[1], product.input_bytes > 1 and largest_sum >= 2**31)

    @property
    def depth(self) -> int:
        """With padding, so that one step takes the terms that fill none of the longest."""
        rest = self.terms % self.product.steps[0]
        return self.terms - rest + min(n for n in (0, *self.product.steps) if n >= rest)

    @property
    def _turns(self) -> int:
        return Loaded(self.depth // self.product.turn)

    @property
    def _head(self) -> int:
        return self.depth % self.product.turn

    def _steps(self, start: int, terms: int) -> Iterator[tuple[int, int]]:
        """Where each step through so many terms starts, and its length."""
        stop = start + terms
        while start < stop:
            length = next(n for n in self.product.steps if start + n <= stop)
            yield start, length
            start += length

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """From [block, channel, term] to a row of bytes for each block."""
        padded = np.pad(weights.astype(I8), [(0, 0), (0, 0), (0, self.depth - self.terms)])
        steps = [*self._steps(0, self._head), *self._steps(self._head, self.depth - self._head)]
        arranged = (self.product.arrange(padded[..., at : at + length]) for at, length in steps)
        return np.concatenate([step.reshape(len(weights), -1) for step in arranged], axis=1)

    def interleaved_scratch(self, k: Kernel) -> Pointer:
        return k.scratch(I16, Loaded(self.product.pixels * self.depth))

    def interleave(self, k: Kernel, patch: Pointer, scratch: Pointer, pixel: Index) -> None:
        """Store one pixel's inputs between those of the tile's others, pair by pair."""
        pixels, turn = self.product.pixels, self.product.turn
        own = scratch + pixel * 2

        def stretch(number: Index, start: int, terms: int) -> None:
            source, target = patch + number * turn, own + number * (turn * pixels)
            for at, _ in self._steps(start, terms):
                self.product.interleave(source + at, (target + at * pixels).aligned(I32.itemsize))

        stretch(0, 0, self._head)
        for number in k.range(0, self._turns):
            stretch(number, self._head, turn)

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
        pixels, turn = self.product.pixels, self.product.turn
        channels = len(initial) // pixels

        def stretch(sums: list[Value], number: Index, start: int, terms: int) -> None:
            x = inputs + number * (turn * pixels)
            factors = (weights + number * (turn * channels)).aligned(I32.itemsize)
            for at, length in self._steps(start, terms):
                self.product.accumulate(sums, x + at * pixels, factors + at * channels, length)

        def through_turns(sums: list[Value], first: Index, stop: Index) -> list[Value]:
            for number in k.range(first, stop, 1, sums):
                stretch(sums, number, self._head, turn)
            return sums

        sums = self.product.joined(initial.copy())
        stretch(sums, 0, 0, self._head)
        if not self.may_overflow:
            return self.product.apart(through_turns(sums, 0, self._turns))
        totals, chunk = [total.astype(I64) for total in sums], INT16_TERMS // turn
        turns = k.constant(self._turns, k.index_type)
        for first in k.range(0, turns, chunk, totals):
            zeros = [k.constant(0, I32)] * len(totals)
            parts = through_turns(zeros, first, turns.minimum(first + chunk))
            totals[:] = [total + part.astype(I64) for total, part in zip(totals, parts)]
        return totals
