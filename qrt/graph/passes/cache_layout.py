"""Store each token's part of a KV cache in one piece.

Exporters lay values out as [depth, slot]. A token then touches a page for each of `depth` rows,
which makes a long cache resident far beyond the slots in use.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Operator, Tensor
from qrt.graph.builder import GraphBuilder, constant
from qrt.graph.passes.origins import standing_for


def transpose_caches(graph: Graph, caches: Collection[int]) -> Graph:
    """`caches` are outputs that a DYNAMIC_UPDATE_SLICE makes from an input.

    Both keep their declared shape, but their memory has the last two axes swapped.
    """
    builder = GraphBuilder.rewriting(graph)
    updates = [op for op in graph.operators if op.outputs and op.outputs[0] in caches]
    stored, logical = {}, {}  # by input or output: as it lies, and as the graph knows it
    for update in updates:
        old = update.inputs[0]
        stored[old] = _reshaped(builder, old, _swapped(graph.tensors[old]))
        logical[old] = _transposed(builder, stored[old])
    for operator in graph.operators:
        if operator in updates:
            logical[operator.outputs[0]] = _update(builder, operator, stored[operator.inputs[0]])
        elif logical.keys().isdisjoint(operator.inputs):
            builder.operators.append(operator)
        else:
            inputs = tuple(logical.get(at, at) for at in operator.inputs)
            builder.operators.append(standing_for(operator, operator, inputs=inputs))
    return builder.build(*graph.outputs)


def _update(builder: GraphBuilder, update: Operator, stored: int) -> int:
    """Write the operator's output as it lies, and give it as the graph knows it."""
    _, tokens, corner = update.inputs
    cache = builder.tensors[stored]
    corner = builder.operator(
        "GATHER", [corner, _order(cache)], [_like(builder.tensors[corner])], axis=0, batch_dims=0
    )
    operands = [stored, _transposed(builder, tokens), corner]
    updated = builder.operator(update.name, operands, [cache])
    builder.operators[-1] = standing_for(update, builder.operators[-1])
    shape = _integers(builder.tensors[update.outputs[0]].shape)
    builder.operator("RESHAPE", [updated, shape], update.outputs, new_shape=())
    return _transposed(builder, updated)


def _reshaped(builder: GraphBuilder, x: int, result: Tensor) -> int:
    return builder.operator("RESHAPE", [x, _integers(result.shape)], [result], new_shape=())


def _transposed(builder: GraphBuilder, x: int) -> int:
    tensor = builder.tensors[x]
    return builder.operator("TRANSPOSE", [x, _order(tensor)], [_swapped(tensor)])


def _order(tensor: Tensor) -> Tensor:
    *outer, rows, columns = range(len(tensor.shape))
    return _integers((*outer, columns, rows))


def _swapped(tensor: Tensor) -> Tensor:
    *outer, rows, columns = tensor.shape
    return replace(_like(tensor), shape=(*outer, columns, rows))


def _like(tensor: Tensor) -> Tensor:
    return replace(tensor, data=None, shape_signature=None)


def _integers(values: tuple[int, ...]) -> Tensor:
    return constant("", np.array(values, np.int32))
