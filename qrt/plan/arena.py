"""Where each buffer lies in the arena: two share bytes only if they are never live together."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.limits import limits
from qrt.plan.memory import ALIGNMENT, Buffer, allocate
from qrt.runtime.schedule import Schedule

_ENDLESS = 2**80
_MOST_FOR_SEARCH = 1000  # lifetimes; the search by size is quadratic


@dataclass(frozen=True, eq=False)
class Lifetime:
    nbytes: int
    first: int  # the step that writes it first
    last: int  # the step that reads it last

    @property
    def extent(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


class Arena:
    """The memory of every buffer that has none of its own."""

    def __init__(self, schedule: Schedule) -> None:
        touched = [
            [view.buffer for view in schedule.inputs if view],
            *([*step.reads(), *step.writes()] for step in schedule.steps),
            [view.buffer for view in schedule.outputs if view],
        ]
        spans: dict[Buffer, tuple[int, int]] = {}
        for time, buffers in enumerate(touched):
            spans |= {b: (spans.get(b, (time,))[0], time) for b in buffers if b.data is None}
        lifetimes = {buffer: Lifetime(buffer.nbytes, *span) for buffer, span in spans.items()}
        offsets, self.nbytes = place(list(lifetimes.values()))
        limits.check("arena_bytes", self.nbytes, "the memory for the model's tensors")
        self.offsets = {buffer: offsets[life] for buffer, life in lifetimes.items()}

    def allocate(self) -> dict[Buffer, np.ndarray]:
        memory = allocate(self.nbytes)
        return {b: memory[at:][: b.nbytes].view(b.dtype) for b, at in self.offsets.items()}


def place(lifetimes: Sequence[Lifetime]) -> tuple[dict[Lifetime, int], int]:
    """Their offsets, and the arena's size. Neither way of placing them always wins."""
    plans = [_in_order_of_birth(lifetimes)]
    if len(lifetimes) <= _MOST_FOR_SEARCH:
        plans.append(_largest_first(lifetimes))
    sizes = [max((at + life.extent for life, at in plan.items()), default=0) for plan in plans]
    return plans[sizes.index(min(sizes))], min(sizes)


def _lowest_gap(extent: int, taken: Sequence[tuple[int, int]]) -> int:
    """`taken` has the start and end of each neighbour, in order."""
    offset = 0
    for start, end in taken:
        if start - offset >= extent:
            break
        offset = max(offset, end)
    return offset


def _largest_first(lifetimes: Sequence[Lifetime]) -> dict[Lifetime, int]:
    offsets: dict[Lifetime, int] = {}
    for life in sorted(lifetimes, key=lambda life: -life.nbytes):
        neighbours = [
            (at, at + other.extent)
            for other, at in offsets.items()
            if other.first <= life.last and life.first <= other.last
        ]
        offsets[life] = _lowest_gap(life.extent, sorted(neighbours))
    return offsets


def _in_order_of_birth(lifetimes: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """First fit, from both ends of the least memory that could do. A chain alternates ends."""
    events = sorted(
        (time, dies, n)
        for n, life in enumerate(lifetimes)
        for dies, time in enumerate((life.first, life.last))
    )
    changes = (lifetimes[n].extent * (-1 if dies else 1) for _, dies, n in events)
    peak = max(itertools.accumulate(changes), default=0)
    offsets: dict[Lifetime, int] = {}
    gaps = [(0, _ENDLESS)]
    for _, dies, n in events:
        life = lifetimes[n]
        if not dies:
            at = next(at for at, (start, end) in enumerate(gaps) if end - start >= life.extent)
            start, end = gaps[at]
            offset = max(start, peak - life.extent) if start and end == _ENDLESS else start
            offsets[life] = offset
            rests = (start, offset), (offset + life.extent, end)
            gaps[at : at + 1] = [(start, end) for start, end in rests if start < end]
        elif life.extent:
            start, end = offsets[life], offsets[life] + life.extent
            at = bisect.bisect(gaps, (start, end))
            if gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                at, start = at - 1, gaps.pop(at - 1)[0]
            gaps.insert(at, (start, end))
    return offsets
