"""How far a result may lie over a source that nothing reads afterwards."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrt.compiler.ir import expression as expressions
from qrt.compiler.kernels.elementwise import Map, Sweep, Writer
from qrt.compiler.memory.views import Buffer, Frame, View
from qrt.compiler.steps import Step
from qrt.compiler.targets import Isa


class Overlap(NamedTuple):
    """`result` may start `lead` bytes or more below `source`, by a multiple of `period`."""

    result: Buffer
    source: Buffer
    lead: int
    period: int = 1


def overlaps_of(step: Step, isa: Isa) -> Iterable[Overlap]:
    """Of a tiled step. Any other pair of its buffers must lie apart."""
    if not (isa.prefers_size and isinstance(step, Writer)) or step.is_live:
        return ()
    if isinstance(step, Map):  # It takes its elements in order, and only its last tile steps back.
        stores = [*map(_Stretches.by_element, step.destinations)]
        loads = [*map(_Stretches.by_element, expressions.views(step.expression))]
        return _overlaps(stores, loads, lag=step.block(isa, width=0) - 1)
    sweep = step.sweep(isa)
    return _of_sweep(step, sweep) if sweep and not sweep.source.is_live else ()


def _of_sweep(op: Writer, sweep: Sweep) -> Iterable[Overlap]:
    stores = [*map(_Stretches.by_pixel, op.destinations)]
    operands = [*map(_Stretches.by_pixel, expressions.views(op.expression))]
    source, period = _Stretches.by_element(sweep.source), 1
    assert len(source.starts) == len(stores[0].starts)
    if sweep.by_channels:  # Each channel must keep its place within the period, in every buffer.
        period = op.shape[-1] * sweep.source.dtype.itemsize
        are_dense = all((x.ends - x.starts == period).all() for x in (*stores, *operands))
        if not are_dense or any((x.starts % period).any() for x in (*stores, *operands, source)):
            return ()
    # A buffer may also be read in a way that the sweep leaves out, such as for computed weights.
    others = Counter(op.reads()) - Counter(load.buffer for load in (*operands, source))
    loads = [load for load in (*operands, source) if load.buffer not in others]
    return _overlaps(stores, loads, sweep.lag, period)


class _Stretches(NamedTuple):
    """The bytes of a buffer that an Op touches at each of its turns."""

    buffer: Buffer
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def by_element(cls, place: View | Frame) -> _Stretches:
        starts = _offsets(place).ravel()
        return cls(place.buffer, starts, starts + place.dtype.itemsize)

    @classmethod
    def by_pixel(cls, place: View | Frame) -> _Stretches:
        offsets = _offsets(place).reshape(-1, place.shape[-1])
        return cls(place.buffer, offsets.min(1), offsets.max(1) + place.dtype.itemsize)


def _offsets(place: View | Frame) -> np.ndarray:
    """Of each element, in bytes."""
    if isinstance(place, Frame):
        _, height, width, _ = place.shape
        pixel, phase = np.divmod(place.left + np.arange(width), place.phases)
        return _offsets(place.planes)[:, place.top : place.top + height, phase, pixel]
    steps = (np.arange(size) * stride for size, stride in zip(place.shape, place.strides))
    return functools.reduce(np.add.outer, steps, np.array(place.offset)) * place.dtype.itemsize


def _overlaps(
    stores: Sequence[_Stretches], loads: Sequence[_Stretches], lag: int, period: int = 1
) -> Iterator[Overlap]:
    """Those under which no store reaches what is still to be loaded, `lag` turns back or later."""
    for source in dict.fromkeys(load.buffer for load in loads):
        starts = np.min([load.starts for load in loads if load.buffer is source], axis=0)
        from_here_on = np.minimum.accumulate(starts[::-1])[::-1].clip(min=0)
        needed = from_here_on[(np.arange(len(starts)) - lag).clip(min=0)]
        for result in dict.fromkeys(store.buffer for store in stores):
            lead = max(int((x.ends - needed).max()) for x in stores if x.buffer is result)
            yield Overlap(result, source, lead, period)
