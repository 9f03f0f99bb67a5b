"""What a plan is made for. With the model and the options, it is the key of the plan's Image."""

from __future__ import annotations

from typing import NamedTuple

from qrt.graph.variables import Feedback


class Varying(NamedTuple):
    """A dimension of an input that is live. Those with one slot are equal."""

    slot: int
    capacity: int


class Request(NamedTuple):
    graph: int
    shapes: tuple[tuple[int | Varying, ...], ...]  # of the inputs
    outputs: tuple[int, ...]  # the tensors to return
    feedback: tuple[Feedback, ...] = ()
    jit: bool = True
    room: int = 1
    """Scales the capacities that have to be guessed. With 0, the plan has no live extents and no
    guards, and whatever depends on a shape that only a run settles is configured then, in NumPy."""
