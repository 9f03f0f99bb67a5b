"""Operators that look up rows of a table."""

from __future__ import annotations

import math

import numpy as np

from qrt.backend_cpu.arithmetic.products import SIGNED_WEIGHTS
from qrt.backend_cpu.checks import (
    index_input,
    integers_of,
    moved_input,
    require_outputs,
    shaped_input,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, Trait, operator
from qrt.cker.nn import embedding
from qrt.cker.tensor.gather import GatherParams, gather
from qrt.graph import Tensor


def _dequantization(node: Node, table: Tensor) -> embedding.EmbeddingParams:
    require_outputs(node, ("float32", "float16"))
    quantization = table.quantization
    if quantization is None or table.dtype not in (np.int8, np.uint8):
        raise node.unsupported(f"{node.output.type} rows from this {table.type} table")
    rows, layout = table.shape[0], (1, 1, 1)
    if quantization.block_size:
        blocks, left_over = divmod(table.shape[-1], quantization.block_size)
        node.require(blocks and not left_over, "the blocks do not fill the table's rows")
        layout = (rows, math.prod(table.shape[1:-1]) * blocks, 1)
    elif not quantization.per_tensor:
        node.require(quantization.axis == 0, "the table's scales must run along its rows")
        layout = (rows, 1, 1)
    count = math.prod(layout)
    node.require(quantization.scales.size == count, f"the table needs {count} scales")
    scales, zero_points = (
        np.broadcast_to(values.reshape(layout), (rows, *layout[1:]))
        for values in (quantization.scales, quantization.zero_points)
    )
    # Early converters kept symmetric, signed weights in uint8 tensors.
    signed = table.type == "uint8" and not quantization.zero_points.any()
    stored = np.dtype(np.int8) if signed else table.dtype
    packed = _packed_rows(table, blocks=layout[1])
    return embedding.EmbeddingParams(scales, zero_points, stored, node.output.dtype, packed)


def _packed_rows(table: Tensor, blocks: int) -> np.ndarray | None:
    """None unless each block of each row starts on a byte."""
    if table.packed is None or table.dtype != np.int8 or not table.size:
        return None
    rows = table.shape[0]
    block_bits = table.size // (rows * blocks) * SIGNED_WEIGHTS[table.type]
    return None if block_bits % 8 else table.packed.view(np.int8).reshape(rows, -1)


@operator(
    "EMBEDDING_LOOKUP", traits=Trait.MOVES_DATA | Trait.LOOKUP | Trait.DYNAMIC_RANGE, data_input=1
)
def configure_embedding_lookup(node: Node) -> Layer:
    ids, table = index_input(node, 0, rank=1), node.input(1)
    node.require(len(table.shape) >= 2, "the table needs two axes")
    shape = valid_shape(node, ids.shape + table.shape[1:])
    if table.type == node.output.type:
        return Layer(gather, [shape], GatherParams(axis=0), (1, 0))
    return Layer(embedding.dequantized_rows, [shape], _dequantization(node, table), (1, 0))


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
