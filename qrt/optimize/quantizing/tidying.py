"""Keep a rewritten model from carrying what it does not need, or moving what programs rely on."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Model, Tensor
from qrt.graph.builder import activation, with_tensors, without_unused_tensors
from qrt.graph.calls import reachable_graphs
from qrt.optimize.quantizing.products import content_key


def with_unreachable_graphs_emptied(model: Model) -> Model:
    """Such as the bodies of inlined composites. They keep their places and numbers."""
    entries = {0, *(signature.graph for signature in model.signatures.values())}
    operators = (operator for index in entries for operator in model.graphs[index].operators)
    needed = entries.union(reachable_graphs(model, operators))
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
        return replace(tensor, data=arrays.setdefault(content_key(tensor), tensor.data))

    graphs = (replace(graph, tensors=tuple(map(shared, graph.tensors))) for graph in model.graphs)
    return replace(model, graphs=tuple(graphs))


def with_ends_in_place(graph: Graph, source: Graph) -> Graph:
    """Its inputs and outputs get the tensor indices that they have in `source`.

    Programs hard-code those. Empty tensors fill the gaps where too few others are left.
    """
    graph = without_unused_tensors(graph)
    places: dict[int, int] = {}
    for place, at in zip((*source.inputs, *source.outputs), (*graph.inputs, *graph.outputs)):
        if place not in places and at not in places.values():
            places[place] = at
    count = max(len(graph.tensors), max(places, default=-1) + 1)
    fillers = (activation(f"unused_{at}", (0,)) for at in range(len(graph.tensors), count))
    others = iter(sorted(set(range(count)) - set(places.values())))
    order = [places[place] if place in places else next(others) for place in range(count)]
    return with_tensors(replace(graph, tensors=(*graph.tensors, *fillers)), order)
