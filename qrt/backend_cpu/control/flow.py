"""Operators that run other graphs of the model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrt.backend_cpu.layer import Context, Layer, Node, Role
from qrt.backend_cpu.registry import operator
from qrt.errors import ModelError
from qrt.graph import Shape, Tensor
from qrt.limits import limits

FREE_TURNS = 1000
"""A loop may take any time for this many turns, and one for each entry of its longest axis."""


@dataclass(frozen=True, eq=False)
class Callees:
    context: Context
    graphs: tuple[int, ...]


def call(params: Callees, *operands: np.ndarray) -> list[np.ndarray]:
    return params.context.call(params.graphs[0], operands)


def call_once(params: Callees) -> list[np.ndarray]:
    key = "initialized", params.graphs[0]
    if key not in params.context.resources:
        call(params)
        params.context.resources[key] = True
    return []


def branch(params: Callees, selector: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
    return params.context.call(_chosen(params.graphs, selector), operands)


def loop(params: Callees, *operands: np.ndarray) -> list[np.ndarray]:
    condition, body = params.graphs
    free_turns = FREE_TURNS + max((max(x.shape, default=0) for x in operands if x.size), default=0)
    values, turns, start = list(operands), 0, time.monotonic()
    while _single(params.context.call(condition, values)[0]):
        values = params.context.call(body, values)
        turns += 1
        if turns > free_turns and turns % 16 == 0:
            seconds = math.ceil(time.monotonic() - start)
            limits.check("loop_seconds", seconds, f"a loop with no end after {turns:,} turns")
    return values


def _single(selector: np.ndarray) -> Any:
    if selector.size != 1:
        raise ModelError(f"its condition must be one value, but has shape {list(selector.shape)}")
    return selector.item()


def _chosen(graphs: Sequence[int], selector: np.ndarray) -> int:
    """An index that is out of range takes the last branch."""
    index = _single(selector)
    return graphs[index if 0 <= index < len(graphs) else -1]


@operator("CALL_ONCE")
def configure_call_once(node: Node) -> Layer:
    graph = node.options["init_subgraph_index"]
    node.require(not node.inputs and not node.outputs, "it takes no inputs and gives no outputs")
    _require_types(node, graph, [], [])
    return _layer(node, call_once, [graph], [])


@operator("STABLEHLO_COMPOSITE")
def configure_composite(node: Node) -> Layer:
    graph, operands = node.options["decomposition_subgraph_index"], _operands(node)
    _require_types(node, graph, operands, _types(node.outputs))
    return _layer(node, call, [graph], _common_shapes(node, [graph], operands))


@operator("IF", ["bool"])
def configure_if(node: Node) -> Layer:
    options = node.options
    return _branches(node, [options["else_subgraph_index"], options["then_subgraph_index"]])


@operator("STABLEHLO_CASE", ["int32"])
def configure_case(node: Node) -> Layer:
    graphs = node.options["branch_subgraph_indices"]
    node.require(graphs is not None and len(graphs), "it has no branches")
    return _branches(node, [int(graph) for graph in graphs])


@operator("STABLEHLO_WHILE")
@operator("WHILE")
def configure_while(node: Node) -> Layer:
    condition, body = node.options["cond_subgraph_index"], node.options["body_subgraph_index"]
    operands = _operands(node)
    node.require(_types(node.outputs) == _types(operands), "its outputs must match its inputs")
    _require_types(node, condition, operands, ["bool"])
    _require_types(node, body, operands, _types(operands))
    shapes = tuple(tensor.shape for tensor in operands)
    _common_shapes(node, [condition], operands)  # so that it is planned with the rest
    invariant = _common_shapes(node, [body], operands) == shapes
    return _layer(node, loop, [condition, body], shapes if invariant else None)


def _branches(node: Node, graphs: Sequence[int]) -> Layer:
    selector, operands = node.input(0), _operands(node)[1:]
    for graph in graphs:
        _require_types(node, graph, operands, _types(node.outputs))
    possible = graphs if selector.data is None else [_chosen(graphs, selector.data)]
    return _layer(node, branch, graphs, _common_shapes(node, possible, operands))


def _layer(
    node: Node, kernel: Callable[..., Any], graphs: Sequence[int], shapes: Sequence[Shape] | None
) -> Layer:
    params = Callees(node.context, tuple(graphs))
    return Layer(kernel, shapes, params, range(len(node.inputs)), Role.STATEFUL)


def _operands(node: Node) -> list[Tensor]:
    return [node.input(position) for position in range(len(node.inputs))]


def _types(tensors: Sequence[Tensor]) -> list[str]:
    return [tensor.type for tensor in tensors]


def _require_types(node: Node, index: int, operands: Sequence[Tensor], results: list[str]) -> None:
    graph = node.context.model.graphs[index]
    for verb, indices, needed in (
        ("takes", graph.inputs, _types(operands)),
        ("gives", graph.outputs, results),
    ):
        found = [graph.tensors[at].type for at in indices]
        node.require(found == needed, f"graph {index} {verb} {found}, not {needed}")


def _common_shapes(
    node: Node, graphs: Sequence[int], operands: Sequence[Tensor]
) -> tuple[Shape, ...] | None:
    """The output shapes on which all the graphs are proven to agree."""
    context, shapes = node.context, tuple(tensor.shape for tensor in operands)
    found = {context.output_shapes(graph, shapes) for graph in graphs}
    return found.pop() if len(found) == 1 else None
