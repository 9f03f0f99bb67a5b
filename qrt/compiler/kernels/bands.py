"""Several Ops as one step, which takes them all through a few rows before it goes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qrt.compiler.ir.kernel import Kernel, Op, start_within
from qrt.compiler.ir.tile import Destination, fill, fill_border, stored_fill
from qrt.compiler.ir.values import I64, Index, Value, offset_of
from qrt.compiler.kernels.copy import Copy
from qrt.compiler.kernels.scan import tiled_body
from qrt.compiler.memory.views import Buffer, Frame, View, ceil_div, dense_strides
from qrt.compiler.targets import Isa
from qrt.graph import Shape
from qrt.on_demand import dataclass


@dataclass(eq=False)
class Lead:
    """Makes the rows of a frame that a band's sliding windows reach, one at a time.

    Neighbouring bands have rows in common. A thread that goes on to the next band keeps them.
    """

    op: Op  # writes `row`
    windows: Mapping[Buffer, View]  # as those of Bands, for one row of the frame's images
    frame: Frame  # as a whole, which never exists
    row: Frame  # whose buffer stands for the row that is being made
    band: View  # the planes of the rows that one band needs
    stride: int  # the frame's rows for each row of results
    kept: int  # rows at the end of a band, with which the next one starts

    def reads(self) -> list[Buffer]:
        return [self.windows[x].buffer if x in self.windows else x for x in self.op.reads()]

    def emit(self, k: Kernel, batch: Sequence[Index], row: Index, goes_on: Value) -> None:
        band, rows = self.band, self.band.shape[1]
        if self.kept:
            with k.when(goes_on):
                Copy(*(band.narrow(1, at, self.kept) for at in (rows - self.kept, 0))).emit(k)
        for at in k.range(goes_on.select(self.kept, 0), rows):
            (y,) = k.alike(at + row * self.stride - self.frame.top)
            target = k.at(band, (0, at))
            is_inside = (y >= 0) & (y < self.frame.shape[1])
            with k.when(~is_inside):
                fill(k, target, band.strides[1], stored_fill(self.frame))
            with k.when(is_inside), k.repeated(rows - self.kept):
                k.alias(self.row.buffer, target)
                for buffer, starts in self.windows.items():
                    k.alias(buffer, k.at(starts, (*batch, y)))
                self.op.emit(k)


@dataclass(eq=False)
class Bands(Op):
    """The body works on `height` rows. Its tensors are in scratch, but for constants and windows.

    A window is a buffer that stands for a band of a tensor outside. The last band steps back.
    """

    shape: Shape  # [*batch, row]
    height: int
    body: Sequence[Op]
    windows: Mapping[Buffer, View]  # each with a view of where its rows start: [*batch, row]
    lead: Lead | None = None
    frames: Sequence[Frame] = ()  # of which the body writes bands, and this step the borders

    def reads(self) -> list[Buffer]:
        local = self._locals()
        read = [buffer for op in self.body for buffer in op.reads() if buffer not in local]
        outside = [self.windows[x].buffer if x in self.windows else x for x in read]
        return [*(self.lead.reads() if self.lead else ()), *outside]

    def writes(self) -> list[Buffer]:
        written = (buffer for op in self.body for buffer in op.writes())
        return [self.windows[x].buffer for x in written if x in self.windows]

    def _locals(self) -> list[Buffer]:
        written = dict.fromkeys(buffer for op in self.body for buffer in op.writes())
        led = [self.lead.band.buffer] if self.lead else []
        return led + [buffer for buffer in written if buffer not in self.windows]

    def tiled(self, isa: Isa) -> list[Op]:
        packs, body = tiled_body(self.body, isa)
        if not self.lead:
            return [*packs, replace(self, body=body)]
        first_packs, (op,) = tiled_body([self.lead.op], isa)
        return [*first_packs, *packs, replace(self, body=body, lead=replace(self.lead, op=op))]

    def _split_body(self) -> tuple[list[Op], list[Op]]:
        """The Ops that are the same for all the bands of a matrix, and the others."""
        varying = {buffer for buffer, starts in self.windows.items() if starts.strides[-1]}
        varying.update([self.lead.band.buffer] if self.lead else [])
        for op in self.body:
            if not varying.isdisjoint([*op.reads(), *op.writes()]):
                varying.update(op.writes())
        per_matrix = [op for op in self.body if varying.isdisjoint(op.writes())]
        return per_matrix, [op for op in self.body if op not in per_matrix]

    def emit(self, k: Kernel) -> None:
        *batch_shape, rows = self.shape
        per_matrix, per_band = self._split_body()
        k.windows |= {buffer: starts.buffer for buffer, starts in self.windows.items()}
        for frame in self.frames:
            fill_border(k, frame)
        for buffer in self._locals():
            k.alias(buffer, k.scratch(buffer.dtype, buffer.size))
        prepared = k.scratch(I64, 1)  # the number of the matrix that this thread has prepared
        prepared.store(-1)
        following = k.scratch(I64, 1)  # the row after this thread's last band
        following.store(-1)
        for *batch, band in k.share_whole_ops(*batch_shape, ceil_div(rows, self.height)):
            row = start_within(band * self.height, self.height, rows)
            for buffer, starts in self.windows.items():
                k.alias(buffer, k.at(starts, (*batch, row)))
            if self.lead:
                # A band at the top of an image never goes on from the last, which ends at `rows`.
                self.lead.emit(k, batch, row, following.load().equals(row))
                following.store(k.alike(row + self.height)[0])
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

    def images(self, view: View, rows: int | None = None, stride: int = 1) -> View:
        """The band of [batch, row, ...], as a batch of one. It may have more rows, and a stride."""
        band = self.band(view.narrow(1, 0, view.shape[1], stride), 1)
        return replace(
            view, buffer=band.buffer, shape=(1, rows or self._height, *view.shape[2:]), offset=0
        )

    def places(self, places: Sequence[Destination]) -> list[Destination]:
        return [self.images(x) if isinstance(x, View) else self._frame(x) for x in places]

    def _frame(self, frame: Frame) -> Frame:
        shape = (1, self._height, *frame.shape[2:])
        return replace(frame, buffer=self.images(frame.planes).buffer, shape=shape, is_band=True)

    def matrix(self, view: View) -> View:
        """The whole of the current matrix, of a view whose leading axes are the batch."""
        window = Buffer(view.buffer.dtype, 0)
        self[window] = replace(view, shape=(*view.shape[:-2], 1), strides=(*view.strides[:-2], 0))
        return View(window, view.dtype, view.shape[-2:], view.strides[-2:])
