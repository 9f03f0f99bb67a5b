"""From the input shapes that a user declares to those that plans are made for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qrt.bundle.request import Bucket, Shapes, Varying
from qrt.errors import InputError
from qrt.graph import Tensor


class Span(NamedTuple):
    """The sizes of one dimension, with both ends included."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}:{self.high}"


Spans = tuple[tuple[Span, ...], ...]
"""One for each dimension of each input."""


class Declared(NamedTuple):
    input: str  # a name or a position
    spans: tuple[Span, ...]

    def __str__(self) -> str:
        return f"{self.input}={','.join(map(str, self.spans))}"


def parse(text: str) -> Declared:
    """As in `tokens=1,1:512`."""
    name, _, sizes = text.rpartition("=")
    parts = [part.strip().split(":") for part in sizes.split(",") if sizes]
    if not name or not all(len(ends) <= 2 and all(map(str.isdecimal, ends)) for ends in parts):
        raise InputError(f"{text!r} is no shape: give an input and its sizes, as in 0=1,1:512")
    spans = tuple(Span(int(ends[0]), int(ends[-1])) for ends in parts)
    if any(low != high and not 0 < low < high for low, high in spans):
        raise InputError(f"{text!r} has a range that starts at 0 or runs backwards")
    return Declared(name, spans)


def combined(
    declared: Sequence[Declared], inputs: Sequence[Tensor], names: Sequence[Collection[str]]
) -> list[tuple[Spans, list[Declared]]]:
    """Each set of shapes for these inputs, with the declarations that it comes from.

    An input's n-th declaration goes with the n-th of each other. One alone goes with them all.
    """
    given = [
        [x for x in declared if x.input in own and len(x.spans) == len(tensor.shape)]
        for tensor, own in zip(inputs, names)
    ]
    count = max(map(len, given), default=0)
    if uneven := [own for own in given if len(own) not in (0, 1, count)]:
        raise InputError(
            f"input {uneven[0][0].input} has {len(uneven[0])} shapes, and another has {count}: "
            "they are taken in pairs, so give each input as many, or just one"
        )
    sets = []
    for n in range(count):
        chosen = [own[n % len(own)] if own else None for own in given]
        spans = (
            x.spans if x else tuple(Span(n, n) for n in t.shape) for x, t in zip(chosen, inputs)
        )
        sets.append((tuple(spans), [x for x in chosen if x]))
    return sets


def lowest(spans: Spans) -> Shapes:
    return tuple(tuple(span.low for span in own) for own in spans)


def highest(spans: Spans) -> Shapes:
    return tuple(tuple(span.high for span in own) for own in spans)


def buckets(spans: Spans) -> list[Bucket]:
    """A plan that knows two sizes to be equal is the faster, so those that assume most come first.

    Sizes of equal range may all be equal, as for tokens and their mask. They may be equal only on
    the same axis, as for two pictures. Or they may be unrelated.
    """
    return [*dict.fromkeys(_bucket(spans, identity) for identity in _IDENTITIES)]


_IDENTITIES: tuple[Callable[[int, int], object], ...] = (
    lambda position, axis: None,
    lambda position, axis: axis,
    lambda position, axis: (position, axis),
)


def _bucket(spans: Spans, identity: Callable[[int, int], object]) -> Bucket:
    slots: dict[object, int] = {}

    def size(position: int, axis: int, span: Span) -> int | Varying:
        if span.low == span.high:
            return span.low
        return Varying(slots.setdefault((span, identity(position, axis)), len(slots)), span.high)

    return tuple(
        tuple(size(position, axis, span) for axis, span in enumerate(own))
        for position, own in enumerate(spans)
    )
