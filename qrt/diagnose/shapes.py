"""The shapes that a graph's tensors really have. A file may leave them out, or hold stale ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qrt.backend_cpu.layer import Context
from qrt.graph import Graph, Model, Shape, Tensor
from qrt.graph.calls import called_graphs
from qrt.planning.configure import ConfiguredGraph, configure_graph
from qrt.planning.support import require_supported


def configured(model: Model, index: int, shapes: Sequence[Shape] | None = None) -> ConfiguredGraph:
    """With its composites as calls, and by default at the file's own input shapes."""
    require_supported(model, index)
    graph = model.graphs[index]
    if shapes is None:
        shapes = [graph.tensors[at].shape for at in graph.inputs]
    return configure_graph(Context.of(model), graph, shapes, index)


def configured_with_callees(model: Model, entry: int) -> Iterator[ConfiguredGraph]:
    """A graph comes once for each set of input shapes that it is called with."""
    pending, seen = [configured(model, entry)], set()
    while pending:
        caller = pending.pop()
        yield caller
        for operator in caller.graph.operators:
            for index in called_graphs(operator):
                # The condition of an IF comes before the operands of its branches.
                first = len(operator.inputs) - len(model.graphs[index].inputs)
                shapes = tuple(caller.tensors[at].shape for at in operator.inputs[first:])
                if (index, shapes) not in seen:
                    seen.add((index, shapes))
                    pending.append(configured(model, index, shapes))


def with_true_shapes(found: ConfiguredGraph) -> Graph:
    """A tensor whose shape only a run settles keeps the file's."""

    def corrected(tensor: Tensor, shape: Shape) -> Tensor:
        if shape == tensor.shape:
            return tensor
        old = tensor.shape_signature or ()
        signature = tuple(-1 if was == -1 else size for was, size in zip(old, shape))
        has_signature = len(old) == len(shape)
        return replace(tensor, shape=shape, shape_signature=signature if has_signature else None)

    shapes = (tensor.shape for tensor in found.tensors)
    return replace(found.graph, tensors=tuple(map(corrected, found.graph.tensors, shapes)))
