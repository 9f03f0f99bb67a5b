"""An integer matrix product on a small core: inner products of patches with rows of weights.

Pixels are the outer loop, so a result can lie over its source. The weights are one stream of bytes.
All sizes are Loaded, so the code depends on little but the types and the epilogue.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.cker.arithmetic.products import IntegerArithmetic
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel, start_within
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import I16, I32, Index, Pointer, Value, concatenate, offset_of
from qrt.compiler.kernels.elementwise import write_registers
from qrt.compiler.kernels.inner_microkernel import InnerMicrokernel
from qrt.compiler.kernels.patches import PatchCopier
from qrt.compiler.kernels.products import Accumulation, ChannelTable, dot_for
from qrt.compiler.memory.views import View, ceil_div, dense_strides
from qrt.compiler.targets.inner_product import InnerProduct

if TYPE_CHECKING:
    from qrt.compiler.kernels.matmul import Matmul

_MOST_REPEATED_BYTES = 512  # of weights. Code for a narrower last block takes about as many.
_MOST_REPEATED_PIXELS = 1 / 3  # as a share. With more, tiles of one pixel are quicker.
_ANY_SCRATCH_BYTES = 512  # Interleaved inputs may always take so many.
_INT16_PATCHES = 2  # that a convolution's scratch may always hold, as CMSIS-NN's does


class _Blocks(NamedTuple):
    """Tiles of `size` channels that cover a range of them. The last steps back."""

    first: int
    stop: int
    size: int

    def channels(self) -> np.ndarray:
        """[block, channel]"""
        starts = np.minimum(np.arange(self.first, self.stop, self.size), self.stop - self.size)
        return starts[:, None] + np.arange(self.size)

    def start(self, block: Index, is_general: bool) -> Index:
        count, channel = self.stop - self.first, block * self.size
        if is_general or count % self.size:
            channel = start_within(channel, self.size, Loaded(count))
        return channel + Loaded(self.first) if self.first else channel


def _suits(product: InnerProduct, op: Matmul) -> bool:
    """Whether the results fill its tiles, and its scratch is small beside the layer's tensors."""
    *_, width, channels = op.shape
    if channels < product.least_channels:
        return False
    if product.pixels == 1:
        return -channels % product.least_channels * op.terms <= _MOST_REPEATED_BYTES
    if -width % product.pixels >= width * _MOST_REPEATED_PIXELS:
        return False
    tensor_bytes = op.source.buffer.nbytes + op.destinations[0].buffer.nbytes
    allowed, patch_bytes = max(tensor_bytes // 2, _ANY_SCRATCH_BYTES), op.terms * I16.itemsize
    if len(op.runs) == 1:
        return product.pixels * patch_bytes <= allowed
    further, copy_bytes = product.pixels - _INT16_PATCHES, op.terms * op.source.dtype.itemsize
    return further <= 0 or further * patch_bytes + copy_bytes <= allowed


def _in_one_row(op: Matmul) -> Matmul:
    """Its results as one row of pixels for each image, if they allow it. The source stays."""
    *batch, height, width, channels = op.shape
    merged = op.reshaped((*batch, 1, height * width, channels))
    return replace(op, expression=merged[0], destinations=merged[1]) if merged else op


def _with_loaded_views(k: Kernel, op: Matmul) -> Matmul:
    def loaded(view: View) -> View:
        if view.is_live:
            return view
        return replace(k.with_loaded_sizes(view), offset=Loaded(view.offset))

    return replace(
        op,
        source=loaded(op.source),
        expression=expressions.substitute(op.expression, loaded) or op.expression,
        destinations=[loaded(to) if isinstance(to, View) else to for to in op.destinations],
    )


class InnerProductEmitter:
    """For each tile of pixels, it prepares their inputs once and then takes all the channels."""

    def __init__(self, k: Kernel, op: Matmul) -> None:
        assert isinstance(op.arithmetic, IntegerArithmetic)
        self.k, self.arithmetic = k, op.arithmetic
        op = op.on_interiors()
        is_scattered = op.is_padded or len(op.runs) > 1
        op = op if is_scattered else op.in_longest_rows()
        self._gather_constants(op)

        flat = _in_one_row(op)
        self.product = product = self._quickest_product(flat)
        # A tile of several pixels goes on in the next row, which costs a division for each.
        self.op = _with_loaded_views(k, flat if product.pixels > 1 else op)
        self.microkernel = InnerMicrokernel.of(product, self.weights, self.op.shape[-1])

        self.corrections = k.scratch(I32, product.pixels) if self.excess else None
        self.interleaved = self.microkernel.interleaved_scratch(k) if product.pixels > 1 else None
        fill = self.arithmetic.input_zero_point
        self.copier = PatchCopier(k, op, product, fill) if is_scattered else None

    def _gather_constants(self, op: Matmul) -> None:
        """The weights and the per-channel numbers are listed matrix by matrix."""
        dot = dot_for(self.k.isa, op.source.dtype)
        matrices = op.weights.without_repeats().shape[:-2]
        self.channels, self.excess = op.shape[-1], op.excess(dot)
        strides = dense_strides(matrices)
        self.matrix_strides = [0 if size == 1 else n for size, n in zip(matrices, strides)]

        def by_channel(view: View, *inner: int) -> np.ndarray:
            shape = (*matrices, self.channels, *inner)
            return np.broadcast_to(view.without_repeats().values(), shape).reshape(-1, *inner)

        weights, bias = by_channel(op.weights, op.terms), by_channel(op.bias) if op.bias else None
        self.accumulation = Accumulation.of(
            self.arithmetic, op.source, dot, weights, bias, terms=op.terms, prefers_size=True
        )
        self.weights = weights.astype(I16) - (self.arithmetic.weight_zero_point + self.excess)

    def _quickest_product(self, op: Matmul) -> InnerProduct:
        """An instruction set's last one serves every layer."""
        largest_sum = self.accumulation.largest_sum()
        return next(
            product
            for product in self.k.isa.inner_products(op.source.dtype.itemsize)
            if _suits(product, op) and product.is_exact(self.weights, largest_sum)
        )

    def _blocks(self) -> list[_Blocks]:
        """A narrower one finishes the channels, where stepping back would repeat many weights."""
        channels, least = self.channels, self.product.least_channels
        size = min(self.product.channels, channels // least * least)
        rest = ceil_div(channels % size, least) * least
        if rest and (size - rest) * self.op.terms > _MOST_REPEATED_BYTES:
            whole = _Blocks(0, channels // size * size, size)
            return [whole, _Blocks(channels - rest, channels, rest)]
        return [_Blocks(0, channels, size)]

    def emit(self) -> None:
        k, pixels = self.k, self.product.pixels
        *outer, width, _ = self.op.shape
        cycles = width * self.channels * self.op.terms
        with self.accumulation.with_shortcut(k, self.op) as accumulation:
            for row in k.share(*outer, cycles=cycles):
                for x in k.cover(width, pixels) if pixels > 1 else k.range(0, width):
                    inputs = self._inputs([*row, x])
                    for blocks in self._blocks():
                        self._emit_blocks(accumulation, [*row, x], blocks, inputs)

    def _inputs(self, corner: Sequence[Index]) -> Pointer:
        """The patch of a tile's pixel, or those of its pixels interleaved."""
        *batch, y, first = corner
        for pixel in self.k.range(0, self.product.pixels):
            patch = self._patch(batch, y, first + pixel)
            if self.corrections:
                total = self.microkernel.total(self.k, patch)
                (self.corrections + pixel).store(total * Loaded(self.excess))
            if self.interleaved:
                self.microkernel.interleave(self.k, patch, self.interleaved, pixel)
        return self.interleaved or patch

    def _patch(self, batch: Sequence[Index], y: Index, x: Index) -> Pointer:
        height, width = self.op.source.shape[-2:]
        if self.op.shape[-3] != height:  # The results are in one row.
            y, x = divmod(x, width)
        first_tap = self.k.at(self.op.source, (*batch, y, x))
        return self.copier.copy(first_tap, y, x) if self.copier else first_tap

    def _emit_blocks(
        self, accumulation: Accumulation, corner: Sequence[Index], blocks: _Blocks, inputs: Pointer
    ) -> None:
        k, lanes, own = self.k, self.k.isa.lanes, blocks.channels()
        matrix_starts = np.arange(0, len(self.weights), self.channels)
        channels = np.add.outer(matrix_starts, own).reshape(-1, blocks.size)
        registers = ceil_div(blocks.size, lanes)
        by_register = channels.take(range(registers * lanes), axis=1, mode="clip")
        packed = self.microkernel.pack(self.weights[channels])
        strides = [*(n and Loaded(n * len(own)) for n in self.matrix_strides), 1]
        for block in k.range(0, Loaded(len(own))):
            number = offset_of([*corner[:-2], block], strides)
            table = ChannelTable(k, by_register.reshape(-1, registers, lanes), number)
            weights = k.table(packed) + number * Loaded(packed.shape[1])
            initial = self._initial_sums(table, channels)
            sums = self.microkernel.accumulate(k, initial, inputs, weights)
            channel = blocks.start(block, self.microkernel.is_general)
            self._finish(accumulation, table, Tile(k, [*corner, channel]), sums)

    def _initial_sums(self, table: ChannelTable, channels: np.ndarray) -> list[Value]:
        """By pixel, then by channel."""
        size, pixels = channels.shape[1], self.product.pixels
        initial = [self.k.constant(0, I32)] * size
        if self.accumulation.initial.any():
            first = table.place(self.accumulation.initial[channels])
            initial = [(first + at).load() for at in range(size)]
        if not self.corrections:
            return initial * pixels
        terms = [(self.corrections + pixel).load() for pixel in range(pixels)]
        return [value + term for term in terms for value in initial]

    def _finish(
        self, accumulation: Accumulation, table: ChannelTable, tile: Tile, sums: Sequence[Value]
    ) -> None:
        """Where there are vectors, a pixel's sums move into their lanes."""
        lanes, size = self.k.isa.lanes, len(sums) // self.product.pixels
        registers, pieces = [], []
        for pixel in range(self.product.pixels):
            for first in range(0, size, lanes):
                own = sums[pixel * size :][first : min(first + lanes, size)]
                registers.append(concatenate([*own, *[own[-1]] * (lanes - len(own))]))
                pieces.append([Piece(0, len(own), (0, pixel, first))])
        results = accumulation.finish_tile(table, registers)
        narrow = functools.partial(accumulation.narrow, self.k)
        write_registers(tile, self.op, zip(results, pieces), narrow)
