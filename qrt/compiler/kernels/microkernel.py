"""The matrix microkernel: a tile's reduction loop, with its accumulators in registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I32, I64, Index, Pointer, Value, concatenate
from qrt.compiler.kernels.matmul_tiles import TileShape, Walk
from qrt.compiler.kernels.packing import WeightLayout
from qrt.compiler.kernels.prefetch import Prefetch
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot, in_groups, with_sign
from qrt.graph.extents import capacity


class Panels(NamedTuple):
    """Where a tile's weights are. Strides count elements."""

    first: Pointer
    panel_stride: int
    dot_stride: int


class _Input(NamedTuple):
    places: tuple[Pointer, ...]  # where each of its pixels' inputs are loaded from
    element: int  # which dot product of that load it is


@dataclass(frozen=True)
class Microkernel:
    """Each dot product broadcasts a pixel's inputs against one register of each panel."""

    isa: Isa
    dot: Dot
    tile: TileShape
    walk: Walk
    offset: int = 0  # taken from each weight before the dot product sees it
    narrow_type: np.dtype | None = None  # of weights that stay so until they are loaded

    @property
    def block(self) -> int:
        """The channels of a tile."""
        return self.tile.registers * self.isa.lanes

    def layout(self, channels: int, runs: int, run: int) -> WeightLayout:
        widens_on_load = self.narrow_type is not None
        return WeightLayout(
            channels=channels,
            lanes=self.isa.lanes,
            terms=self.dot.depth,
            halves=self.dot.halves,
            runs=runs,
            run=run,
            dots=self.walk.dots,
            runs_interleave=self.tile.shared_rows > 1,
            dtype=self.dot.weight_type if self.narrow_type is None else self.narrow_type,
            offset=0 if widens_on_load else self.offset,
            padding=self.offset if widens_on_load else 0,
            only_block=self.block if self.isa.prefers_size else 0,
            half=self.dot.half,
        )

    def panels(self, packed: Pointer, layout: WeightLayout, channel: Index) -> Panels:
        """Those of the tile that starts at `channel`."""
        _, dots, width = layout.shape
        first = layout.first_panel(channel, self.tile.registers)
        return Panels(packed + first * (dots * width), dots * width, width)

    def channels_by_block(self, channels: int) -> np.ndarray:
        """[block, register, lane]: the channel that each accumulator's lanes hold."""
        starts = np.minimum(np.arange(0, channels, self.block), max(channels - self.block, 0))
        numbers = np.minimum(starts[:, None] + np.arange(self.block), channels - 1)
        return numbers.reshape(len(starts), self.tile.registers, self.isa.lanes)

    def blocks_per_part(self, layout: WeightLayout, pixels: int, threads: int) -> int:
        """Channels are split into parts, each of which goes through all the pixels.

        A part's weights must stay in cache. Where the weights outweigh the pixels, threads should
        share out the weights too.
        """
        channels, (_, dots, width) = capacity(layout.channels), layout.shape
        blocks = ceil_div(channels, self.block)
        size = blocks * self.tile.registers * dots * width * layout.dtype.itemsize
        parts = ceil_div(size, self.isa.weight_cache_bytes)
        if channels > pixels:
            parts = ceil_div(parts, threads) * threads
        return ceil_div(blocks, parts)

    def accumulate(
        self,
        k: Kernel,
        initial: list[Value],
        patches: Sequence[Pointer],
        weights: Panels,
        prefetches: Sequence[Prefetch] = (),
    ) -> list[Value]:
        """The accumulators are listed by patch, then by register.

        int16 inputs could overflow a long sum, so it moves to 64 bits chunk by chunk. A sum in
        float16 moves to float32 in the same way.
        """
        for prefetch in prefetches:
            if prefetch.is_short:
                prefetch.emit(k, 0, 1)
        prefetches = [prefetch for prefetch in prefetches if not prefetch.is_short]
        iterations, is_float16 = self.walk.iterations, self.dot.half is Half.FLOAT16
        k.half = k.half or self.dot.half
        if self.walk.chunks == 1 and not is_float16:
            return self._reduce(k, initial, patches, weights, 0, iterations, prefetches)
        count = iterations // self.walk.chunks
        totals = [value if is_float16 else value.astype(I64) for value in initial]
        widen = k.isa.add_float16s if is_float16 else lambda x: x.astype(I64)
        for first in k.range(0, iterations, count, totals):
            zeros = [k.constant(0, self.dot.accumulator_type, k.isa.lanes)] * len(totals)
            parts = self._reduce(k, zeros, patches, weights, first, count, prefetches)
            totals[:] = [total + widen(part) for total, part in zip(totals, parts)]
        return totals

    def _reduce(
        self,
        k: Kernel,
        initial: list[Value],
        patches: Sequence[Pointer],
        weights: Panels,
        first: Index,
        count: int,
        prefetches: Sequence[Prefetch],
    ) -> list[Value]:
        """`count` iterations of the walk. An input that several pixels need is loaded once."""
        walk, sums = self.walk, self._joined(initial)
        kept = len(sums)
        sums += [k.constant(0, sums[0].dtype, sums[0].lanes)] * (kept * (self._chains - 1))
        offsets = None if walk.is_even else k.table_for(walk, lambda: walk.offsets)
        for iteration in [first] if count == 1 else k.range(first, first + count, 1, sums):
            inputs = moved(
                patches, (offsets + iteration).load() if offsets else iteration * walk.spacing
            )
            for prefetch in prefetches:
                prefetch.emit(k, iteration, capacity(walk.iterations))
            row = weights.first + iteration * (len(walk.deltas) * weights.dot_stride)
            self._add_products(sums, inputs, weights._replace(first=row))
        totals = [functools.reduce(operator.add, sums[at::kept]) for at in range(kept)]
        return self._apart(totals)[: len(initial)]

    @property
    def _chains(self) -> int:
        """A tile of too few sums would wait for each, so an iteration's dots have their own."""
        tile, costs = self.tile, self.isa.costs
        waits = 2 * tile.accumulators * self.dot.cycles(costs) <= costs.dot_latency
        is_one_pixel = tile.height * tile.width == self.dot.pixels == 1
        return len(self.walk.deltas) if waits and is_one_pixel else 1

    def _joined(self, sums: Sequence[Value]) -> list[Value]:
        """From sums by pixel and then by register, to those that the loop keeps."""
        return self.dot.joined(sums, self.tile.registers)

    def _apart(self, sums: Sequence[Value]) -> list[Value]:
        return self.dot.apart(sums, self.tile.registers)

    def _add_products(self, sums: list[Value], inputs: Sequence[Pointer], weights: Panels) -> None:
        """Those of one iteration."""
        load_weights, loaded = functools.cache(self._load_weights), dict[Pointer, Value]()
        for (places, element), uses in self._products(inputs, weights).items():
            x = self._inputs(places, element, loaded)
            for at, factor in uses:
                sums[at] = self.dot.accumulate(sums[at], x, load_weights(factor))
            if self.tile.is_tight:  # LLVM would load early, and spill a sum to make room.
                self.isa.settle([part for at, _ in uses for part in sums[at].split(self.isa.lanes)])

    def _products(
        self, inputs: Sequence[Pointer], weights: Panels
    ) -> dict[_Input, list[tuple[int, Pointer]]]:
        """For each of an iteration's inputs, its sums and the weights that it meets."""
        products: dict[_Input, list[tuple[int, Pointer]]] = {}
        registers, groups = self.tile.registers, self.dot.together(inputs)
        for number, delta in enumerate(self.walk.deltas):
            start = weights.first + number * weights.dot_stride
            factors = [start + panel * weights.panel_stride for panel in range(registers)]
            element = number % self._dots_per_load
            for at, group in enumerate(groups):
                places = tuple(place + (delta - element * self.dot.depth) for place in group)
                uses = enumerate(factors, (number % self._chains + at) * registers)
                products.setdefault(_Input(places, element), []).extend(uses)
        return products

    def _inputs(
        self, places: Sequence[Pointer], element: int, loaded: dict[Pointer, Value]
    ) -> Value:
        """Those of one dot product. `loaded` keeps the registers that serve several."""
        if not self.dot.by_element:
            return self._broadcast(*places)
        for place in places:  # Unless it is pinned, LLVM broadcasts early, or loads each apart.
            loaded[place] = self.isa.pinned(loaded.get(place) or self._load_inputs(place))
        return self.dot.broadcast(concatenate([loaded[x] for x in places]), element, self.isa.lanes)

    @property
    def _dots_per_load(self) -> int:
        """An iteration's inputs adjoin, unless they are those of several rows."""
        adjoin = self.tile.shared_rows == 1
        return len(self.walk.deltas) if self.dot.by_element and adjoin else 1

    def _load_weights(self, pointer: Pointer) -> Value:
        weights = pointer.load(self.isa.lanes * self.dot.depth)
        if self.narrow_type is None:
            return weights
        return weights.astype(self.dot.weight_type) - self.offset

    def _load_inputs(self, pointer: Pointer) -> Value:
        """A register to take them from by element, or half of one if that holds enough."""
        half = self.isa.vector_bytes // 2
        size = half if self._dots_per_load * self.dot.input_bytes <= half else 2 * half
        return with_sign(pointer.load(size // pointer.dtype.itemsize), self.dot.input_type)

    def _broadcast(self, pointer: Pointer) -> Value:
        terms = pointer if self.dot.depth == 1 else pointer.view(I32)
        inputs = terms.load().splat(self.isa.lanes).view(pointer.dtype)
        return with_sign(inputs, self.dot.input_type)


class PairedMicrokernel(Microkernel):
    """Where the last register of channels is half empty, two pixels share it.

    A blend of their inputs then takes the place of a dot product. The loop keeps each pair's sums
    as the first pixel's whole registers, the second's, and the shared one.
    """

    def _joined(self, sums: Sequence[Value]) -> list[Value]:
        pixels, half = in_groups(sums, self.tile.registers), self.isa.lanes // 2
        return [
            total
            for (*a, last_a), (*b, last_b) in in_groups(pixels, 2)
            for total in (*a, *b, concatenate([last_a.slice(0, half), last_b.slice(0, half)]))
        ]

    def _apart(self, sums: Sequence[Value]) -> list[Value]:
        whole, lanes = self.tile.registers - 1, self.isa.lanes
        return [
            total
            for *own, shared in in_groups(sums, 2 * whole + 1)
            for total in (*own[:whole], shared, *own[whole:], shared.slice(lanes // 2, lanes))
        ]

    def _add_products(self, sums: list[Value], inputs: Sequence[Pointer], weights: Panels) -> None:
        size, per_pair = self.isa.lanes * self.dot.depth, 2 * self.tile.registers - 1
        twice, blend = [*range(size // 2)] * 2, [*range(size // 2), *range(3 * size // 2, 2 * size)]
        for number, delta in enumerate(self.walk.deltas):
            start = weights.first + number * weights.dot_stride
            panels = (start + at * weights.panel_stride for at in range(self.tile.registers))
            *whole, last = map(self._load_weights, panels)
            factors = [*whole, *whole, last.shuffle(twice)]
            for pair, places in enumerate(in_groups(inputs, 2)):
                a, b = (self._broadcast(place + delta) for place in places)
                terms = [*[a] * len(whole), *[b] * len(whole), a.shuffle(blend, b)]
                own = slice(pair * per_pair, (pair + 1) * per_pair)
                sums[own] = map(self.dot.accumulate, sums[own], terms, factors)
                self.isa.settle(sums[own])


def moved(pointers: Sequence[Pointer], by: Index) -> list[Pointer]:
    """Pointers that share a base, moved with one addition."""
    first = pointers[0] + by
    shift = first.offset - pointers[0].offset
    code, base, dtype, alignment = first.code, first.base, first.dtype, first.alignment
    return [Pointer(code, base, dtype, x.offset + shift, alignment) for x in pointers]
