"""Operators that look up rows of a table."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qrt.backend_cpu.checks import (
    index_input,
    integers_of,
    moved_input,
    require_outputs,
    shaped_input,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.nn.narrow import scaled_matrix
from qrt.backend_cpu.registry import FLOAT, Trait, operator
from qrt.cker.nn import embedding
from qrt.cker.tensor.gather import GatherParams, gather
from qrt.graph import Tensor


def _dequantization(node: Node, table: Tensor) -> embedding.EmbeddingParams:
    require_outputs(node, ("float32", "float16"))
    if table.quantization is None or table.dtype not in (np.int8, np.uint8):
        raise node.unsupported(f"{node.output.type} rows from this {table.type} table")
    weights = scaled_matrix(node, table, axis=0)
    # Early converters kept symmetric, signed weights in uint8 tensors.
    if table.type == "uint8" and weights.zero_points is None:
        weights = replace(weights, stored=weights.stored.view(np.int8))
    return embedding.EmbeddingParams(weights, node.output.dtype)


@operator(
    "EMBEDDING_LOOKUP", traits=Trait.MOVES_DATA | Trait.LOOKUP | Trait.DYNAMIC_RANGE, data_input=1
)
def configure_embedding_lookup(node: Node) -> Layer:
    ids, table = index_input(node, 0, rank=1), node.input(1)
    node.require(len(table.shape) >= 2, "the table needs two axes")
    shape = valid_shape(node, ids.shape + table.shape[1:])
    if table.type == node.output.type:
        return Layer(gather, [shape], GatherParams(axis=0), (1, 0))
    operands = (0,) if table.has_data and not table.is_variable else (0, 1)
    return Layer(embedding.dequantized_rows, [shape], _dequantization(node, table), operands)


@operator("EMBEDDING_LOOKUP_SPARSE", FLOAT, data_input=4)
def configure_embedding_lookup_sparse(node: Node) -> Layer:
    count, rank = index_input(node, 1, rank=2).shape
    table = moved_input(node, 4).shape
    node.require(rank and len(table) >= 2, "the ids need an axis, and the table two")
    index_input(node, 0)
    moved_input(node, 3)
    for position in (0, 3):
        shaped_input(node, position, (count,))
    bags, combiner = integers_of(node, 2, rank)[:-1], node.options.get("combiner", "SUM")
    node.require(combiner in ("SUM", "MEAN", "SQRTN"), f"combiner {combiner} is unknown")
    shape = valid_shape(node, bags + table[1:])
    params = embedding.SparseEmbeddingParams(bags, combiner)
    return Layer(embedding.embedding_bags, [shape], params, (0, 1, 3, 4))


@operator("HASHTABLE_LOOKUP", data_input=2)
def configure_hashtable_lookup(node: Node) -> Layer:
    wanted, keys = (index_input(node, position, rank=1).shape for position in (0, 1))
    values = node.input(2)
    node.require(values.shape[:1] == keys != (0,), "it needs keys, and a row of values for each")
    require_outputs(node, values.type, "uint8")
    shapes = [valid_shape(node, wanted + values.shape[1:]), wanted]
    return Layer(embedding.lookup_sorted, shapes, operands=(0, 1, 2))
