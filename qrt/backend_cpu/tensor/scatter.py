"""Operators that write or combine values at indices."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qrt.backend_cpu.checks import (
    index_input,
    moved_input,
    require_same_shape,
    scalar_input,
    shaped_input,
    sizes_of,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, INTEGERS, NUMBERS, operator
from qrt.cker.tensor import scatter
from qrt.graph.extents import minimum

SEGMENT_REDUCTIONS: dict[str, np.ufunc] = {
    "UNSORTED_SEGMENT_SUM": np.add,
    "UNSORTED_SEGMENT_PROD": np.multiply,
    "UNSORTED_SEGMENT_MAX": np.fmax,
    "UNSORTED_SEGMENT_MIN": np.fmin,
}


@operator("SCATTER_ND", (*NUMBERS, "bool"), data_input=1)
def configure_scatter_nd(node: Node) -> Layer:
    indices, shape = index_input(node, 0).shape, valid_shape(node, node.sizes(2))
    fits = indices and indices[-1] <= len(shape)
    node.require(fits, f"the indices' last axis must hold at most {len(shape)} coordinates")
    moved_input(node, 1)
    shaped_input(node, 1, indices[:-1] + shape[indices[-1] :])
    return Layer(scatter.scatter_nd, [shape], scatter.ScatterParams(shape), (0, 1))


@operator("SPARSE_TO_DENSE", data_input=2)
def configure_sparse_to_dense(node: Node) -> Layer:
    indices, shape = index_input(node, 0), valid_shape(node, node.sizes(1))
    node.require(len(indices.shape) <= 2, "the indices must have rank 2 or less")
    count, depth = indices.shape if len(indices.shape) == 2 else (indices.size, 1)
    node.require(depth == len(shape), f"{depth} coordinates do not fit shape {list(shape)}")
    if moved_input(node, 2).shape:
        shaped_input(node, 2, (count,))
    scalar_input(node, 3)
    return Layer(scatter.sparse_to_dense, [shape], scatter.ScatterParams(shape), (0, 2, 3))


@operator("DYNAMIC_UPDATE_SLICE")
def configure_dynamic_update_slice(node: Node) -> Layer:
    shape = moved_input(node).shape
    update = moved_input(node, 1, rank=len(shape)).shape
    for size, whole in zip(update, shape):
        node.require(size <= whole, "the update is larger than the input")
    index_input(node, 2)
    shaped_input(node, 2, (len(shape),))
    return Layer(scatter.update_slice, [shape], operands=(0, 1, 2))


@operator("MATRIX_DIAG", (*NUMBERS, "bool"))
def configure_matrix_diag(node: Node) -> Layer:
    shape = moved_input(node).shape
    node.require(shape, "the diagonal needs an axis")
    return Layer(scatter.diagonal_matrix, [valid_shape(node, shape + shape[-1:])])


@operator("MATRIX_SET_DIAG")
def configure_matrix_set_diag(node: Node) -> Layer:
    shape = moved_input(node).shape
    node.require(len(shape) >= 2, "a matrix needs two axes")
    moved_input(node, 1)
    shaped_input(node, 1, (*shape[:-2], minimum(*shape[-2:])))
    return Layer(scatter.set_diagonal, [shape], operands=(0, 1))


def _segments(node: Node, combine: np.ufunc, count: int) -> Layer:
    x, segments = moved_input(node), index_input(node, 1).shape
    problem = "the ids must match the data's first axes"
    require_same_shape(node, x.shape[: len(segments)], segments, problem)
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    extremes: dict[np.ufunc, object] = {np.fmax: limits.min, np.fmin: limits.max}
    empty = np.array(extremes.get(combine, combine.identity), x.dtype)
    shape = valid_shape(node, (count, *x.shape[len(segments) :]))
    params = scatter.SegmentParams(combine, empty, shape[0])
    return Layer(scatter.reduce_segments, [shape], params, (0, 1))


@operator("SEGMENT_SUM", FLOAT + INTEGERS)
def configure_segment_sum(node: Node) -> Layer:
    ids = index_input(node, 1, rank=1)
    if ids.data is None and node.planning:
        layer = _segments(node, np.add, node.planning.last_value(ids) + 1)
        return replace(layer, kernel=scatter.reduce_sorted_segments)
    segments = node.value(1)
    scatter.require_sorted(segments)
    return _segments(node, np.add, int(segments[-1]) + 1 if segments.size else 0)


def configure_unsorted_segment(node: Node) -> Layer:
    return _segments(node, SEGMENT_REDUCTIONS[node.name], sizes_of(node, 2, 1)[0])


for _name in SEGMENT_REDUCTIONS:
    operator(_name, FLOAT + INTEGERS)(configure_unsorted_segment)
