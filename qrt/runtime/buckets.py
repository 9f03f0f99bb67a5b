"""One plan for many input shapes: dimensions that have been seen to vary become live extents."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from qrt.bundle.request import Bucket, Shapes, Varying, holds, largest
from qrt.runtime.program import Program
from qrt.runtime.recent import PLANS_KEPT

_SMALL = 32
_SKEW = 16  # Rows that are a power of two apart would compete for the same cache sets.
_MOST_WASTE = 3  # a bucket's volume, over that of the largest inputs that it was made for
_ANY_TENSOR_BYTES = 16 << 20  # Up to here, memory matters less than compiling another plan.
_LEAST_HEADROOM = 1.2
_SHAPES_KEPT = 64


class Buckets:
    """Those of one graph, with their programs.

    There is one, unless it would be mostly waste: a bucket for both wide and tall pictures is as
    large as a square of their long sides.
    """

    def __init__(
        self, plan: Callable[[Bucket], Program], largest_tensor_bytes: Callable[[Bucket], int]
    ) -> None:
        self._plan, self._largest_tensor_bytes = plan, largest_tensor_bytes
        self._programs: dict[Bucket, Program] = {}
        self._for_all: Bucket = ()  # It holds every shape so far, and shows which dimensions vary.
        self._planned: deque[Shapes] = deque(maxlen=_SHAPES_KEPT)

    @property
    def shapes_noted(self) -> int:
        return len(self._planned)

    def note(self, shapes: Shapes) -> None:
        """Inputs that have been planned for."""
        self._for_all = widened(self._for_all, shapes)
        self._planned.append(shapes)

    def find(self, shapes: Shapes) -> Program | None:
        return next((x for bucket, x in self._programs.items() if holds(bucket, shapes)), None)

    def add(self, shapes: Shapes) -> Program | None:
        """Plan a bucket for inputs that none holds. None if no dimension of theirs can be live."""
        for_all = widened(self._for_all, shapes)
        if for_all == shapes or not holds(for_all, shapes):
            return None
        bucket = self._choose(for_all, shapes)
        program = self._plan(bucket)
        self.note(shapes)
        others = [pair for pair in self._programs.items() if not _covers(bucket, pair[0])]
        self._programs = dict([(bucket, program), *others][:PLANS_KEPT])
        return program

    def _choose(self, for_all: Bucket, shapes: Shapes) -> Bucket:
        wider = [widened(bucket, shapes) for bucket in self._programs]
        wider = [bucket for bucket in wider if bucket != shapes and holds(bucket, shapes)]
        # Another bucket would push one out, and the same shapes would be planned again and again.
        if wider and len(self._programs) == PLANS_KEPT:
            return min(wider, key=lambda bucket: _volume(bucket, largest(bucket)))
        # Those that would serve the most shapes come first.
        for bucket in dict.fromkeys([for_all, *wider, _around(for_all, shapes, _capacity)]):
            if self._is_worth_its_memory(bucket, shapes):
                return bucket
        return _around(for_all, shapes, lambda size: math.ceil(size * _LEAST_HEADROOM) + 1)

    def _is_worth_its_memory(self, bucket: Bucket, shapes: Shapes) -> bool:
        held = [own for own in (*self._planned, shapes) if holds(bucket, own)]
        most = max(_volume(bucket, own) for own in held)
        is_well_filled = _volume(bucket, largest(bucket)) <= _MOST_WASTE * most
        return is_well_filled or self._largest_tensor_bytes(bucket) <= _ANY_TENSOR_BYTES


def widened(bucket: Bucket, shapes: Shapes) -> Bucket:
    """The bucket that also holds these shapes. Dimensions that have always been equal stay so."""
    if list(map(len, bucket)) != list(map(len, shapes)):
        return shapes
    slots: dict[tuple[int | Varying, int], int] = {}

    def widen(allowed: int | Varying, size: int) -> int | Varying:
        if allowed == size:
            return size
        before = allowed.capacity if isinstance(allowed, Varying) else _capacity(allowed)
        slot = slots.setdefault((allowed, size), len(slots))
        return Varying(slot, before if size <= before else _capacity(size))

    return tuple(tuple(map(widen, pattern, shape)) for pattern, shape in zip(bucket, shapes))


def _around(bucket: Bucket, shapes: Shapes, capacity: Callable[[int], int]) -> Bucket:
    """With the same live dimensions, and capacities for these shapes alone."""

    def fitted(allowed: int | Varying, size: int) -> int | Varying:
        return Varying(allowed.slot, capacity(size)) if isinstance(allowed, Varying) else size

    return tuple(tuple(map(fitted, pattern, shape)) for pattern, shape in zip(bucket, shapes))


def _covers(bucket: Bucket, other: Bucket) -> bool:
    return holds(bucket, largest(other))


def _volume(bucket: Bucket, shapes: Shapes) -> int:
    """The product of the live sizes, in all inputs: an inner tensor may have an axis from each."""
    pairs = (pair for pattern, shape in zip(bucket, shapes) for pair in zip(pattern, shape))
    return math.prod({x.slot: size for x, size in pairs if isinstance(x, Varying)}.values())


def _capacity(size: int) -> int:
    """Capacities double, so a growing input is planned only a few times."""
    power = max(1 << (size - 1).bit_length(), 2)
    return power if power <= _SMALL else power + _SKEW
