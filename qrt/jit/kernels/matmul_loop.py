"""A tile's inner loop, and the layout of the weights that it reads."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from qrt.jit.ir.builder import I32, I64, Index, Pointer, Value
from qrt.jit.ir.kernel import Kernel, ceil_div
from qrt.jit.kernels.matmul_tiles import TileShape, Walk
from qrt.jit.targets.portable import Dot, with_sign


@dataclass(frozen=True)
class InnerLoop:
    """Sums stay in registers while each step broadcasts inputs against one row of weights."""

    k: Kernel
    dot: Dot
    tile: TileShape
    walk: Walk
    offset: int = 0  # taken from each weight before the dot sees it
    byte_type: np.dtype | None = None  # of weights that stay bytes until they are loaded

    @property
    def packed_type(self) -> np.dtype:
        return self.dot.weight_type if self.byte_type is None else self.byte_type

    @property
    def block(self) -> int:
        """The channels of a tile."""
        return self.tile.registers * self.k.isa.lanes

    @property
    def block_size(self) -> int:
        """The packed weights of a tile."""
        return self.block * len(self.walk.entries)

    def columns(self, channels: int) -> np.ndarray:
        """The channel in each lane of each block."""
        starts = np.minimum(np.arange(0, channels, self.block), max(channels - self.block, 0))
        return np.minimum(starts[:, None] + np.arange(self.block), channels - 1)

    def pack(self, weights: np.ndarray, columns: np.ndarray) -> Pointer:
        """[channel, patch] as [block, step, channel, depth], which a tile reads in order."""
        dtype, entries = self.packed_type, self.walk.entries
        rows = weights.take(columns.ravel(), axis=0).astype(dtype, copy=False)
        idle = self.offset  # the packed weight that the dot sees as zero
        if self.byte_type is None:
            rows -= np.array(self.offset).astype(dtype)
            idle = 0
        if not np.array_equal(entries, np.arange(weights.shape[1])):
            rows = np.pad(rows, ((0, 0), (0, 1)), constant_values=idle).take(entries, axis=1)
        words = rows.view(f"u{dtype.itemsize * self.dot.depth}")
        by_step = words.reshape(-1, self.block, self.walk.steps).swapaxes(1, 2)
        return self.k.table(by_step.copy().view(dtype))

    def blocks_per_part(self, channels: int, pixels: int, matrices: int = 1) -> int:
        """Channels are split where weights would not stay in cache, or outweigh the pixels."""
        blocks, threads = ceil_div(channels, self.block), self.k.threads
        size = matrices * blocks * self.block_size * self.packed_type.itemsize
        parts = ceil_div(size, self.k.isa.weight_cache_bytes)
        if channels > pixels:
            parts = ceil_div(parts, threads) * threads
        return ceil_div(blocks, parts)

    def sum(
        self, starts: list[Value], patches: list[Pointer], weights: Pointer, pitch: int = 0
    ) -> list[Value]:
        """Each patch's registers in turn. Weights that are not packed have a step at each `pitch`.

        int16 inputs could overflow a long sum, so it moves to 64 bits chunk by chunk.
        """
        k, turns = self.k, len(self.walk.offsets)
        count, pitch = turns // self.walk.chunks, pitch or self.block * self.dot.depth
        if count == turns:
            return self._accumulate(starts, patches, weights, pitch, 0, count)
        totals = [start.astype(I64) for start in starts]
        for first in k.range(0, turns, count, totals):
            zeros = [k.constant(0, I32, k.isa.lanes)] * len(totals)
            parts = self._accumulate(zeros, patches, weights, pitch, first, count)
            totals[:] = [total + part.astype(I64) for total, part in zip(totals, parts)]
        return totals

    def _accumulate(
        self,
        starts: list[Value],
        patches: list[Pointer],
        weights: Pointer,
        pitch: int,
        first: Index,
        count: int,
    ) -> list[Value]:
        """`count` turns of the walk. An input that several pixels need is loaded once."""
        k, dot, walk, registers = self.k, self.dot, self.walk, self.tile.registers
        width, sums = k.isa.lanes * dot.depth, starts.copy()
        table = None if walk.is_even else k.table_for(walk, lambda: walk.offsets)
        for turn in k.range(first, first + count, 1, sums) if count > 1 else [first]:
            offset = (table + turn).load() if table else turn * walk.spacing
            rows = weights + turn * (len(walk.deltas) * pitch)
            uses: dict[Pointer, list[tuple[int, Pointer]]] = {}
            pieces, load = moved(patches, offset), functools.cache(self._load_weights)
            for step, delta in enumerate(walk.deltas):
                factors = [rows + (step * pitch + at * width) for at in range(registers)]
                for pixel, piece in enumerate(pieces):
                    uses.setdefault(piece + delta, []).extend(enumerate(factors, pixel * registers))
            for place, products in uses.items():
                inputs = self._broadcast(place)
                for at, factor in products:
                    sums[at] = dot.accumulate(sums[at], inputs, load(factor))
                if self.tile.is_tight:  # LLVM would load early, and spill a sum to make room.
                    k.isa.settle([sums[at] for at, _ in products])
        return sums

    def _load_weights(self, pointer: Pointer) -> Value:
        weights = pointer.load(self.k.isa.lanes * self.dot.depth)
        if self.byte_type is None:
            return weights
        return weights.astype(self.dot.weight_type) - self.offset

    def _broadcast(self, pointer: Pointer) -> Value:
        group = pointer if self.dot.depth == 1 else pointer.view(I32)
        inputs = group.load().splat(self.k.isa.lanes).view(pointer.dtype)
        return with_sign(inputs, self.dot.input_type)


def moved(pointers: list[Pointer], by: Index) -> list[Pointer]:
    """Pointers that share a base, moved with one addition."""
    first = pointers[0] + by
    shift = first.offset - pointers[0].offset
    return [replace(first, offset=pointer.offset + shift) for pointer in pointers]
