"""The values past which a tensor's readers give one result, so that it needs no range there."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qrt.graph import Graph, Operator
from qrt.optimize.quantizing.kernels import readers_of


class Bounds(NamedTuple):
    """Each is one number, or one for each channel."""

    low: np.ndarray | float
    high: np.ndarray | float


UNBOUNDED = Bounds(-math.inf, math.inf)

# HARD_SWISH is zero below -3, and an int8 LOGISTIC is constant beyond 6.3. Half a unit more is
# for the end of a grid, which moves to make zero exact.
SATURATING = {"HARD_SWISH": Bounds(-3.5, math.inf), "LOGISTIC": Bounds(-7, 7)}
_SWISH = Bounds(SATURATING["LOGISTIC"].low, math.inf)


def saturation_bounds(graph: Graph) -> dict[int, Bounds]:
    """By tensor, for those that have any."""
    readers, bounds = readers_of(graph), {}
    for operator in graph.operators:
        if operator.is_custom or operator.name not in SATURATING:
            continue
        if (at := operator.inputs[0]) in graph.outputs:
            continue
        if len(readers[at]) == 1:
            bounds[at] = SATURATING[operator.name]
        elif len(readers[at]) == 2 and is_swish_gate(graph, readers, operator):
            bounds[at] = _SWISH
    return bounds


def is_swish_gate(graph: Graph, readers: Mapping[int, Sequence[int]], operator: Operator) -> bool:
    """Whether it is the LOGISTIC of x * LOGISTIC(x), and serves nothing else."""
    if operator.name != "LOGISTIC" or operator.outputs[0] in graph.outputs:
        return False
    uses = [graph.operators[index] for index in readers[operator.outputs[0]]]
    operands = {*operator.inputs, *operator.outputs}
    return len(uses) == 1 and uses[0].name == "MUL" and set(uses[0].inputs) == operands
