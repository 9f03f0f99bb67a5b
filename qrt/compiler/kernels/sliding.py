"""What the depthwise and pooling Ops of microcontrollers share: a window over unpadded images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from qrt.cker.nn.window import Window
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.tile import Destination
from qrt.compiler.ir.values import Pointer, Value
from qrt.compiler.kernels.elementwise import Writer
from qrt.compiler.memory.views import Buffer, Frame, View
from qrt.compiler.targets.portable import with_sign

_Op = TypeVar("_Op", bound="Sliding")


@dataclass(eq=False, kw_only=True)
class Sliding(Writer):
    source: View  # [batch, y, x, channel]
    window: Window

    def accepts(self, place: Destination) -> bool:
        return place.phases == 1 if isinstance(place, Frame) else place.is_contiguous_along(-1)

    def reads(self) -> list[Buffer]:
        return [*super().reads(), self.source.buffer]

    def lowest_cells(self) -> View:
        """The lowest address of each window, as [batch, y, x]. It may lie in the padding."""
        cells, window = self.source.first_column(), self.window
        axes = zip(window.padding, window.output, window.stride, window.reach)
        for axis, (before, count, step, reach) in enumerate(axes, 1):
            cell = reach - 1 if cells.strides[axis] < 0 else 0
            cells = cells.narrow(axis, cell - before, count, step)
        return cells

    def without_frames(self: _Op) -> _Op:
        """With their images for destinations. Other steps draw their borders."""
        views = [to.interior() if isinstance(to, Frame) else to for to in self.destinations]
        return replace(self, destinations=views)

    def write(
        self,
        k: Kernel,
        computed: Value,
        pointers: Sequence[Pointer],
        store: Callable[[Pointer, Value], None] = Pointer.store,
    ) -> None:
        """The epilogue of a pixel's channels, which lie at `pointers` in the Op's views."""
        at: dict[Destination, Pointer] = dict(zip(self.views(), pointers))
        lanes = computed.lanes
        value = expressions.evaluate(k, self.expression, lambda x: at[x].load(lanes), computed)
        for destination in self.destinations:
            store(at[destination], with_sign(value, destination.buffer.dtype))
