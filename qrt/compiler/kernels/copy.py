"""Exact copies, which touch no byte beyond their source and their target."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from qrt.bundle.spaces import aligned
from qrt.compiler.ir.kernel import Kernel, Op
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import I64, U8, Index, Pointer, next_power_of_two, offset_of
from qrt.compiler.memory.views import Buffer, View, merge_axes
from qrt.compiler.targets.portable import with_sign
from qrt.graph.extents import capacity, is_live
from qrt.on_demand import dataclass

_CYCLES_PER_ROW = 4  # of loop and address arithmetic
_REGISTERS_PER_TURN, _LEAST_TURNS_TO_UNROLL = 4, 32  # where size comes first


@dataclass(eq=False)
class Copy(Op):
    """It fuses with nothing, so that coalescing can remove it.

    It stays within the live extents. So its views need not fit their buffers at full capacity,
    and their strides may be live too.
    """

    source: View
    target: View

    def reads(self) -> list[Buffer]:
        return [self.source.buffer]

    def writes(self) -> list[Buffer]:
        return [self.target.buffer]

    def copied(self) -> tuple[Buffer, Buffer] | None:
        a, b = self.source, self.target
        alike = (a.buffer.dtype, a.buffer.size) == (b.buffer.dtype, b.buffer.size)
        same_layout = not (a.is_live or b.is_live) or a.strides == b.strides
        return (a.buffer, b.buffer) if alike and same_layout and a.is_whole and b.is_whole else None

    def emit(self, k: Kernel) -> None:
        grid, strides = merge_axes(self.source.shape, [self.source.strides, self.target.strides])
        length = grid.pop() if grid and all(own[-1] == 1 for own in strides) else 1
        for place in k.tiles(tuple(grid), (1,) * len(grid), row_cycles(k, self.source, length)):
            source, target = (
                k.at(view) + offset_of(place, own)
                for view, own in zip((self.source, self.target), strides)
            )
            copy_row(k, source, target, length)


def write_window(k: Kernel, update: View, start: View, target: View) -> None:
    """Copy `update` to where `start` says, moved back if need be so that all of it is inside."""
    if not update.shape:
        Copy(update, target).emit(k)
        return
    corner = [
        k.at(start, (axis,)).load().astype(I64).minimum(size - own).maximum(0)
        for axis, (size, own) in enumerate(zip(target.shape, update.shape))
    ]
    window = Buffer(target.buffer.dtype, 0)
    k.alias(window, k.at(target, corner))
    Copy(update, replace(target, buffer=window, shape=update.shape, offset=0)).emit(k)


def row_cycles(k: Kernel, source: View, length: int) -> float:
    return _CYCLES_PER_ROW + math.ceil(
        capacity(length) * source.dtype.itemsize / k.isa.vector_bytes
    )


def copy_row(k: Kernel, source: Pointer, target: Pointer, length: int) -> None:
    """For speed, the last vector steps back. A live length may be less than one vector."""
    lanes = max(k.isa.vector_bytes // source.dtype.itemsize, 1)

    def move(at: Index, lanes: int) -> None:
        (target + at).store(with_sign((source + at).load(lanes), target.dtype))

    if k.isa.prefers_size and not is_live([length]):
        _copy_in_order(k, move, length, lanes)
        return
    if not is_live([length]):
        lanes = min(lanes, next_power_of_two(length + 1) // 2)
        for at in k.cover(length, lanes):
            move(at, lanes)
        return
    (count,) = k.alike(length)
    with k.when(count >= lanes):
        for at in k.range(0, count, lanes):
            move((count - lanes).minimum(at), lanes)
    with k.when(count < lanes):
        for at in k.range(0, length):
            move(at, 1)


def _copy_in_order(k: Kernel, move: Callable[[Index, int], None], length: int, lanes: int) -> None:
    """Nothing steps back, so the target may overlap the source from below."""
    turn = lanes * (_REGISTERS_PER_TURN if length >= _LEAST_TURNS_TO_UNROLL * lanes else 1)
    for start in k.range(0, length - length % turn, turn):
        for at in range(0, turn, lanes):
            move(start + at, lanes)
    rest = length % turn
    while rest:
        size = min(lanes, next_power_of_two(rest + 1) // 2)
        move(length - rest, size)
        rest -= size


def move_up(k: Kernel, source: View, target: View) -> None:
    """Copy a whole buffer to a higher place that may overlap it, from its end down.

    It takes the padding along, so that it needs no remainder, and one kernel serves every size.
    """
    padded, width = aligned(source.buffer.nbytes, k.isa.alignment), k.isa.vector_bytes
    first, result = (k.at(view).view(U8) for view in (source, target))
    left = [k.constant(Loaded(padded), k.index_type)]
    for step in 2 * _REGISTERS_PER_TURN * width, k.isa.alignment:
        with k.when(left[0] >= step, left), k.repeat(left) as again:
            left[0] -= step
            size = min(width, step)
            for at in reversed(range(0, step, size)):
                (result + left[0] + at).store((first + left[0] + at).load(size))
            again(left[0] >= step)
