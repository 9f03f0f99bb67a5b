"""The precisions that operators compute in, and which of their operands hold real values."""

from __future__ import annotations

from typing import NamedTuple

from qrt.backend_cpu.registry import Trait, Weights, has_trait, registration
from qrt.graph import OMITTED, Graph, Operator

FLOAT = "float32"
BITS = {"int4": 4, "int8": 8, "int16": 16, FLOAT: 32}


class Precision(NamedTuple):
    """Integer weights with float activations are dynamic-range quantization."""

    weights: str
    activations: str


ALL_FLOAT = Precision(FLOAT, FLOAT)


def has_kernel(operator: Operator, type: str) -> bool:
    """For activations of an integer type."""
    return has_trait(operator, {"int8": Trait.INT8, "int16": Trait.INT16}.get(type, Trait.NONE))


def weights_of(operator: Operator) -> Weights | None:
    """Where they are, if it is a product."""
    known = registration(operator.name)
    return known.weights if known else None


def rounds_weights(operator: Operator) -> bool:
    """Its constants are rounded as weights. Those of the others go on an activation's grid."""
    return bool(weights_of(operator)) or has_trait(operator, Trait.RECURRENT)


def real_inputs(graph: Graph, operator: Operator) -> list[int]:
    """Those that hold float32 values, unlike shapes, axes and indices."""
    return [at for at in operator.inputs if at != OMITTED and graph.tensors[at].type == FLOAT]


def computed_inputs(graph: Graph, operator: Operator) -> list[int]:
    """The real inputs that are neither constant nor state."""
    tensors = graph.tensors
    return [
        at
        for at in real_inputs(graph, operator)
        if tensors[at].data is None and not tensors[at].is_variable
    ]


def real_outputs(graph: Graph, operator: Operator) -> list[int]:
    return [at for at in operator.outputs if graph.tensors[at].type == FLOAT]


def optional_input(operator: Operator, position: int) -> int:
    return operator.inputs[position] if position < len(operator.inputs) else OMITTED


def readers_of(graph: Graph) -> dict[int, list[int]]:
    """The operators that read each tensor."""
    readers: dict[int, list[int]] = {at: [] for at in range(OMITTED, len(graph.tensors))}
    for index, operator in enumerate(graph.operators):
        for at in dict.fromkeys(operator.inputs):
            readers[at].append(index)
    return readers
