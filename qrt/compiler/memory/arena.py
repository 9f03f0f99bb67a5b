"""Where each buffer lies in the arena: two share bytes only if they are never live together."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from qrt.bundle.spaces import ALIGNMENT, Space, aligned
from qrt.compiler.memory.coalescing import Homes
from qrt.compiler.memory.views import Buffer
from qrt.compiler.steps import Step, loops
from qrt.limits import limits

_ENDLESS = 2**80
_MOST_FOR_SEARCH = 1000  # lifetimes; the search by size is quadratic


@dataclass(frozen=True, eq=False)
class Lifetime:
    nbytes: int  # with its padding
    first: int  # the step that writes it first
    last: int  # the step that reads it last


class Arena:
    """The offset of every arena buffer that is the home of its own memory."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Buffer],
        homes: Homes,
        alignment: int = ALIGNMENT,
        scratch: Mapping[Step, Buffer] | None = None,
    ) -> None:
        """`scratch` has the buffers that live for one step, where no thread has its own."""
        spans = spans_of(steps, outputs, homes)
        if scratch:
            spans |= {scratch[x]: (time, time) for time, x in enumerate(steps) if x in scratch}
        lifetimes = {x: Lifetime(aligned(x.nbytes, alignment), *span) for x, span in spans.items()}
        self.offsets, self.nbytes = self._place(lifetimes)
        limits.check("arena_bytes", self.nbytes, "the memory for the model's tensors")

    def _place(self, lifetimes: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
        offsets, nbytes = place(list(lifetimes.values()))
        return {buffer: offsets[life] for buffer, life in lifetimes.items()}, nbytes


def spans_of(
    steps: Sequence[Step], outputs: Collection[Buffer], homes: Homes
) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step at which each of the arena's buffers is live."""
    touched = [*([*step.reads(), *step.writes()] for step in steps), outputs]
    spans: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(touched):
        for buffer in (homes.get(buffer, buffer) for buffer in buffers):
            if buffer.space is Space.ARENA:
                spans[buffer] = spans.get(buffer, (time,))[0], time
    for start, end in loops(steps):
        # What a loop takes from before it is needed again in its next iteration.
        spans |= {
            b: (first, end) for b, (first, last) in spans.items() if first < start <= last < end
        }
    return spans


def place(lifetimes: Sequence[Lifetime]) -> tuple[dict[Lifetime, int], int]:
    """Their offsets, and the arena's size. Neither way of placing them always wins."""
    plans = [_in_order_of_birth(lifetimes)]
    if len(lifetimes) <= _MOST_FOR_SEARCH:
        plans.append(_largest_first(lifetimes))
    sizes = [max((at + life.nbytes for life, at in plan.items()), default=0) for plan in plans]
    return plans[sizes.index(min(sizes))], min(sizes)


def _lowest_gap(size: int, taken: Sequence[tuple[int, int]]) -> int:
    """`taken` has the start and end of each neighbour, in order."""
    offset = 0
    for start, end in taken:
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset


def _largest_first(lifetimes: Sequence[Lifetime]) -> dict[Lifetime, int]:
    offsets: dict[Lifetime, int] = {}
    for life in sorted(lifetimes, key=lambda life: -life.nbytes):
        neighbours = [
            (at, at + other.nbytes)
            for other, at in offsets.items()
            if other.first <= life.last and life.first <= other.last
        ]
        offsets[life] = _lowest_gap(life.nbytes, sorted(neighbours))
    return offsets


def _in_order_of_birth(lifetimes: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """First fit, from both ends of the least memory that could do. A chain alternates ends."""
    events = sorted(
        (time, dies, n)
        for n, life in enumerate(lifetimes)
        for dies, time in enumerate((life.first, life.last))
    )
    changes = (lifetimes[n].nbytes * (-1 if dies else 1) for _, dies, n in events)
    peak = max(itertools.accumulate(changes), default=0)
    offsets: dict[Lifetime, int] = {}
    gaps = [(0, _ENDLESS)]
    for _, dies, n in events:
        life = lifetimes[n]
        if not dies:
            at = next(at for at, (start, end) in enumerate(gaps) if end - start >= life.nbytes)
            start, end = gaps[at]
            offset = max(start, peak - life.nbytes) if start and end == _ENDLESS else start
            offsets[life] = offset
            rests = (start, offset), (offset + life.nbytes, end)
            gaps[at : at + 1] = [(start, end) for start, end in rests if start < end]
        elif life.nbytes:
            start, end = offsets[life], offsets[life] + life.nbytes
            at = bisect.bisect(gaps, (start, end))
            if gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                at, start = at - 1, gaps.pop(at - 1)[0]
            gaps.insert(at, (start, end))
    return offsets
