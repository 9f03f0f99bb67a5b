"""The values past which a tensor's readers give one result, so that it needs no range there."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qrt.backend_cpu.registry import registration
from qrt.graph import Graph, Operator
from qrt.optimize.quantizing.kernels import readers_of


class Bounds(NamedTuple):
    """Each is one number, or one for each channel."""

    low: np.ndarray | float
    high: np.ndarray | float


UNBOUNDED = Bounds(-math.inf, math.inf)


def saturation_bounds(graph: Graph) -> dict[int, Bounds]:
    """By tensor, for those that have any."""
    readers, bounds = readers_of(graph), {}
    for operator in graph.operators:
        known = registration(operator.name)
        if not (known and known.saturation) or (at := operator.inputs[0]) in graph.outputs:
            continue
        if len(readers[at]) == 1:
            bounds[at] = Bounds(*known.saturation)
        elif len(readers[at]) == 2 and is_swish_gate(graph, readers, operator):
            bounds[at] = Bounds(known.saturation[0], math.inf)
    return bounds


def is_swish_gate(graph: Graph, readers: Mapping[int, Sequence[int]], operator: Operator) -> bool:
    """Whether it is the LOGISTIC of x * LOGISTIC(x), and serves nothing else."""
    if operator.name != "LOGISTIC" or operator.outputs[0] in graph.outputs:
        return False
    uses = [graph.operators[index] for index in readers[operator.outputs[0]]]
    operands = {*operator.inputs, *operator.outputs}
    return len(uses) == 1 and uses[0].name == "MUL" and set(uses[0].inputs) == operands
