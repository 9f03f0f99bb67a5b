"""Operators that run other graphs of the model."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.backend_cpu.layer import Body, Environment, Layer, NeedsData, Node, Role
from qrt.backend_cpu.registry import operator
from qrt.errors import ModelError
from qrt.graph import Shape, Tensor, extents
from qrt.graph.extents import Size
from qrt.limits import limits
from qrt.on_demand import dataclass

FREE_ITERATIONS = 1000
"""A loop may take any time for this many iterations, and one for each entry of its longest axis."""

_ITERATIONS_PER_CHECK = 16  # of the clock
_LEAST_CAPACITY = 64  # of an axis along which a loop's variable grows


@dataclass(frozen=True, eq=False)
class Callees:
    graphs: tuple[int, ...]
    bodies: Sequence[Body] = ()  # for native code: the graphs that a run can enter, configured
    changing: Sequence[int] = ()  # of a loop: the positions of the values that its body replaces


def call(params: Callees, *operands: np.ndarray, environment: Environment) -> list[np.ndarray]:
    return environment.call(params.graphs[0], operands)


def branch(
    params: Callees, selector: np.ndarray, *operands: np.ndarray, environment: Environment
) -> list[np.ndarray]:
    return environment.call(_chosen(params.graphs, selector), operands)


def loop(params: Callees, *operands: np.ndarray, environment: Environment) -> list[np.ndarray]:
    condition, body = params.graphs
    values, iterations, start = list(operands), 0, time.monotonic()
    free = free_iterations([x.shape for x in operands])
    while _single(environment.call(condition, values)[0]):
        values = environment.call(body, values)
        iterations += 1
        if iterations > free and iterations % _ITERATIONS_PER_CHECK == 0:
            seconds = math.ceil(time.monotonic() - start)
            what = f"a loop with no end after {iterations:,} iterations"
            limits.check("loop_seconds", seconds, what)
    return values


def free_iterations(shapes: Sequence[Shape]) -> int:
    longest = max((max(shape) for shape in shapes if shape and all(shape)), default=0)
    return FREE_ITERATIONS + longest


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
    return Layer(list, [], operands=())  # It folds to nothing: the runtime calls the graph first.


@operator("STABLEHLO_COMPOSITE")
def configure_composite(node: Node) -> Layer:
    graph, operands = node.options["decomposition_subgraph_index"], _operands(node)
    _require_types(node, graph, operands, _types(node.outputs))
    return _calling(node, call, [graph], [graph], operands)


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
    graph = node.context.model.graphs[body]
    is_invariant = [before == after for before, after in zip(graph.inputs, graph.outputs)]
    try:
        carried, bodies = _carried(node, (condition, body), operands, is_invariant)
    except NeedsData:
        return _layer(node, loop, [condition, body], None)
    changing = [at for at, is_kept in enumerate(is_invariant) if not is_kept]
    layer = _layer(node, loop, [condition, body], [x.shape for x in carried], bodies, changing)
    constants = {at: x.data for at, x in enumerate(carried) if x.data is not None}
    return replace(layer, known_results=constants)


def _carried(
    node: Node, graphs: tuple[int, int], operands: Sequence[Tensor], is_invariant: Sequence[bool]
) -> tuple[list[Tensor], list[Body]]:
    """The loop's variables as they are in every iteration, and its graphs configured for them.

    A size that the body changes becomes a live extent, after which other sizes may change too.
    """
    if node.planning is None:
        raise NeedsData
    carried = [x if fixed else replace(x, data=None) for x, fixed in zip(operands, is_invariant)]
    growing: set[tuple[int, int]] = set()
    while True:
        body = node.planning.configure(graphs[1], carried)
        if body is None or (outputs := body.outputs) is None:
            raise NeedsData
        if any(len(before.shape) != len(after.shape) for before, after in zip(carried, outputs)):
            raise NeedsData
        changed = [
            (at, axis)
            for at, (before, after) in enumerate(zip(carried, outputs))
            for axis, sizes in enumerate(zip(before.shape, after.shape))
            if (at, axis) not in growing and not extents.same(*sizes)
        ]
        for at, axis in changed:
            shape, after = list(carried[at].shape), outputs[at].shape
            least = max(_LEAST_CAPACITY, *extents.capacities((shape[axis], after[axis])))
            shape[axis] = node.planning.variable(0, node.planning.guess_capacity(least))
            carried[at] = replace(carried[at], shape=tuple(shape))
            growing.add((at, axis))
        if not changed:
            condition = node.planning.configure(graphs[0], carried)
            flags = condition and condition.outputs
            is_one_flag = flags and extents.same(flags[0].size, 1)
            return carried, [condition, body] if condition and is_one_flag else []


def _branches(node: Node, graphs: Sequence[int]) -> Layer:
    selector, operands = node.input(0), _operands(node)[1:]
    for graph in graphs:
        _require_types(node, graph, operands, _types(node.outputs))
    possible = graphs if selector.data is None else [_chosen(graphs, selector.data)]
    return _calling(node, branch, graphs, possible, operands)


def _calling(
    node: Node,
    kernel: Callable[..., Any],
    graphs: Sequence[int],
    possible: Sequence[int],
    operands: Sequence[Tensor],
) -> Layer:
    """The Layer of an operator whose outputs are those of any of the `possible` graphs."""
    configured = [node.planning and node.planning.configure(at, operands) for at in possible]
    bodies = [body for body in configured if body and body.outputs is not None]
    if len(bodies) == len(possible):
        with contextlib.suppress(NeedsData):
            by_output = zip(*(body.outputs or () for body in bodies))
            shapes = [_any_shape_of(node, tensors, operands) for tensors in by_output]
            return _layer(node, kernel, graphs, shapes, bodies)
    return _layer(node, kernel, graphs, None)


def _any_shape_of(node: Node, tensors: Sequence[Tensor], operands: Sequence[Tensor]) -> Shape:
    """With a live extent for each size on which they differ, or that only a called graph knows."""
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        raise NeedsData
    known = set(extents.variables(size for operand in operands for size in operand.shape))

    def merged(first: Size, *others: Size) -> Size:
        agree = all(extents.same(first, other) for other in others)
        if agree and known.issuperset(extents.variables([first])):
            return first
        return node.counted(max(extents.capacities((first, *others))))

    return tuple(merged(*sizes) for sizes in zip(*(tensor.shape for tensor in tensors)))


def _layer(
    node: Node,
    kernel: Callable[..., Any],
    graphs: Sequence[int],
    shapes: Sequence[Shape] | None,
    bodies: Sequence[Body] = (),
    changing: Sequence[int] = (),
) -> Layer:
    params, operands = Callees(tuple(graphs), bodies, changing), range(len(node.inputs))
    return Layer(kernel, shapes, params, operands, Role.STATEFUL, takes_environment=True)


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
