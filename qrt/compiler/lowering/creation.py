"""Operators whose results have live extents, or hold them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from qrt.cker.tensor import creation, search
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, I32, I64, Index, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import positions_up_to
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View
from qrt.graph.extents import Size, capacity, is_live

_CYCLES_PER_ELEMENT = 2


@lowers(creation.constant, live=True)
def _constant(lower: Lowering, params: creation.ConstantParams) -> View:
    """With live extents, SHAPE and ZEROS_LIKE do not fold."""
    if not params.value.dtype.hasobject:
        return View.of(params.value).broadcast_to(params.shape)
    result = lower.new(lower.output.dtype, params.shape)
    lower.routine(functools.partial(write_sizes, params.value.tolist()), [], [result])
    return result


def write_sizes(sizes: Sequence[Size], k: Kernel, target: View) -> None:
    for _ in k.share(1, cycles=len(sizes)):
        for at, size in enumerate(k.alike(*sizes)):
            k.at(target, (at,)).store(size.astype(target.dtype))


@lowers(creation.running_range, live=True)
def _range(lower: Lowering, params: creation.RangeParams) -> View:
    """A range that does not fold has whole numbers, even as floats."""
    start, step, dtype = params.start.item(), int(params.step), lower.output.dtype
    positions = positions_up_to(params.count, I32 if dtype.kind == "f" else dtype)
    return lower.map(lambda k, n: (n * step + start).astype(dtype), dtype, positions)


@lowers(search.nonzero_coordinates, live=True)
def _nonzero_coordinates(lower: Lowering, _: None, x: View) -> View:
    require(is_live(lower.output.shape))
    flags = x if x.dtype == BOOL else lower.map(lambda k, x: x.differs(0), BOOL, x)
    result = lower.new(I64, lower.output.shape)
    lower.counting(where, [flags], [result])
    return result


def where(k: Kernel, flags: View, coordinates: View) -> None:
    """Every element writes the next row, and a true one keeps it. That needs no branch."""
    for _ in k.share(1, cycles=capacity(flags.size) * _CYCLES_PER_ELEMENT):
        count = [k.constant(0, I64)]
        for place in _every_place(k, flags.shape, count):
            for axis, coordinate in enumerate(k.alike(*place)):
                k.at(coordinates, (count[0], axis)).store(coordinate)
            count[0] += k.at(flags, place).load().astype(I64)
        k.define(coordinates.shape[0], count[0])


def _every_place(k: Kernel, shape: Sequence[Size], carry: list[Value]) -> Iterator[list[Index]]:
    if not shape:
        yield []
        return
    for at in k.range(0, shape[0], 1, carry):
        yield from ([at, *rest] for rest in _every_place(k, shape[1:], carry))
