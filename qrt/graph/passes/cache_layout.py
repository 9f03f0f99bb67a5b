"""Update a KV cache as it is stored: each token's part in one piece, and maybe with fewer slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Operator
from qrt.graph.builder import GraphBuilder, constant
from qrt.graph.kv_cache import KeyAxis
from qrt.graph.passes.origins import redirected, standing_for


def lay_out_caches(graph: Graph, keys: KeyAxis) -> Graph:
    """A cache's input and output take their stored shape. Its readers see the declared one."""
    builder, axes = GraphBuilder.rewriting(graph), dict(keys.updates)
    updates = [op for op in graph.operators if op.outputs and op.outputs[0] in axes]
    declared: dict[int, int] = {}

    def declare(at: int, output: int) -> None:
        whole = graph.tensors[at]
        order = keys.stored_order(output, len(whole.shape))
        builder.tensors[at] = keys.stored(output, whole)
        padded = _padded(builder, at, [whole.shape[axis] for axis in order])
        declared[at] = _transposed(builder, padded, order)

    for update in updates:
        declare(update.inputs[0], update.outputs[0])
    for operator in graph.operators:
        if operator in updates:
            output = operator.outputs[0]
            order = keys.stored_order(output, len(graph.tensors[output].shape))
            _update(builder, operator, redirected(operator, declared).inputs[1], order)
            declare(output, output)
        else:
            builder.operators.append(redirected(operator, declared))
    return builder.build(*graph.outputs)


def _update(builder: GraphBuilder, update: Operator, part: int, order: list[int]) -> None:
    cache, _, corner = update.inputs
    if order != sorted(order):
        reordered = replace(builder.tensors[corner], data=None)
        operands = corner, constant("", np.array(order, np.int32))
        corner = builder.operator("GATHER", operands, [reordered], axis=0, batch_dims=0)
    inputs = cache, _transposed(builder, part, order), corner
    builder.operators.append(standing_for(update, update, inputs=inputs))


def _padded(builder: GraphBuilder, x: int, shape: Sequence[int]) -> int:
    tensor = builder.tensors[x]
    if tensor.shape == tuple(shape):
        return x
    widths = np.array([(0, size - own) for size, own in zip(shape, tensor.shape)], np.int32)
    return builder.operator("PAD", [x, constant("", widths)], [replace(tensor, shape=tuple(shape))])


def _transposed(builder: GraphBuilder, x: int, order: list[int]) -> int:
    if order == sorted(order):
        return x
    tensor = builder.tensors[x]
    shape = tuple(tensor.shape[axis] for axis in order)
    result = replace(tensor, shape=shape, data=None, shape_signature=None)
    return builder.operator("TRANSPOSE", [x, constant("", np.array(order, np.int32))], [result])
