"""Operators that make a tensor from sizes, a few values, or another tensor's bytes."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.checks import (
    index_dtype,
    index_input,
    moved_input,
    real_zero,
    require_outputs,
    scalar_input,
    sizes_of,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, INTEGERS, NUMBERS, Trait, operator
from qrt.cker.tensor import creation
from qrt.graph import Shape
from qrt.graph.extents import is_live


def _constant(shape: Shape, value: np.ndarray) -> Layer:
    """A Layer that reads no operand, so that it folds."""
    return Layer(creation.constant, [shape], creation.ConstantParams(shape, value), operands=())


@operator("SHAPE", traits=Trait.SHAPE_ONLY | Trait.QUANTIZES | Trait.INDEXING)
def configure_shape(node: Node) -> Layer:
    shape = node.input().shape
    dtype = index_dtype(node)
    sizes = np.array(shape, object) if is_live(shape) else np.array(shape, np.int64).astype(dtype)
    return _constant((len(shape),), sizes)


@operator("RANK", traits=Trait.SHAPE_ONLY)
def configure_rank(node: Node) -> Layer:
    return _constant((), np.array(len(node.input().shape), index_dtype(node)))


@operator("ZEROS_LIKE", traits=Trait.SHAPE_ONLY)
def configure_zeros_like(node: Node) -> Layer:
    return _constant(moved_input(node).shape, real_zero(node))


@operator("RANGE", FLOAT + INTEGERS)
def configure_range(node: Node) -> Layer:
    for position in range(3):
        scalar_input(node, position)
    if node.input(0).data is None or node.input(1).data is None:
        return _live_range(node)
    start, limit, step = (node.value(position).reshape(()) for position in range(3))
    reaches = (step > 0 and start <= limit) or (step < 0 and start >= limit)
    node.require(reaches, f"steps of {step} do not lead from {start} to {limit}")
    if step.dtype.kind == "f":
        count = np.ceil((limit - start) / step)
        node.require(np.isfinite(count), f"steps of {step} from {start} to {limit} never end")
    else:
        count = -((int(start) - int(limit)) // int(step))
    shape = valid_shape(node, [count])
    return Layer(creation.running_range, [shape], creation.RangeParams(start, step, shape[0]), ())


def _live_range(node: Node) -> Layer:
    start, limit, step = node.whole_number(0), node.whole_number(1), node.value(2).reshape(())
    node.whole_number(2)
    node.require(step, "a step is 0")
    distance = (limit - start) * int(np.sign(step))
    node.require(distance >= 0, f"steps of {step} do not lead from {start} to {limit}")
    shape = valid_shape(node, [(distance + abs(int(step)) - 1) // abs(int(step))])
    params = creation.RangeParams(np.array(start, object), step, shape[0])
    return Layer(creation.running_range, [shape], params, ())


@operator("ONE_HOT", data_input=2)
def configure_one_hot(node: Node) -> Layer:
    indices, (depth,) = index_input(node, 0).shape, sizes_of(node, 1, 1)
    scalar_input(node, 2)
    scalar_input(node, 3)
    axis = node.axis(node.options.get("axis", 0), len(indices) + 1)
    shape = valid_shape(node, (*indices[:axis], depth, *indices[axis:]))
    return Layer(creation.one_hot, [shape], creation.OneHotParams(axis, shape[axis]), (0, 2, 3))


@operator("BROADCAST_ARGS", INTEGERS)
def configure_broadcast_args(node: Node) -> Layer:
    shape = max(moved_input(node, position, rank=1).shape for position in (0, 1))
    return Layer(creation.broadcast_sizes, [shape], operands=(0, 1))


@operator("BITCAST", (*NUMBERS, "complex64", "complex128", "bool"))
def configure_bitcast(node: Node) -> Layer:
    """A last axis counts the narrower values that make up each wider one."""
    require_outputs(node, (*NUMBERS, "complex64", "complex128"))
    x, dtype = node.input(), node.output.dtype
    shape = x.shape
    if x.dtype.itemsize > dtype.itemsize:
        shape += (x.dtype.itemsize // dtype.itemsize,)
    elif x.dtype.itemsize < dtype.itemsize:
        parts = dtype.itemsize // x.dtype.itemsize
        node.require(shape[-1:] == (parts,), f"the last axis must have size {parts}")
        shape = shape[:-1]
    return Layer(creation.bitcast, [valid_shape(node, shape)], creation.BitcastParams(dtype))
