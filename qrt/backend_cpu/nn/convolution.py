"""Convolutions: plain, grouped, depthwise and transposed, in two and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.arithmetic.products import product_arithmetic
from qrt.backend_cpu.checks import moved_input, require_same_shape, valid_shape
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.nn.window import sliding_window
from qrt.backend_cpu.registry import FLOAT, QUANTIZED, Trait, Weights, operator
from qrt.cker.arithmetic.products import Arithmetic, HybridArithmetic
from qrt.cker.nn import convolution
from qrt.cker.nn.convolution import ConvParams, TransposeConvParams
from qrt.cker.nn.window import Window
from qrt.graph import Shape, Tensor
from qrt.graph.extents import capacities

Kernel = Callable[..., np.ndarray]

_TYPES, _TRAITS = FLOAT + QUANTIZED, Trait.CONVOLUTION | Trait.QUANTIZES


@operator(
    "CONV_2D", _TYPES, _TRAITS | Trait.DYNAMIC_RANGE, weights=Weights(int4_with=(*FLOAT, "int8"))
)
def configure_conv_2d(node: Node) -> Layer:
    x, weights = node.input(0, rank=4), node.input(1, rank=4)
    filters, height, width, depth = weights.shape
    # The reference quantizes a float input symmetrically where one scale serves all the weights.
    scales = np.ones(1) if weights.quantization is None else weights.quantization.scales
    asymmetric = depth != x.shape[3] or bool((scales != scales.flat[0]).any())
    return _forward(node, convolution.conv, (height, width), depth, filters, asymmetric)


@operator("DEPTHWISE_CONV_2D", _TYPES, _TRAITS, weights=Weights(channel_axis=3))
def configure_depthwise_conv_2d(node: Node) -> Layer:
    """The shapes give the depth multiplier: the option of that name is wrong in some files."""
    node.input(0, rank=4)
    leading, height, width, filters = node.input(1, rank=4).shape
    node.require(leading == 1, "the weights must be [1, height, width, channels]")
    return _forward(node, convolution.depthwise_conv, (height, width), 1, filters)


@operator("CONV_3D", FLOAT, Trait.CONVOLUTION)
def configure_conv_3d(node: Node) -> Layer:
    node.input(0, rank=5)
    shape = node.input(1, rank=5).shape
    return _forward(node, convolution.conv_3d, shape[:3], shape[3], shape[4])


@operator("TRANSPOSE_CONV", _TYPES, _TRAITS, data_input=2, weights=Weights(bias_position=3))
def configure_transpose_conv(node: Node) -> Layer:
    x, shape = node.input(2, rank=4), node.input(1, rank=4).shape
    space, window = _requested_space(node, x, shape[1:3], shape[0])
    return transposed_layer(node, convolution.transpose_conv, (2, 1, 3), window, space, shape[0])


@operator("CONV_3D_TRANSPOSE", FLOAT, Trait.CONVOLUTION, data_input=2)
def configure_conv_3d_transpose(node: Node) -> Layer:
    x, shape = node.input(2, rank=5), node.input(1, rank=5).shape
    space, window = _requested_space(node, x, shape[:3], shape[3])
    return transposed_layer(node, convolution.transpose_conv_3d, (2, 1, 3), window, space, shape[3])


def _forward(
    node: Node, kernel: Kernel, size: Shape, depth: int, filters: int, asymmetric: bool = True
) -> Layer:
    """Each of the `filters` reads `depth` of the input's channels."""
    x = node.input(0)
    groups = x.shape[-1] // depth if depth else 0
    node.require(
        groups and groups * depth == x.shape[-1] and filters and filters % groups == 0,
        f"{filters} filters of {depth} channels do not fit an input of {x.shape[-1]} channels",
    )
    window = sliding_window(node, x.shape[1:-1], size)
    params = ConvParams(window, groups, _arithmetic(node, (0, 1, 2), filters, asymmetric))
    if node.numerics.fine_hybrid_inputs:
        params = _with_finer_input(params, depth)
    shape = (x.shape[0], *window.output, filters)
    taps = math.prod(shape[:-1]) * math.prod(size)
    work, reads = taps * depth * filters, taps * x.shape[-1]
    return Layer(kernel, [shape], params, (0, 1, 2), multiply_adds=work, window_reads=reads)


def _with_finer_input(params: ConvParams, depth: int) -> ConvParams:
    """The cases where a hybrid convolution can do better than one scale for a whole image."""
    arithmetic, window = params.arithmetic, params.window
    if not isinstance(arithmetic, HybridArithmetic):
        return params
    is_pointwise = params.groups == 1 and set(window.size + window.stride) == {1}
    if depth == 1 and (params.groups > 1 or is_pointwise):  # Such sums are as quick in floats.
        return replace(params, arithmetic=replace(arithmetic, keeps_float_input=True))
    return replace(params, scales_each_pixel=is_pointwise)


def _requested_space(node: Node, x: Tensor, size: Shape, filters: int) -> tuple[Shape, Window]:
    """The output size that input 0 asks for, and the window that leads from it back to x."""
    shape = node.sizes(0)
    problem = f"the output shape {list(shape)} must have rank {len(x.shape)} and {filters} channels"
    node.require(len(shape) == len(x.shape) and min(capacities(shape)) >= 0, problem)
    node.require(shape[-1] == filters, problem)
    space = valid_shape(node, shape[1:-1])
    window = sliding_window(node, space, size)
    problem = f"the output shape {list(shape)} needs an input of size {list(window.output)}"
    require_same_shape(node, window.output, x.shape[1:-1], problem)
    return space, window


def transposed_layer(
    node: Node, kernel: Kernel, operands: Shape, window: Window, space: Shape, filters: int
) -> Layer:
    x, weights = node.input(operands[0]), node.input(operands[1])
    node.require(
        weights.size and weights.shape[-1] == x.shape[-1],
        f"the weights {weights} do not fit an input of {x.shape[-1]} channels",
    )
    params = TransposeConvParams(window, space, _arithmetic(node, operands, filters))
    taps = math.prod(x.shape[:-1]) * math.prod(window.size)
    work, reads = taps * x.shape[-1] * filters, taps * filters
    shape = valid_shape(node, (x.shape[0], *space, filters))
    return Layer(kernel, [shape], params, operands, multiply_adds=work, window_reads=reads)


def _arithmetic(node: Node, operands: Shape, filters: int, asymmetric: bool = True) -> Arithmetic:
    x = moved_input(node, operands[0])
    return product_arithmetic(
        node,
        x,
        node.input(operands[1]),
        node.optional(operands[2]),
        filters,
        asymmetric=asymmetric,
        float32_scale_product=x.type == "uint8" and node.numerics.float32_scale_product,
    )
