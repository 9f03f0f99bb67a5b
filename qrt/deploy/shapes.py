"""From the input shapes that a user declares to those that plans are made for."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from qrt.bundle.request import Bucket, Shapes, Varying
from qrt.errors import InputError, ModelError
from qrt.graph import Shape, Tensor

MOST_COMBINATIONS = 1024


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
) -> Iterator[tuple[Spans, list[Declared]]]:
    """Each combination of shapes for these inputs, with the declarations that it comes from."""
    given = [
        [x for x in declared if x.input in own and len(x.spans) == len(tensor.shape)]
        for tensor, own in zip(inputs, names)
    ]
    if not any(given):
        return
    if (count := math.prod(len(own) or 1 for own in given)) > MOST_COMBINATIONS:
        raise InputError(
            f"the inputs' shapes have {count:,} combinations, and the most is "
            f"{MOST_COMBINATIONS:,}: give ranges in place of many shapes"
        )
    choices: list[Sequence[Declared | None]] = [own or (None,) for own in given]
    for chosen in itertools.product(*choices):
        spans = (x.spans if x else _fixed(tensor.shape) for x, tensor in zip(chosen, inputs))
        yield tuple(spans), [x for x in chosen if x]


def placeholder_notes(inputs: Iterable[Tensor]) -> list[str]:
    """For when no shape is declared. Converters write a 1 for each free size."""
    free = {x.name: list(x.shape) for x in inputs if -1 in (x.shape_signature or ())[1:]}
    return [
        f"input {name!r} has free sizes, and with no --shape only {shape} is covered"
        for name, shape in free.items()
    ]


@contextlib.contextmanager
def suggesting_a_shape() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}. If an input is to be resized, give its --shape") from error


def no_such_input(inputs: Sequence[Tensor]) -> str:
    listed = ", ".join(dict.fromkeys(f"{tensor.name!r} ({tensor})" for tensor in inputs))
    return f"no input has that name or position, and that rank. There are {listed}"


def _fixed(shape: Shape) -> tuple[Span, ...]:
    return tuple(Span(size, size) for size in shape)


def lowest(spans: Spans) -> Shapes:
    """But a range from 1 is taken to mean "up to", so it keeps its highest size."""
    return tuple(tuple(x.high if x.low == 1 else x.low for x in own) for own in spans)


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
