"""What training does to a model's other entry points, and to the order of its outputs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qrt.graph import Graph, Model, is_quantized
from qrt.graph.calls import reachable_operators
from qrt.optimize.quantizing.products import content_key
from qrt.optimize.quantizing.tidying import with_unreachable_graphs_emptied


def with_first_output(model: Model, position: int) -> Model:
    """The first output and that one trade places, so a second call undoes the first."""
    graph, outputs = model.graphs[0], list(model.graphs[0].outputs)
    outputs[0], outputs[position] = outputs[position], outputs[0]
    return replace(model, graphs=(replace(graph, outputs=tuple(outputs)), *model.graphs[1:]))


def without_outdated_signatures(trained: Model, source: Model) -> Model:
    """Those of other graphs with a copy of weights that have changed would give the old answers."""
    others = {key: own.graph for key, own in trained.signatures.items() if own.graph != 0}
    if not others:
        return trained
    changed = _weights_in(source.graphs[:1]) - _weights_in(trained.graphs[:1])
    outdated = {
        key
        for key, entry in others.items()
        if changed & _weights_in({graph for graph, _ in reachable_operators(trained, entry)})
    }
    kept = {key: own for key, own in trained.signatures.items() if key not in outdated}
    return with_unreachable_graphs_emptied(replace(trained, signatures=kept))


def _weights_in(graphs: Iterable[Graph]) -> set[bytes]:
    """The digests of matrices and filters. Biases of unrelated layers are often equal."""
    weights = (
        tensor
        for graph in graphs
        for tensor in graph.tensors
        if tensor.data is not None and tensor.data.ndim > 1
        if tensor.dtype.kind == "f" or is_quantized(tensor)
    )
    return {digest for _, digest in map(content_key, weights)}
