"""An export's arena, in which results lie over the sources that die with them.

Kernels sweep forward, so such a result starts below its source, and a chain of layers drifts down.
Buffers are therefore placed as high as they fit under a ceiling, and the search is for the lowest
ceiling. Where a chain reaches the floor, a result takes a detour: it is moved up once it is whole.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from qrt.bundle.spaces import aligned
from qrt.compiler.ir.kernel import Op
from qrt.compiler.memory.arena import Arena, Lifetime
from qrt.compiler.memory.coalescing import Homes
from qrt.compiler.memory.overlap import overlaps_of
from qrt.compiler.memory.views import Buffer
from qrt.compiler.steps import Step
from qrt.compiler.targets import Isa

_BYTES_MOVED_TO_SAVE_ONE = 32
_MOVER_CODE_BYTES = 128
# In comparisons of two buffers, for each ceiling. It keeps the time linear where many are live.
_WORK_PER_BUFFER, _ANY_WORK = 50, 100_000
_CEILING_PRECISION = 512  # the search ends within this fraction of the size


class _Distance(NamedTuple):
    """By how much a result may start below its source: an Overlap, in aligned bytes."""

    least: int
    period: int


_Distances = Mapping[tuple[Lifetime, Lifetime], _Distance]  # by result and source


class _Stage(NamedTuple):
    """Where the buffers of one step lie, with all those that are live across it."""

    offsets: dict[Lifetime, int]
    written_at: dict[Lifetime, int]


class _Layout(NamedTuple):
    offsets: dict[Lifetime, int]
    written_at: dict[Lifetime, int]  # of those that take a detour, in the order of their moves
    nbytes: int

    @classmethod
    def of(cls, stages: Sequence[_Stage], ceiling: int) -> _Layout:
        offsets = {life: at for stage in stages for life, at in stage.offsets.items()}
        written_at = {life: at for stage in stages for life, at in stage.written_at.items()}
        floor = min([*offsets.values(), *written_at.values()], default=ceiling)
        return cls(
            {life: at - floor for life, at in offsets.items()},
            {life: at - floor for life, at in written_at.items()},
            ceiling - floor,
        )

    @property
    def cost(self) -> float:
        moved = sum(life.nbytes for life in self.written_at)
        return self.nbytes + moved / _BYTES_MOVED_TO_SAVE_ONE + bool(moved) * _MOVER_CODE_BYTES


class TightArena(Arena):
    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Buffer],
        homes: Homes,
        isa: Isa,
        scratch: Mapping[Step, Buffer],
    ) -> None:
        self._steps, self._homes, self._isa = steps, homes, isa
        self.detours: dict[Step, dict[Buffer, Buffer]] = {}
        """Where a step writes each result that must be moved up after it.

        They move in this order, since one may go to where another was written.
        """
        super().__init__(steps, outputs, homes, isa.alignment, scratch)

    def _place(self, lifetimes: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
        apart, nbytes = super()._place(lifetimes)
        distances = self._distances(lifetimes)
        movable = {life for pair in distances for life in pair if self._is_movable(life)}
        search = _Search([*lifetimes.values()], distances, movable, self._isa.alignment)
        layout = search.best_under(nbytes)
        if layout is None:
            return apart, nbytes
        offsets = {buffer: layout.offsets[life] for buffer, life in lifetimes.items()}
        buffers = {life: buffer for buffer, life in lifetimes.items()}
        for life, offset in layout.written_at.items():
            buffer = buffers[life]
            offsets[detour := Buffer(buffer.dtype, buffer.size)] = offset
            self.detours.setdefault(self._steps[life.first], {})[buffer] = detour
        return offsets, layout.nbytes

    def _distances(self, lifetimes: Mapping[Buffer, Lifetime]) -> _Distances:
        def life_of(buffer: Buffer) -> Lifetime | None:
            return lifetimes.get(self._homes.get(buffer, buffer))

        distances, alignment = {}, self._isa.alignment
        for time, step in enumerate(self._steps):
            # An Overlap speaks of one buffer, and not of the others that coalesced with it.
            names = Counter(map(life_of, {*step.reads(), *step.writes()}))
            for overlap in overlaps_of(step, self._isa):
                result, source = life_of(overlap.result), life_of(overlap.source)
                if not (result and source) or names[result] + names[source] > 2:
                    continue
                if source.first < source.last == time == result.first:
                    period = math.lcm(overlap.period, alignment)
                    distances[result, source] = _Distance(aligned(overlap.lead, period), period)
        return distances

    def _is_movable(self, life: Lifetime) -> bool:
        return isinstance(self._steps[life.first], Op) and life.first < life.last


class _Search:
    def __init__(
        self,
        lifetimes: Sequence[Lifetime],
        distances: _Distances,
        movable: Collection[Lifetime],
        alignment: int,
    ) -> None:
        in_order = sorted(lifetimes, key=lambda life: (life.first, -life.last, -life.nbytes))
        self._births = [[*born] for _, born in itertools.groupby(in_order, lambda life: life.first)]
        self._stage_of = {life: at for at, born in enumerate(self._births) for life in born}
        self._distances, self._movable, self._alignment = distances, movable, alignment
        self._most_work = max(_WORK_PER_BUFFER * len(lifetimes), _ANY_WORK)

    def best_under(self, nbytes: int) -> _Layout | None:
        """None unless there is a layout that costs less than so many bytes."""
        found = []

        def fits(movable: Collection[Lifetime], ceiling: int) -> bool:
            layout = self._under(ceiling, movable)
            found.extend([layout] if layout else [])
            return layout is not None

        step = aligned(nbytes // _CEILING_PRECISION + 1, self._alignment)
        for movable in (), self._movable:
            bisect.bisect_left(range(0, nbytes, step), True, key=partial(fits, movable))
        cheaper = (layout for layout in found if layout.cost < nbytes)
        return min(cheaper, key=lambda layout: layout.cost, default=None)

    def _under(self, ceiling: int, movable: Collection[Lifetime]) -> _Layout | None:
        """Where a buffer finds no room, its youngest neighbour is moved up, and placed anew."""
        stages: list[_Stage] = []
        moved, work = set[Lifetime](), 0
        while len(stages) < len(self._births):
            born, before = self._births[len(stages)], stages[-1].offsets if stages else {}
            older = {life: at for life, at in before.items() if life.last >= born[0].first}
            work += len(born) * (len(older) + len(born))
            if work > self._most_work:
                return None
            if stage := self._stage(born, older, ceiling, moved):
                stages.append(stage)
            elif in_the_way := [life for life in older if life in movable and life not in moved]:
                moved.add(in_the_way[-1])
                del stages[self._stage_of[in_the_way[-1]] :]
            else:
                return None
        return _Layout.of(stages, ceiling)

    def _stage(
        self,
        born: Sequence[Lifetime],
        older: Mapping[Lifetime, int],
        ceiling: int,
        moved: Collection[Lifetime],
    ) -> _Stage | None:
        """None if a buffer finds no room."""
        offsets, written_at = dict(older), {}
        for life in born:
            offsets[life] = self._highest(life, ceiling, offsets)
            if offsets[life] < 0:
                return None
        for life in (life for life in born if life in moved):
            others = {x: at for x, at in offsets.items() if x.last > life.first and x is not life}
            if (higher := self._highest(life, ceiling, others)) > offsets[life]:
                written_at[life], offsets[life] = offsets[life], higher
        return _Stage(offsets, written_at)

    def _highest(self, life: Lifetime, ceiling: int, neighbours: Mapping[Lifetime, int]) -> int:
        """The highest offset that all its neighbours allow, which may be negative."""
        from_the_top = sorted(neighbours.items(), key=lambda pair: -pair[1])
        offset, before = ceiling - life.nbytes, None
        while offset != before:
            before = offset
            for other, start in from_the_top:
                if start - life.nbytes < offset < start + other.nbytes:
                    below = life.nbytes
                    if distance := self._distances.get((life, other)):
                        enough = aligned(max(start - offset, distance.least), distance.period)
                        below = min(below, enough)
                    offset = start - below
        return offset
