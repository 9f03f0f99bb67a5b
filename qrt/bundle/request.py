"""What a plan is made for. With the model and the Target, it settles the plan's Image."""

from __future__ import annotations

from typing import Any, NamedTuple

from qrt.graph import Model, Shape, Tensor
from qrt.graph.kv_cache import KeyAxis
from qrt.graph.state import Resized
from qrt.graph.variables import Feedback
from qrt.numerics import FLOAT32


class Varying(NamedTuple):
    """A dimension of an input that is live. Those with one slot are equal."""

    slot: int
    capacity: int

    def __str__(self) -> str:
        return f"1:{self.capacity}"


Shapes = tuple[Shape, ...]

Bucket = tuple[tuple[int | Varying, ...], ...]
"""Input shapes, some of whose dimensions may vary."""


class Request(NamedTuple):
    graph: int
    shapes: Bucket
    outputs: tuple[int, ...]  # the tensors to return
    numerics: str
    feedback: tuple[Feedback, ...] = ()
    resized: tuple[Resized, ...] = ()
    capacity_scale: int = 1
    """Multiplies the capacities that have to be guessed. With 0, the plan has no live extents or
    guards, and whatever depends on a shape that only a run settles is configured then, in NumPy."""
    key_axis: KeyAxis | None = None
    """A decoder's. With it, attention reads only as many slots of a KV cache as one more input is
    long, and all that would be float16 is float32."""
    precision: str = FLOAT32

    @property
    def is_bucket(self) -> bool:
        return any(type(size) is Varying for shape in self.shapes for size in shape)

    def inputs(self, model: Model) -> list[Tensor]:
        """Those that `shapes` are for: the graph's, but for any that an output feeds."""
        graph, fed = model.graphs[self.graph], {pair.input for pair in self.feedback}
        return [graph.tensors[at] for at in graph.inputs if at not in fed]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Request:
        """JSON has made a list of every tuple."""
        raw: Any = cls(*fields)
        shapes = ([Varying(*x) if type(x) is list else x for x in shape] for shape in raw.shapes)
        return raw._replace(
            shapes=tuple(map(tuple, shapes)),
            outputs=tuple(raw.outputs),
            feedback=tuple(Feedback(*pair) for pair in raw.feedback),
            resized=tuple(Resized(graph, at, tuple(shape)) for graph, at, shape in raw.resized),
            key_axis=raw.key_axis and KeyAxis.from_json(raw.key_axis),
        )


def initializing_request(graph: int, numerics: str) -> Request:
    """For a graph that CALL_ONCE names. It runs once, so it is not worth a guess."""
    return Request(graph, (), (), numerics, capacity_scale=0)


def holds(bucket: Bucket, shapes: Shapes) -> bool:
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


def largest(bucket: Bucket) -> Shapes:
    return tuple(tuple(x.capacity if isinstance(x, Varying) else x for x in own) for own in bucket)
