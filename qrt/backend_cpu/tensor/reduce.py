"""Reductions, the indices of extremes, and running sums."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import output_stage
from qrt.backend_cpu.checks import integers_of, moved_input, with_size
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, INTEGERS, QUANTIZED, Trait, operator
from qrt.backend_cpu.scales import affine, is_rescaled
from qrt.cker.arithmetic.rescale import Rescale, Rounding
from qrt.cker.tensor import reduce
from qrt.graph import Shape
from qrt.graph.extents import is_live

_REDUCIBLE = FLOAT + QUANTIZED + INTEGERS
BOOL = ("bool",)
_SUMMING = Trait.QUANTIZES | Trait.LINEAR | Trait.SCALE_EQUIVARIANT


def _reduction(node: Node) -> tuple[tuple[int, ...], int, Shape]:
    """The axes, the number of values behind each result, and the output's shape."""
    shape = moved_input(node).shape
    axes = {node.axis(axis, len(shape)) for axis in node.integers(1)} if shape else set()
    if node.options.get("keep_dims"):
        reduced = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    else:
        reduced = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return tuple(sorted(axes)), math.prod(shape[axis] for axis in axes), reduced


def _scales(node: Node) -> tuple[float, float]:
    moved_input(node)
    return float(affine(node, node.input()).scale), float(affine(node, node.output).scale)


def _quantized(node: Node, rescale: Rescale) -> Layer:
    axes, count, shape = _reduction(node)
    is_product = rescale.rounding is Rounding.WIDE
    fits = rescale.real < 2**30 and rescale.shift < (15 if is_product else 31)
    node.require(fits, "the output's scale is too small for the input's")
    zero_point = node.quantization(node.input()).zero_point
    params = reduce.QuantizedReduceParams(axes, count, zero_point, output_stage(node, rescale))
    return Layer(reduce.quantized_product if is_product else reduce.quantized_sum, [shape], params)


def _plain(node: Node, combine: np.ufunc, initial: float) -> Layer:
    axes, _, shape = _reduction(node)
    params = reduce.ReduceParams(axes, combine, node.output.dtype.type(initial))
    return Layer(reduce.reduce, [shape], params)


@operator("MEAN", _REDUCIBLE, _SUMMING)
def configure_mean(node: Node) -> Layer:
    axes, count, shape = _reduction(node)
    if not is_rescaled(node.input()):
        return Layer(reduce.mean, [shape], reduce.MeanParams(axes, count))
    input_scale, output_scale = _scales(node)
    if is_live([count]):
        layer = _quantized(node, reduce.mean_rescale(input_scale / output_scale, 1))
        return replace(layer, kernel=reduce.quantized_mean)
    return _quantized(node, reduce.mean_rescale(input_scale / output_scale, max(count, 1)))


@operator("REDUCE_ANY", BOOL)
@operator("SUM", _REDUCIBLE + BOOL, _SUMMING)
def configure_sum(node: Node) -> Layer:
    if not is_rescaled(node.input()):
        return _plain(node, np.add, 0)
    input_scale, output_scale = _scales(node)
    return _quantized(node, Rescale.by(input_scale / output_scale))


@operator("REDUCE_ALL", BOOL)
@operator("REDUCE_PROD", _REDUCIBLE + BOOL)
def configure_product(node: Node) -> Layer:
    if not is_rescaled(node.input()):
        return _plain(node, np.multiply, 1)
    (input_scale, output_scale), count = _scales(node), _reduction(node)[1]
    share = input_scale / output_scale ** (1 / count) if count else 1 / output_scale
    return _quantized(node, Rescale.by(share, Rounding.WIDE))


@operator("REDUCE_MAX", _REDUCIBLE + BOOL, Trait.QUANTIZES | Trait.SAME_SCALE)
@operator("REDUCE_MIN", _REDUCIBLE + BOOL, Trait.QUANTIZES | Trait.SAME_SCALE)
def configure_extreme(node: Node) -> Layer:
    x, largest = moved_input(node), node.name == "REDUCE_MAX"
    if is_rescaled(node.input()):
        given, wanted = node.quantization(x), node.quantization(node.output)
        same = (given.scale, given.zero_point) == (wanted.scale, wanted.zero_point)
        node.require(same, "its input and output must have the same scale and zero point")
    combine = np.fmax if largest else np.fmin
    if x.type == "bool":
        return _plain(node, combine, not largest)
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    return _plain(node, combine, limits.min if largest else limits.max)


def _one_axis(node: Node) -> int:
    return node.axis(integers_of(node, 1, 1)[0], len(node.input().shape))


@operator("ARG_MAX", _REDUCIBLE + BOOL, Trait.INT8 | Trait.INDEXING | Trait.RANKS)
@operator("ARG_MIN", _REDUCIBLE + BOOL, Trait.INT8 | Trait.INDEXING | Trait.RANKS)
def configure_arg_extreme(node: Node) -> Layer:
    shape, axis = node.input().shape, _one_axis(node)
    node.require(shape[axis], f"axis {axis} is empty")
    node.require(node.output.type in INTEGERS, "its output must be int32 or int64")
    params = reduce.ArgParams(axis, node.name == "ARG_MAX", node.output.dtype)
    return Layer(reduce.arg_extreme, [with_size(shape, axis)], params)


@operator("CUMSUM", FLOAT + INTEGERS)
def configure_cumsum(node: Node) -> Layer:
    params = reduce.CumsumParams(
        _one_axis(node), node.options["exclusive"], node.options["reverse"]
    )
    return Layer(reduce.cumsum, [moved_input(node).shape], params)
