"""Replace each STABLEHLO_COMPOSITE by its decomposition, which then fuses with its neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qrt.graph import OMITTED, Graph, Model, Operator, Tensor
from qrt.graph.calls import RANDOM_OPERATORS
from qrt.graph.passes.origins import standing_for
from qrt.graph.signal_state import SIGNAL_OPERATORS_WITH_STATE


def inline_composites(model: Model, graph: Graph) -> Graph:
    tensors = list(graph.tensors)
    operators = tuple(_expanded(model, graph.operators, tensors))
    return replace(graph, tensors=tuple(tensors), operators=operators)


def _expanded(
    model: Model, operators: Sequence[Operator], tensors: list[Tensor]
) -> Iterator[Operator]:
    for operator in operators:
        if operator.name == "STABLEHLO_COMPOSITE" and not operator.is_custom:
            body = model.graphs[operator.options["decomposition_subgraph_index"]]
            if _can_inline(operator, body, tensors):
                yield from _expanded(model, _renumbered(operator, body, tensors), tensors)
                continue
        yield operator


def _can_inline(composite: Operator, body: Graph, tensors: Sequence[Tensor]) -> bool:
    """One that cannot stays a call, which also reports what is wrong with it."""
    outside, inside = (*composite.inputs, *composite.outputs), (*body.inputs, *body.outputs)
    if (
        OMITTED in outside
        or len(composite.inputs) != len(body.inputs)
        or len(outside) != len(inside)
    ):
        return False
    computed = {at for operator in body.operators for at in operator.outputs}
    outputs_are_its_own = len(computed.intersection(body.outputs)) == len(body.outputs)
    # Variables and operators' own state belong to the graph that has them.
    has_own_state = any(tensor.is_variable for tensor in body.tensors) or any(
        operator.name in (*RANDOM_OPERATORS, *SIGNAL_OPERATORS_WITH_STATE)
        for operator in body.operators
    )
    ends_agree = all(_alike(tensors[a], body.tensors[b]) for a, b in zip(outside, inside))
    return outputs_are_its_own and ends_agree and not has_own_state


def _alike(a: Tensor, b: Tensor) -> bool:
    ours, theirs = a.quantization, b.quantization
    if a.type != b.type or a.is_variable or ours is None or theirs is None:
        return a.type == b.type and not a.is_variable and ours is theirs
    return (
        (ours.axis, ours.block_size) == (theirs.axis, theirs.block_size)
        and np.array_equal(ours.scales, theirs.scales)
        and np.array_equal(ours.zero_points, theirs.zero_points)
    )


def _renumbered(composite: Operator, body: Graph, tensors: list[Tensor]) -> list[Operator]:
    """The body's operators, on the composite's tensors and on new ones, which join `tensors`."""
    numbers = dict(zip((*body.inputs, *body.outputs), (*composite.inputs, *composite.outputs)))
    numbers[OMITTED] = OMITTED
    for at, tensor in enumerate(body.tensors):
        if at not in numbers:
            numbers[at] = len(tensors)
            tensors.append(tensor)
    return [
        standing_for(
            composite,
            operator,
            inputs=tuple(numbers[at] for at in operator.inputs),
            outputs=tuple(numbers[at] for at in operator.outputs),
            intermediates=tuple(numbers[at] for at in operator.intermediates),
        )
        for operator in body.operators
    ]
