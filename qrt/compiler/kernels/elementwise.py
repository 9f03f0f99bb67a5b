"""The Ops that end in an elementwise expression, and Map, which is nothing more."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.epilogue import Vector, write_vectors
from qrt.compiler.ir.expression import Expression
from qrt.compiler.ir.kernel import Kernel, Op
from qrt.compiler.ir.tile import Destination, Piece, Tile, fill_border, has_border_step
from qrt.compiler.ir.values import Value, concatenate, next_power_of_two
from qrt.compiler.kernels.copy import Copy
from qrt.compiler.kernels.prefetch import prefetch_ahead
from qrt.compiler.memory.views import Buffer, Frame, View, merge_axes
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import with_sign
from qrt.graph import Shape
from qrt.graph.extents import capacities, capacity

_NEAR = 4  # the largest stride at which a whole vector's elements are still worth a shuffle
_SCATTERED_LANES = 4  # Each takes a load or a store of its own, so more would only be more code.
_MOST_UNROLLED_COST = 24  # Beside a longer expression, the loop's own instructions are few.
_INSTRUCTIONS_PER_CYCLE = 3


class Sweep(NamedTuple):
    """An Op's promise to go through its pixels in row-major order.

    Pixels are the places along all the axes of its result but the last. Once it stores to pixel p,
    it loads nothing more for the pixels before p - `lag`, in its main loop or in its epilogue.
    """

    source: View  # the lowest element that it loads for each pixel, in any shape of that size
    lag: int  # one less than a tile's pixels, or than the pixels of a tall tile's rows
    # Whether it sweeps once for each group of channels, and then needs only those of its source.
    by_channels: bool = False


@dataclass(eq=False, kw_only=True)
class Writer(Op):
    """Writes `expression` to every destination. They and its views all have one shape.

    In all but a Map, the expression is an epilogue: its `Computed` leaf is the Op's own result.
    """

    expression: Expression
    destinations: Sequence[Destination]

    @property
    def shape(self) -> Shape:
        return self.destinations[0].shape

    def places(self) -> list[Destination]:
        return [*self.destinations, *expressions.views(self.expression)]

    def views(self) -> list[View]:
        """The places that are no frames."""
        return [place for place in self.places() if isinstance(place, View)]

    def accepts(self, place: Destination) -> bool:
        """Whether it can load or store there at full speed."""
        return isinstance(place, Frame) or place.streams

    def reads(self) -> list[Buffer]:
        return [view.buffer for view in expressions.views(self.expression)]

    def writes(self) -> list[Buffer]:
        return [destination.buffer for destination in self.destinations]

    def sweep(self, isa: Isa) -> Sweep | None:
        """Of a tiled Op. Without one, its results never lie over what it reads."""
        return None

    @property
    def is_live(self) -> bool:
        return self.uses_extents or any(place.is_live for place in self.places())

    def reshaped(self, shape: Sequence[int]) -> tuple[Expression, list[Destination]] | None:
        """The expression and the destinations in another shape, if all of them allow it."""
        expression = expressions.substitute(self.expression, lambda view: view.reshape(shape))
        destinations = [reshaped(destination, shape) for destination in self.destinations]
        if expression is None or None in destinations:
            return None
        return expression, [destination for destination in destinations if destination]

    def fill_borders(self, k: Kernel) -> None:
        for destination in self.destinations:
            if isinstance(destination, Frame):
                self.fill_border(k, destination)

    def fill_border(self, k: Kernel, frame: Frame) -> None:
        if not (frame.is_band or has_border_step(frame, k.isa)):
            fill_border(k, frame)


def reshaped(place: Destination, shape: Sequence[int]) -> Destination | None:
    if isinstance(place, View):
        return place.reshape(shape)
    is_same = place.shape == tuple(shape) and capacities(place.shape) == capacities(shape)
    return place if is_same else None


def write_registers(
    tile: Tile,
    op: Writer,
    registers: Iterable[tuple[Value, Sequence[Piece]]],
    narrow: Callable[[Value], Value],
) -> None:
    """Finish a tile of 32-bit results, as many registers at once as fill one when narrowed."""
    k = tile.k
    together = expressions.block_lanes(k.isa, op.expression) // k.isa.lanes
    together *= expressions.chains(k.isa, op.expression)

    def narrowed(group: Sequence[tuple[Value, Sequence[Piece]]]) -> Vector:
        pieces = [
            piece._replace(lane=piece.lane + at * k.isa.lanes)
            for at, (_, own) in enumerate(group)
            for piece in own
        ]
        return Vector(narrow(concatenate([value for value, _ in group])), pieces)

    remaining = iter(registers)
    groups = iter(lambda: list(itertools.islice(remaining, together)), [])
    write_vectors(tile, op.expression, op.destinations, map(narrowed, groups))


@dataclass(eq=False, kw_only=True)
class Map(Writer):
    def emit(self, k: Kernel) -> None:
        assume.fit(*self.views())
        self.fill_borders(k)
        inside = replace(self, destinations=[*map(_as_view, self.destinations)])
        if k.isa.prefers_size and (copy := inside._as_copy()):
            copy.emit(k)
        else:
            inside._in_fewest_axes()._emit_tiles(k)

    def _as_copy(self) -> Copy | None:
        """A Copy moves whole registers of bytes."""
        source, (target, *others) = self.expression, self.destinations
        if others or not (isinstance(source, View) and isinstance(target, View)) or self.is_live:
            return None
        is_plain = source.buffer.dtype == target.buffer.dtype and not source.repeats_from(-1)
        return Copy(source, target) if is_plain else None

    def block(self, isa: Isa, width: int) -> int:
        """The most elements of a tile, in rows of that width."""
        if isa.prefers_size:  # one register of 32-bit lanes, which loads widen and stores narrow
            return isa.lanes
        block = expressions.block_lanes(isa, self.expression)
        wider = block * expressions.chains(isa, self.expression)
        if expressions.cost(self.expression) <= _MOST_UNROLLED_COST:
            wider = max(wider, isa.map_registers * isa.lanes)
        return block if width % wider else wider

    def _in_fewest_axes(self) -> Map:
        sizes, _ = merge_axes(self.shape, [view.strides for view in self.views()])
        merged = self.reshaped([1, 1, *sizes][-max(len(sizes), 2) :])
        return replace(self, expression=merged[0], destinations=merged[1]) if merged else self

    def _emit_tiles(self, k: Kernel) -> None:
        """A tile is a block of one row, or as many short rows as fit in a block."""
        *outer, height, width = capacities(self.shape)
        block = self.block(k.isa, width)
        if any(map(_is_scattered, self.views())):
            block = min(block, _SCATTERED_LANES)
        columns = min(block, width)
        rows = min(block // columns, height)
        pieces = [Piece(row * columns, columns, (0, row, 0)) for row in range(rows)]
        lanes = next_power_of_two(rows * columns)
        cycles = (
            1
            + expressions.cost(self.expression)
            * max(lanes / k.isa.lanes, 1)
            / _INSTRUCTIONS_PER_CYCLE
        )
        for corner in k.tiles(self.shape, (*[1] * len(outer), rows, columns), cycles):
            prefetch_ahead(k, self.views(), corner, columns)
            Tile(k, corner).write(self.expression, self.destinations, pieces, lanes)


def _as_view(place: Destination) -> Destination:
    """A frame's images as a view where one can say it, since only a view's axes merge."""
    if isinstance(place, Frame) and place.phases == 1 and not place.is_live:
        return place.interior()
    return place


def _is_scattered(view: View) -> bool:
    rows_are_near = capacity(view.shape[-1]) <= _NEAR and abs(view.strides[-2]) <= _NEAR
    return abs(view.strides[-1]) > _NEAR and not rows_are_near


def transpose_tile(dtype: np.dtype, vector_bytes: int) -> int:
    return min(16, vector_bytes // dtype.itemsize)


def transpose(k: Kernel, source: View, target: View) -> None:
    """A copy, by squares that turn in registers."""
    assume.contiguous(source, axis=-2)
    assume.contiguous(target)
    assume.fit(source, target)
    size = transpose_tile(source.dtype, k.isa.vector_bytes)
    tile = (*[1] * (len(source.shape) - 2), size, size)
    for corner in k.tiles(source.shape, tile, cycles=3 * size):
        first, result = k.at(source, corner), k.at(target, corner)
        columns = [(first + at * source.strides[-1]).load(size) for at in range(size)]
        for at, row in enumerate(k.isa.transpose(columns)):
            (result + at * target.strides[-2]).store(with_sign(row, result.dtype))
