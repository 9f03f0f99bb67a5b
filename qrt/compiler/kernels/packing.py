"""Weights in the order in which the matrix microkernel reads them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Foldable, Kernel
from qrt.compiler.ir.scalar import lanes_below
from qrt.compiler.ir.values import I64, Index, Pointer, Value, concatenate, minimum, offset_of
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets.portable import with_sign
from qrt.graph.extents import capacity, is_live, same

MOST_PANELS_PER_TILE = 8


@dataclass(frozen=True)
class WeightLayout:
    """[channel, patch] as [panel, dot, lane, term].

    A panel is one register of channels, and a dot is the `terms` neighbours of a patch that one
    instruction multiplies. A tile reads several panels side by side. So the layout does not depend
    on the tile, and every shape of a model shares one copy of the weights.

    A tile that would overhang the channels steps back. If they do not fill whole panels, more
    panels follow for that tile, which end at the last channel.
    """

    channels: int
    lanes: int
    terms: int
    halves: int  # as `Dot.halves`: with two, it is [panel, dot, half, lane, term]
    runs: int  # the patch is so many runs
    run: int  # of so many elements, each run padded to whole dots
    dots: int  # in all, which may include padding at the end
    runs_interleave: bool  # the first dot of every run comes first, then the second, and so on
    dtype: np.dtype
    offset: int  # taken from each weight
    padding: int  # the packed weight that the dot product sees as zero
    only_block: int = 0  # If not 0, it has only the panels that tiles of so many channels read.
    half: Half | None = None  # what float32 weights are rounded to

    @property
    def first_channels(self) -> np.ndarray:
        """Of each panel."""
        channels, lanes = capacity(self.channels), self.lanes
        if self.only_block and channels % lanes:
            last = max(channels - self.only_block, 0)
            whole = ceil_div(last, self.only_block) * self.only_block
            return np.r_[0:whole:lanes, last:channels:lanes].astype(I64)
        extra = min(channels // lanes, MOST_PANELS_PER_TILE) if channels % lanes else 0
        return np.r_[0:channels:lanes, channels - extra * lanes : channels : lanes].astype(I64)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.first_channels), capacity(self.dots), self.lanes * self.terms

    @property
    def word(self) -> np.dtype:
        """An integer as wide as one channel's dot."""
        return np.dtype(f"i{self.dtype.itemsize * self.terms}")

    def in_halves(self, dot: Value) -> Value:
        """A register of [lane, term], in the order in which it is stored."""
        if self.halves == 1:
            return dot
        order = np.arange(self.lanes * self.terms).reshape(self.lanes, self.halves, -1)
        return dot.view(self.dtype).shuffle(order.swapaxes(0, 1).ravel().tolist())

    def first_panel(self, channel: Index, panels: int) -> Index:
        """Of the tile that starts at `channel` and is `panels` wide."""
        panel, is_off_grid = divmod(channel, self.lanes)
        if not isinstance(is_off_grid, Value) or capacity(self.channels) % self.lanes == 0:
            return panel
        return is_off_grid.differs(0).select(self.shape[0] - panels, panel)

    def dot_number(self, run: Index, dot_of_run: Index) -> Index:
        if self.runs_interleave:
            return dot_of_run * self.runs + run
        return run * ceil_div(self.run, self.terms) + dot_of_run


@dataclass(eq=False)
class Pack(Foldable):
    """[*batch, channel, patch] to [*batch, *layout.shape]."""

    layout: WeightLayout
    source: View
    target: View

    @classmethod
    def of(cls, source: View, layout: WeightLayout) -> Pack:
        """A matrix that a batch repeats is packed once."""
        batch = source.without_repeats().shape[:-2]
        matrices = View(
            source.buffer, source.dtype, (*batch, *source.shape[-2:]), source.strides, source.offset
        )
        return cls(layout, matrices, View.new(layout.dtype, (*batch, *layout.shape)))

    def fold(self, source: np.ndarray) -> np.ndarray:
        layout = self.layout
        channels = np.add.outer(layout.first_channels, np.arange(layout.lanes))
        rows = source.take(channels.ravel(), axis=-2, mode="clip")
        rows = layout.half.bits(rows) if layout.half else rows.astype(layout.dtype, copy=False)
        rows -= np.array(layout.offset).astype(layout.dtype)
        rows = self._padded(rows.reshape(-1, layout.runs, layout.run), -layout.run % layout.terms)
        if layout.runs_interleave:
            rows = rows.reshape(len(rows), layout.runs, -1, layout.terms).swapaxes(1, 2)
        rows = rows.reshape(len(rows), -1)
        rows = np.ascontiguousarray(self._padded(rows, layout.dots * layout.terms - rows.shape[1]))
        # With neighbours that stay together as one word, the transpose moves fewer elements.
        words = rows.view(f"i{layout.word.itemsize // layout.halves}")
        by_panel = words.reshape(-1, layout.lanes, layout.dots * layout.halves)
        return by_panel.swapaxes(1, 2).copy().view(layout.dtype)

    def _padded(self, rows: np.ndarray, count: int) -> np.ndarray:
        widths = [*[(0, 0)] * (rows.ndim - 1), (0, count)]
        return np.pad(rows, widths, constant_values=self.layout.padding) if count else rows

    def emit(self, k: Kernel) -> None:
        layout, batch = self.layout, self.target.shape[:-3]
        is_whole_panels = capacity(layout.channels) % layout.lanes == 0
        panels = ceil_div(layout.channels, layout.lanes) if is_whole_panels else layout.shape[0]
        # A transpose takes log2(lanes) shuffles for each register.
        per_dot = layout.lanes.bit_length() if self._is_along_patch else layout.terms + 1
        for *matrix, panel in k.share(*batch, panels, cycles=capacity(layout.dots) * per_dot):
            with self._if_in_use(k, panel):
                target = k.at(self.target, (*matrix, panel))
                self.emit_panel(k, k.at(self.source, matrix), panel, target)

    def _if_in_use(self, k: Kernel, panel: Index) -> AbstractContextManager[object]:
        """Live channels may be far fewer than their capacity, as a KV cache's keys are."""
        layout = self.layout
        if not is_live([layout.channels]):
            return nullcontext()
        first, channels = k.alike((k.table(layout.first_channels) + panel).load(), layout.channels)
        return k.when(first < channels)

    @property
    def _is_along_patch(self) -> bool:
        return self.source.strides[-1] == 1 or not self.source.is_contiguous_along(-2)

    def emit_panel(self, k: Kernel, matrix: Pointer, panel: Index, target: Pointer) -> None:
        assume.contiguous_either_way(self.source)
        assume.fit(self.source)
        layout, (_, dots, width) = self.layout, self.layout.shape
        channel = (k.table(layout.first_channels) + panel).load()
        pack_run = self._transpose_run if self._is_along_patch else self._interleave_run
        for run in k.range(0, layout.runs):
            source = matrix + offset_of([run * layout.run], self.source.strides[-1:])
            pack_run(k, source, channel, target, run)
        for dot in k.range(layout.runs * capacity(ceil_div(layout.run, layout.terms)), dots):
            (target + dot * width).store(layout.padding, width)

    def _load(self, k: Kernel, pointer: Pointer, count: int) -> Value:
        if self.layout.half:
            return k.isa.to_half(pointer.load(count))
        weights = with_sign(pointer.load(count), self.source.dtype).astype(self.layout.dtype)
        return weights - self.layout.offset if self.layout.offset else weights

    def _transpose_run(
        self, k: Kernel, source: Pointer, channel: Value, target: Pointer, run: Index
    ) -> None:
        """Where a channel's weights adjoin: a square of channels by dots at a time."""
        layout, width = self.layout, self.layout.shape[2]
        last_channel = capacity(layout.channels) - 1
        rows = [
            source + minimum(channel + lane, last_channel) * self.source.strides[-2]
            for lane in range(layout.lanes)
        ]

        dots, word = ceil_div(layout.run, layout.terms), layout.word
        for first_dot in k.cover(dots, layout.lanes):
            first = first_dot * layout.terms
            loaded = [self._load(k, row + first, width) for row in rows]
            if not same(layout.run % layout.terms, 0):
                inside = lanes_below(k, k.alike(layout.run)[0] - first, width)
                loaded = [inside.select(weights, layout.padding) for weights in loaded]
            square = k.isa.transpose([weights.view(word) for weights in loaded])
            for at, dot in enumerate(square[: capacity(dots)]):
                (target + layout.dot_number(run, first_dot + at) * width).store(
                    layout.in_halves(dot)
                )

    def _interleave_run(
        self, k: Kernel, source: Pointer, channel: Value, target: Pointer, run: Index
    ) -> None:
        """Where the channels adjoin: each dot interleaves a few rows."""
        layout, width = self.layout, self.layout.shape[2]
        order = np.arange(width).reshape(layout.terms, layout.lanes).T.ravel().tolist()
        for dot in k.range(0, ceil_div(layout.run, layout.terms)):
            rows = []
            for term in range(layout.terms):
                at = k.alike(dot * layout.terms + term)[0]
                row = source + (channel + at.minimum(layout.run - 1) * self.source.strides[-1])
                weights = self._load(k, row, layout.lanes)
                is_inside = (at < layout.run).splat(layout.lanes)
                rows.append(is_inside.select(weights, layout.padding) if term else weights)
            (target + layout.dot_number(run, dot) * width).store(
                layout.in_halves(concatenate(rows).shuffle(order))
            )
