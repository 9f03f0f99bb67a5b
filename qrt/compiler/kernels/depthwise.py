"""Depthwise convolution, with an image row as one flat run of pixels times channels.

Every lane is used whatever the channel count: the weights repeat along the run. A tile is a
register of that run in a few output rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qrt.cker.arithmetic.products import Arithmetic
from qrt.cker.nn.window import Window
from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.tile import Destination
from qrt.compiler.kernels.depthwise_emitter import emitter_for
from qrt.compiler.kernels.elementwise import Writer
from qrt.compiler.kernels.products import dot_for
from qrt.compiler.memory.views import Buffer, Frame, View

MOST_TAPS = 128  # every tap is unrolled


@dataclass(eq=False, kw_only=True)
class Depthwise(Writer):
    source: View  # a Frame's planes, with a phase for each step of the horizontal stride
    window: Window
    weights: np.ndarray  # [y, x, channel]
    bias: np.ndarray | None
    arithmetic: Arithmetic

    def accepts(self, place: Destination) -> bool:
        flat = _flat(place)
        return flat is not None and flat.streams

    def reads(self) -> list[Buffer]:
        return [*super().reads(), self.source.buffer]

    def emit(self, k: Kernel) -> None:
        assume.dense(self.source, first_axis=3)
        assume.fit(self.source, *self.views())
        self.fill_borders(k)
        dot = dot_for(k.isa, self.source.dtype)
        # A model's layers differ in little but their sizes. A tile of floats is too short to hide
        # the arithmetic on those.
        loads_sizes = k.isa.hides_index_arithmetic and dot.depth > 1
        sized = k.with_loaded_sizes if loads_sizes else lambda view: view

        def flat(place: Destination) -> View:
            view = _flat(place)
            assert view
            return sized(view)

        expression = expressions.substitute(self.expression, flat)
        assert expression is not None
        destinations = [*map(flat, self.destinations)]
        op = replace(
            self, source=sized(self.source), expression=expression, destinations=destinations
        )
        emitter_for(k.isa, dot, op)(k, op).emit()


def _flat(place: Destination) -> View | None:
    """As [batch, y, run]."""
    if isinstance(place, Frame):
        return _flat(place.interior()) if place.phases == 1 else None
    batch, height, width, channels = place.shape
    return place.reshape((batch, height, width * channels))
