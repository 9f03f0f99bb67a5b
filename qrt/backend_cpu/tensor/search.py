"""Operators that find where values are."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.checks import index_dtype, require_outputs, sizes_of
from qrt.backend_cpu.layer import Layer, NeedsData, Node
from qrt.backend_cpu.registry import FLOAT, INTEGERS, NUMBERS, Trait, operator
from qrt.cker.tensor import search
from qrt.graph import extents


def _values_and_indices(node: Node) -> np.dtype:
    """Check the two outputs, and give the type of the indices."""
    dtype, x = index_dtype(node, 1), node.input()
    node.require(node.outputs[0].type == x.type, f"output 0 must be {x.type}")
    node.require(x.shape, "the input needs an axis")
    node.require(x.shape[-1] <= np.iinfo(dtype).max + 1, f"its indices do not fit in {dtype}")
    return dtype


@operator("WHERE", (*NUMBERS, "bool"))
def configure_where(node: Node) -> Layer:
    x = node.input()
    require_outputs(node, "int64")
    try:
        return Layer(search.nonzero_coordinates, [(node.counted(x.size), len(x.shape))])
    except NeedsData:
        return Layer(search.nonzero_coordinates, None)


@operator("UNIQUE", NUMBERS)
def configure_unique(node: Node) -> Layer:
    x, params = node.input(rank=1), search.UniqueParams(_values_and_indices(node))
    try:
        return Layer(search.unique, [(node.counted(x.size),), x.shape], params)
    except NeedsData:
        return Layer(search.unique, None, params)


@operator("TOPK_V2", NUMBERS, Trait.RANKS | Trait.SELECTS)
def configure_top_k(node: Node) -> Layer:
    dtype, shape = _values_and_indices(node), node.input().shape
    k = extents.maximum(0, *sizes_of(node, 1, 1))
    k = node.bounded(k, 0, shape[-1], f"rows of {shape[-1]} values have no top {k}")
    return Layer(search.top_k, [(*shape[:-1], k)] * 2, search.TopKParams(k, dtype))


@operator("BUCKETIZE", (*FLOAT, "float64", *INTEGERS))
def configure_bucketize(node: Node) -> Layer:
    x = node.input()
    require_outputs(node, "int32")
    dtype = np.float64 if x.type == "float64" else np.float32
    boundaries: np.ndarray = np.array(node.options.get("boundaries", ()), dtype)
    node.require((boundaries[1:] >= boundaries[:-1]).all(), "the boundaries must be sorted")
    return Layer(search.bucketize, [x.shape], search.BucketizeParams(boundaries))
