"""Several Ops as one step, which takes them all through a few rows before it goes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qrt.compiler.ir.kernel import Kernel, Op, start_within
from qrt.compiler.ir.values import I64, offset_of
from qrt.compiler.kernels.scan import tiled_body
from qrt.compiler.memory.views import Buffer, View, ceil_div, dense_strides
from qrt.compiler.targets import Isa
from qrt.graph import Shape
from qrt.on_demand import dataclass


@dataclass(eq=False)
class Bands(Op):
    """The body works on `height` rows. Its tensors are in scratch, but for constants and windows.

    A window is a buffer that stands for a band of a tensor outside. The last band steps back.
    """

    shape: Shape  # [*batch, row]
    height: int
    body: Sequence[Op]
    windows: Mapping[Buffer, View]  # each with a view of where its rows start: [*batch, row]

    def reads(self) -> list[Buffer]:
        local = self._locals()
        read = [buffer for op in self.body for buffer in op.reads() if buffer not in local]
        return [self.windows[x].buffer if x in self.windows else x for x in read]

    def writes(self) -> list[Buffer]:
        written = (buffer for op in self.body for buffer in op.writes())
        return [self.windows[x].buffer for x in written if x in self.windows]

    def _locals(self) -> list[Buffer]:
        written = dict.fromkeys(buffer for op in self.body for buffer in op.writes())
        return [buffer for buffer in written if buffer not in self.windows]

    def tiled(self, isa: Isa) -> list[Op]:
        packs, body = tiled_body(self.body, isa)
        return [*packs, replace(self, body=body)]

    def _split_body(self) -> tuple[list[Op], list[Op]]:
        """The Ops that are the same for all the bands of a matrix, and the others."""
        varying = {buffer for buffer, starts in self.windows.items() if starts.strides[-1]}
        for op in self.body:
            if not varying.isdisjoint([*op.reads(), *op.writes()]):
                varying.update(op.writes())
        per_matrix = [op for op in self.body if varying.isdisjoint(op.writes())]
        return per_matrix, [op for op in self.body if op not in per_matrix]

    def emit(self, k: Kernel) -> None:
        *batch_shape, rows = self.shape
        per_matrix, per_band = self._split_body()
        for buffer in self._locals():
            k.alias(buffer, k.scratch(buffer.dtype, buffer.size))
        prepared = k.scratch(I64, 1)  # the number of the matrix that this thread has prepared
        prepared.store(-1)
        for *batch, band in k.share_whole_ops(*batch_shape, ceil_div(rows, self.height)):
            row = start_within(band * self.height, self.height, rows)
            for buffer, starts in self.windows.items():
                k.alias(buffer, k.at(starts, (*batch, row)))
            if per_matrix:
                matrix = offset_of(batch, dense_strides(batch_shape))
                with k.when(prepared.load().differs(matrix)):
                    prepared.store(matrix)
                    for op in per_matrix:
                        op.emit(k)
            for op in per_band:
                op.emit(k)


class Windows(dict[Buffer, View]):
    """Collects the windows of a Bands step."""

    def __init__(self, height: int) -> None:
        self._height = height

    def band(self, view: View, row_axis: int) -> View:
        """The band of a view whose leading axes are [*batch, row]."""
        rank = row_axis + 1
        window = Buffer(view.buffer.dtype, 0)
        self[window] = replace(view, shape=view.shape[:rank], strides=view.strides[:rank])
        shape = (self._height, *view.shape[rank:])
        return View(window, view.dtype, shape, view.strides[row_axis:])

    def matrix(self, view: View) -> View:
        """The whole of the current matrix, of a view whose leading axes are the batch."""
        window = Buffer(view.buffer.dtype, 0)
        self[window] = replace(view, shape=(*view.shape[:-2], 1), strides=(*view.strides[:-2], 0))
        return View(window, view.dtype, view.shape[-2:], view.strides[-2:])
