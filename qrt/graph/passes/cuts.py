"""Follow the key axis of attention from an operator's result back to its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrt.graph import OMITTED, Operator, Tensor

# The elementwise operators that exporters use on masks, scores and caches, on real numbers.
ELEMENTWISE = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "ABS": np.abs,
    "NEG": np.negative,
    "TANH": np.tanh,
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "LOGICAL_NOT": np.logical_not,
}
SELECTS = "SELECT", "SELECT_V2"
CONVERSIONS = "CAST", "QUANTIZE", "DEQUANTIZE"
RESHAPES = "RESHAPE", "EXPAND_DIMS", "SQUEEZE"


class Cut(NamedTuple):
    """A tensor, and its key axis as a negative index, which broadcasting keeps."""

    tensor: int
    axis: int

    def size(self, tensors: Sequence[Tensor]) -> int:
        """Along that axis."""
        shape = () if self.tensor == OMITTED else tensors[self.tensor].shape
        return shape[self.axis] if len(shape) >= -self.axis else 1


def operand_cuts(maker: Operator, axis: int, tensors: Sequence[Tensor]) -> dict[int, Cut]:
    """By position among its inputs. There are none if a cut of its result cannot pass it."""
    if maker.is_custom or len(maker.outputs) != 1 or not maker.inputs:
        return {}
    size = tensors[maker.outputs[0]].shape[axis]
    axes = _operand_axes(maker, axis, tensors)
    cuts = {at: Cut(maker.inputs[at], own) for at, own in axes.items()}
    return {at: cut for at, cut in cuts.items() if cut.size(tensors) == size}


def _operand_axes(maker: Operator, axis: int, tensors: Sequence[Tensor]) -> dict[int, int]:
    name, count, result = maker.name, len(maker.inputs), tensors[maker.outputs[0]].shape
    rank = len(result)
    if name in (*ELEMENTWISE, *SELECTS, *CONVERSIONS):
        return dict.fromkeys(range(count), axis)
    if name == "CONCATENATION" and maker.options["axis"] % rank != axis % rank:
        return dict.fromkeys(range(count), axis)
    if name in ("SOFTMAX", "BROADCAST_TO", "TILE"):
        return {0: axis}
    if name == "BATCH_MATMUL" and count == 2 and axis == -1:
        return {1: -2 if maker.options["adj_y"] else -1}
    if name == "BATCH_MATMUL" and count == 2 and axis == -2:
        return {0: -1 if maker.options["adj_x"] else -2}
    if name == "TRANSPOSE" and count == 2:
        order = tensors[maker.inputs[1]].data
        if order is not None and order.shape == (rank,):
            return {0: int(order[axis]) % rank - rank}
    if name in RESHAPES:
        shape, inner = tensors[maker.inputs[0]].shape, math.prod(result[axis:])
        for at in range(-len(shape), 0):
            if shape[at] == result[axis] and math.prod(shape[at:]) == inner:
                return {0: at}
    return {}
