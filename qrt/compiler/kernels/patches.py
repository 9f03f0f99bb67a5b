"""Copying a convolution's patch into one run of scratch, with its padding."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import I32, Index, Pointer, Value, next_power_of_two
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets.inner_product import InnerProduct
from qrt.compiler.targets.portable import sign_offset

if TYPE_CHECKING:
    from qrt.compiler.kernels.matmul import Matmul, Taps


class PatchCopier:
    """It copies in pieces of one size. What a run's last piece spills over is written again."""

    def __init__(self, k: Kernel, op: Matmul, product: InnerProduct, fill: int) -> None:
        self.k, self.is_padded, (self.down, self.across) = k, op.is_padded, op.window
        stored, self.terms = op.source.buffer.dtype, op.terms
        self.tap_terms = self.terms // (self.down.number * self.across.number)
        self.taps_adjoin = self.across.dilation * self.across.pitch == self.tap_terms
        taps_per_run = self.across.number if self.taps_adjoin else 1
        run_bytes = taps_per_run * self.tap_terms * stored.itemsize
        piece_bytes = min(next_power_of_two(max(run_bytes, I32.itemsize)), product.copy_bytes)
        self.piece, self.has_one_piece = piece_bytes // stored.itemsize, run_bytes <= piece_bytes
        self.patch = k.scratch(stored, Loaded(self.terms + self.piece))

        padding = np.full(self.piece, fill + sign_offset(op.source.dtype, stored), stored)
        padding = padding.view(I32 if product.copies_words else stored)
        self.unit, self.units = padding.dtype, padding.size  # that a piece is loaded as
        self.fill = Loaded(padding[0])

    def copy(self, first_tap: Pointer, y: Index, x: Index) -> Pointer:
        """That of the output at (y, x), whose first tap may lie outside the images."""
        k, down, across = self.k, self.down, self.across
        if not self.is_padded:
            self._copy_taps(first_tap, (0, Loaded(down.number)), (0, Loaded(across.number)))
            return self.patch
        rows, columns = self._inside(down, y), self._inside(across, x)
        taps_inside = (rows[1] - rows[0]).maximum(0) * (columns[1] - columns[0])
        with k.when(taps_inside < Loaded(down.number * across.number)):
            for piece in k.range(0, self._loaded(ceil_div(self.terms, self.piece))):
                self._fill_piece(self.patch + piece * self.piece)
        with k.when(taps_inside > 0):
            self._copy_taps(first_tap, rows, columns)
        return self.patch

    def _loaded(self, number: int) -> Value:
        return self.k.constant(Loaded(number), self.k.index_type)

    def _inside(self, taps: Taps, output: Index) -> tuple[Value, Value]:
        """The range of the taps that lie inside the images."""
        before = self._loaded(taps.padding) - self._loaded(taps.stride) * output
        first, end = before.maximum(0), before + Loaded(taps.size)
        if taps.dilation > 1:
            dilation = self._loaded(taps.dilation)
            first, end = ((n + dilation - 1) / dilation for n in (first, end))
        return first, end.minimum(Loaded(taps.number))

    def _copy_taps(
        self, first_tap: Pointer, rows: tuple[Index, Index], columns: tuple[Index, Index]
    ) -> None:
        k, down, across, tap = self.k, self.down, self.across, self._loaded(self.tap_terms)
        left, right = columns
        length = tap * (right - left) if self.taps_adjoin else tap
        pitch = tap if self.taps_adjoin else self._loaded(across.dilation * across.pitch)
        for row in k.range(*rows):
            source = first_tap + row * Loaded(down.dilation * down.pitch)
            target = self.patch + row * Loaded(across.number * self.tap_terms)
            for column in [left] if self.taps_adjoin else k.range(left, right):
                self._copy_run(source + pitch * column, target + tap * column, length)

    def _copy_run(self, source: Pointer, target: Pointer, length: Value) -> None:
        pieces = 1 if self.has_one_piece else divmod(length + (self.piece - 1), self.piece)[0]
        for piece in self.k.range(0, pieces):
            at = piece * self.piece
            (target + at).store((source + at).view(self.unit).load(self.units))
        if self.is_padded:  # Padding may follow, over which the last piece has spilled.
            self._fill_piece(target + length)

    def _fill_piece(self, target: Pointer) -> None:
        target.store(self.k.constant(self.fill, self.unit, self.units))
