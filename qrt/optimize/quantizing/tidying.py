"""Keep a rewritten model from carrying what it does not need."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Model, Operator, Tensor
from qrt.graph.calls import called_graphs


def reached(model: Model, operators: Iterable[Operator]) -> Iterator[int]:
    """The graphs that the operators call, to any depth."""
    for operator in operators:
        for index in called_graphs(operator):
            yield index
            yield from reached(model, model.graphs[index].operators)


def with_unreachable_graphs_emptied(model: Model) -> Model:
    """Such as the bodies of inlined composites. They keep their places and numbers."""
    entries = {0, *(signature.graph for signature in model.signatures.values())}
    operators = (operator for index in entries for operator in model.graphs[index].operators)
    needed = entries.union(reached(model, operators))
    graphs = (
        graph if index in needed else Graph(graph.name, (), (), (), ())
        for index, graph in enumerate(model.graphs)
    )
    return replace(model, graphs=tuple(graphs))


def with_shared_weights(model: Model) -> Model:
    """Equal integer weights become one array, and so one buffer. Signatures often share theirs."""
    arrays: dict[tuple[object, ...], np.ndarray] = {}

    def shared(tensor: Tensor) -> Tensor:
        if tensor.data is None or tensor.dtype != np.int8:
            return tensor
        key = tensor.shape, hashlib.sha256(tensor.data.tobytes()).digest()
        return replace(tensor, data=arrays.setdefault(key, tensor.data))

    graphs = (replace(graph, tensors=tuple(map(shared, graph.tensors))) for graph in model.graphs)
    return replace(model, graphs=tuple(graphs))
