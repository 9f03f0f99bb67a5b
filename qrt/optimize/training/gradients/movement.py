"""Data movement and reductions. Reductions keep their axes, as `batching` writes them."""

from __future__ import annotations

import numpy as np

from qrt.optimize.training.gradients.rules import Gradients, gradient
from qrt.optimize.training.trace import Applied, Symbol, concatenate, split


@gradient("RESHAPE")
def _reshape(op: Applied, dy: Symbol) -> Gradients:
    return [dy.reshape(*op.input().shape)]


@gradient("TRANSPOSE")
def _transpose(op: Applied, dy: Symbol) -> Gradients:
    return [dy.transpose(*np.argsort(op.params.permutation).tolist())]


@gradient("BROADCAST_TO")
def _broadcast_to(op: Applied, dy: Symbol) -> Gradients:
    return [dy.sum_to(op.input().shape)]


@gradient("STRIDED_SLICE")
def _strided_slice(op: Applied, dy: Symbol) -> Gradients:
    (piece,) = op.params.pieces
    return [dy.spread([span.as_slice() for span in piece], op.input().shape)]


@gradient("PAD", "PADV2")
def _pad(op: Applied, dy: Symbol) -> Gradients:
    return [dy.pad([(-before, -after) for before, after in op.params.widths])]


@gradient("CONCATENATION")
def _concatenation(op: Applied, dy: Symbol) -> Gradients:
    axis = op.params.axis
    return split(dy, [shape[axis] for shape in op.params.shapes], axis)


@gradient("SPLIT_V")
def _split(op: Applied, *diffs: Symbol) -> Gradients:
    return [concatenate(diffs, axis=len(op.params.pieces[0]) - 1)]


@gradient("GATHER")
def _gather_rows(op: Applied, dy: Symbol) -> Gradients:
    table, rows = op.input(0), op.input(1)
    return [dy.apply("UNSORTED_SEGMENT_SUM", rows, table.shape[:1])]


@gradient("SUM")
def _sum(op: Applied, dy: Symbol) -> Gradients:
    return [dy.broadcast_to(op.input().shape)]


@gradient("MEAN")
def _mean(op: Applied, dy: Symbol) -> Gradients:
    return [(dy / op.params.count).broadcast_to(op.input().shape)]


@gradient("REDUCE_MAX", "REDUCE_MIN")
def _extreme(op: Applied, dy: Symbol) -> Gradients:
    """Values that tie share the gradient."""
    winners = op.input().equals(op.output).select(1, 0)
    return [winners * (dy / winners.sum(*op.params.axes))]


@gradient("REDUCE_PROD")
def _product(op: Applied, dy: Symbol) -> Gradients:
    """The product of the other values, which is not the result over x where there are zeros."""
    x, axes = op.input(), op.params.axes
    zeros, nonzero = x.equals(0).select(1, 0), x.equals(0).select(1, x)
    others = nonzero.apply("REDUCE_PROD", axes, keep_dims=True) / nonzero
    return [zeros.sum(*axes).equals(zeros).select(dy * others, 0)]


@gradient("CUMSUM")
def _cumsum(op: Applied, dy: Symbol) -> Gradients:
    options = {**op.options, "reverse": not op.options["reverse"]}
    return [dy.apply("CUMSUM", op.input(1), **options)]
