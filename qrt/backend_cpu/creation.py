"""Operators that make a tensor from sizes and a few values."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import operator
from qrt.backend_cpu.shape_rules import index_dtype
from qrt.cker.views import identity


def _known(value: np.ndarray) -> Layer:
    """A Layer that reads no operand, so that it folds."""
    return Layer(identity, [value.shape], value, operands=())


@operator("SHAPE")
def configure_shape(node: Node) -> Layer:
    return _known(np.array(node.input().shape).astype(index_dtype(node)))


@operator("RANK")
def configure_rank(node: Node) -> Layer:
    return _known(np.array(len(node.input().shape), index_dtype(node)))
