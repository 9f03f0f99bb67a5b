"""One plan for many input shapes: dimensions that have been seen to vary become live extents."""

from __future__ import annotations

from qrt.graph import Shape
from qrt.planner.request import Varying

Bucket = tuple[tuple[int | Varying, ...], ...]

_SMALL = 32
_SKEW = 16  # Rows that are a power of two apart would compete for the same cache sets.


def holds(bucket: Bucket, shapes: tuple[Shape, ...]) -> bool:
    sizes: dict[int, int] = {}
    for pattern, shape in zip(bucket, shapes):
        if len(pattern) != len(shape):
            return False
        for allowed, size in zip(pattern, shape):
            if type(allowed) is not Varying:
                if size != allowed:
                    return False
            elif not 0 < size <= allowed.capacity or sizes.setdefault(allowed.slot, size) != size:
                return False
    return True


def largest(bucket: Bucket) -> list[Shape]:
    return [tuple(x.capacity if isinstance(x, Varying) else x for x in shape) for shape in bucket]


def widened(bucket: Bucket, shapes: tuple[Shape, ...]) -> Bucket:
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


def _capacity(size: int) -> int:
    """Capacities double, so a growing input is planned only a few times."""
    power = max(1 << (size - 1).bit_length(), 2)
    return power if power <= _SMALL else power + _SKEW
