"""Check how tensors, operators and graphs refer to one another."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qrt.errors import ModelError
from qrt.format.tensors import check_size
from qrt.graph import OMITTED, Graph, Operator, Tensor
from qrt.graph.calls import called_graphs
from qrt.limits import limits


def wire(graph: Graph) -> Graph:
    """Check that each tensor gets its value once, before it is read.

    An empty constant has no buffer, so it is only recognized here, and given its data.
    """
    _check_indices(graph)
    tensors = list(graph.tensors)
    operators = []
    written = {at for operator in graph.operators for at in operator.outputs}
    ready = {at for at, tensor in enumerate(tensors) if tensor.has_data}
    variables = {at for at, tensor in enumerate(tensors) if tensor.is_variable}
    ready.update(graph.inputs)
    valueless = (
        {at for at, tensor in enumerate(tensors) if tensor.size} - ready - written - variables
    )

    def read(at: int, reader: str) -> None:
        tensor = tensors[at]
        if at in ready or at in variables:
            return
        if at in written:
            raise ModelError(
                f"{reader} reads tensor {at} {tensor.name!r} before it is written: "
                "the operators are out of order, or form a cycle"
            )
        if at in valueless:
            raise ModelError(f"{reader} reads tensor {at} {tensor.name!r}, which has no value")
        check_size(tensor.shape, tensor.dtype)
        tensors[at] = replace(tensor, data=np.empty(tensor.shape, tensor.dtype))
        ready.add(at)

    for index, operator in enumerate(graph.operators):
        who = f"operator {index}, {operator.name},"
        if operator.is_custom or operator.name == "RESHAPE":
            operator = _without_placeholders(operator, tensors, valueless)
        for at in operator.inputs:
            if at != OMITTED:
                read(at, who)
        for at in operator.outputs:
            if at in ready:
                raise ModelError(
                    f"{who} writes tensor {at} {tensors[at].name!r}, which already has a value"
                )
            ready.add(at)
        operators.append(operator)
    for at in graph.outputs:
        read(at, "the graph's output")
    return replace(graph, tensors=tuple(tensors), operators=tuple(operators))


def _without_placeholders(
    operator: Operator, tensors: Sequence[Tensor], valueless: set[int]
) -> Operator:
    """Two kinds of input may have no value, and count as omitted."""
    inputs = operator.inputs
    if operator.is_custom:  # scratch space that an accelerator's compiler reserves
        placeholders = {n: tensors[at] for n, at in enumerate(inputs) if at in valueless}
        inputs = tuple(OMITTED if at in valueless else at for at in inputs)
        annotations = {**operator.annotations, "placeholders": placeholders}
        return replace(operator, inputs=inputs, annotations=annotations)
    if len(inputs) == 2 and inputs[1] in valueless and len(tensors[inputs[1]].shape) != 1:
        return replace(operator, inputs=inputs[:1])  # an old RESHAPE, whose shape is an option
    return operator


def _check_indices(graph: Graph) -> None:
    def check(indices: Sequence[int], lowest: int, who: str) -> None:
        for at in indices:
            if not lowest <= at < len(graph.tensors):
                raise ModelError(f"{who} names tensor {at}, but there are {len(graph.tensors)}")

    check(graph.inputs + graph.outputs, 0, "the graph")
    if len(set(graph.inputs)) != len(graph.inputs):
        raise ModelError("the graph lists an input twice")
    for index, operator in enumerate(graph.operators):
        who = f"operator {index}, {operator.name},"
        check(operator.inputs, OMITTED, who)
        check(operator.outputs + operator.intermediates, 0, who)


def check_calls(graphs: Sequence[Graph]) -> None:
    callees = {
        index: [callee for operator in graph.operators for callee in called_graphs(operator)]
        for index, graph in enumerate(graphs)
    }
    for index, called in callees.items():
        for callee in called:
            if callee not in callees:
                raise ModelError(f"graph {index} calls graph {callee}, but there are {len(graphs)}")
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}  # graphs that each call the next twice would double the work
    try:
        for index in graphlib.TopologicalSorter(callees).static_order():
            depths[index] = max((depths[callee] + 1 for callee in callees[index]), default=0)
            limits.check("nesting", depths[index], "the model's control flow")
            sizes[index] = len(graphs[index].operators) + sum(sizes[at] for at in callees[index])
            limits.check("operators", sizes[index], f"graph {index}, with all that it calls,")
    except graphlib.CycleError as error:
        raise ModelError(f"graph {error.args[1][0]} is recursive: it leads to itself") from None
