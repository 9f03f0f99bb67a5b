"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.arithmetic.products import product_arithmetic
from qrt.backend_cpu.checks import common_shape
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, QUANTIZED, Trait, Weights, operator
from qrt.cker.arithmetic.fixed_point import INT32_MAX, INT32_MIN
from qrt.cker.arithmetic.products import Arithmetic, HybridArithmetic, IntegerArithmetic
from qrt.cker.arithmetic.rescale import OutputStage, Rescale, Rounding
from qrt.cker.nn import matmul
from qrt.cker.nn.matmul import BatchMatMulParams, FullyConnectedParams

# The fused activations that are no clamp. Only FULLY_CONNECTED applies them.
CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "TANH": np.tanh,
    "SIGN_BIT": lambda y: np.signbit(y).astype(np.float32),
}

_INPUT_BLOCK_SIZES = (64, 32)  # A larger block is quicker, and a smaller one more accurate.


@operator(
    "FULLY_CONNECTED",
    FLOAT + QUANTIZED,
    Trait.MATMUL | Trait.QUANTIZES | Trait.DYNAMIC_RANGE,
    weights=Weights(int4_with=(*FLOAT, "int8", "int16")),
)
def configure_fully_connected(node: Node) -> Layer:
    if node.options.get("weights_format", "DEFAULT") != "DEFAULT":
        return _shuffled(node)
    weights = node.input(1)
    # LiteRT's kernels for int16 weights and for sparse ones still round in fixed point.
    in_float64 = (
        node.numerics.float64_fully_connected
        and weights.type != "int16"
        and not (weights.sparsity and node.output.type == "int8")
    )
    layer = _dense(node, Rounding.FLOAT64 if in_float64 else None)
    activation = node.options.get("fused_activation_function")
    if activation not in CURVES:
        return layer
    if node.output.type != "float32":
        raise node.unsupported(f"a fused {activation} on integers")
    curve = CURVES[activation]
    return replace(layer, kernel=lambda *arguments: curve(matmul.fully_connected(*arguments)))


def _dense(node: Node, rounding: Rounding | None) -> Layer:
    x, weights = node.input(0), node.input(1, rank=2)
    units, depth = weights.shape
    rows = matmul.row_count(x.shape, depth)
    keep_dims = node.options.get("keep_num_dims")
    node.require(
        x.shape[-1:] == (depth,) if keep_dims else rows * depth == x.size,
        f"the input must be rows of {depth} values, like the weights",
    )
    blockwise = weights.quantization is not None and weights.quantization.block_size > 0
    arithmetic = product_arithmetic(
        node,
        x,
        weights,
        node.optional(2),
        units,
        asymmetric=blockwise or bool(node.options.get("asymmetric_quantize_inputs")),
        float32_scale_product=node.numerics.float32_scale_product,
        rounding=rounding,
    )
    takes_blocks = node.numerics.hybrid_input_blocks and weights.has_data
    if takes_blocks and isinstance(arithmetic, HybridArithmetic):
        arithmetic = _with_input_blocks(arithmetic, depth)
    shape = (*x.shape[:-1], units) if keep_dims else (rows, units)
    params = FullyConnectedParams(arithmetic)
    return Layer(matmul.fully_connected, [shape], params, (0, 1, 2), multiply_adds=x.size * units)


def _with_input_blocks(arithmetic: HybridArithmetic, depth: int) -> HybridArithmetic:
    """Where no block divides the depth, a zero point is the next best thing."""
    size = arithmetic.block_size or next((n for n in _INPUT_BLOCK_SIZES if depth % n == 0), 0)
    return replace(arithmetic, input_block_size=size, asymmetric=not size)


def _shuffled(node: Node) -> Layer:
    x, weights = node.input(0), node.input(1, rank=2)
    types = [tensor.type for tensor in (x, weights, *node.outputs)]
    node.require(
        types == ["uint8", "uint8", "int16", "uint8"],
        "shuffled weights need uint8 operands, an int16 output and a uint8 scratch output",
    )
    units, depth = weights.shape
    node.require(units % 4 == 0 and depth % 16 == 0, "shuffled weights come in tiles of 4 by 16")
    layer = _dense(replace(node, outputs=node.outputs[:1]), None)
    shapes = [*(layer.shapes or ()), x.shape]
    return replace(layer, kernel=matmul.shuffled_fully_connected, shapes=shapes)


@operator("BATCH_MATMUL", (*FLOAT, "int8", "int16"), Trait.MATMUL | Trait.QUANTIZES)
def configure_batch_matmul(node: Node) -> Layer:
    x, y = node.input(0), node.input(1)
    node.require(min(len(x.shape), len(y.shape)) >= 2, "both inputs must have rank 2 or more")
    adj_x, adj_y = bool(node.options.get("adj_x")), bool(node.options.get("adj_y"))
    rows, depth = x.shape[:-3:-1] if adj_x else x.shape[-2:]
    y_depth, columns = y.shape[:-3:-1] if adj_y else y.shape[-2:]
    node.require(depth == y_depth, f"rows of {depth} cannot multiply columns of {y_depth}")
    problem = "the inputs' batch dimensions do not broadcast"
    shape = (*common_shape(node, [x.shape[:-2], y.shape[:-2]], problem), rows, columns)

    arithmetic: Arithmetic
    if (x.type, y.type, node.output.type) == ("int8", "int8", "int32"):  # the stored values' sums
        unscaled = Rescale.by(1.0, Rounding.FLOAT64)
        stage = OutputStage(unscaled, 0, INT32_MIN, INT32_MAX, node.output.dtype)
        arithmetic = IntegerArithmetic(0, 0, stage)
    else:
        arithmetic = product_arithmetic(
            node,
            x,
            y,
            None,
            columns,
            asymmetric=bool(node.options.get("asymmetric_quantize_inputs")),
            float32_scale_product=node.numerics.float32_scale_product,
        )
    params = BatchMatMulParams(adj_x, adj_y, arithmetic)
    multiply_adds = math.prod(shape) * depth
    return Layer(matmul.batch_matmul, [shape], params, (0, 1), multiply_adds=multiply_adds)
