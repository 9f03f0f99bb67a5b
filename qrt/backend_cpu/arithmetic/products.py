"""From the types and quantization of a product's tensors to its arithmetic."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import activation_range, output_stage
from qrt.backend_cpu.layer import Node
from qrt.cker.arithmetic.products import (
    Arithmetic,
    FloatArithmetic,
    HybridArithmetic,
    IntegerArithmetic,
)
from qrt.cker.arithmetic.rescale import Rescale, Rounding
from qrt.errors import ModelError, UnsupportedError
from qrt.graph import Quantization, Tensor

SIGNED_WEIGHTS = {"int8": 8, "int4": 4, "int2": 2}  # with their bits

# input type: the types that its weights, its bias and its output may have
OPERAND_TYPES = {
    "float32": (("float32", "uint8", *SIGNED_WEIGHTS), ("float32",), ("float32",)),
    "uint8": (("uint8",), ("int32",), ("uint8", "int16")),
    "int8": ((*SIGNED_WEIGHTS,), ("int32",), ("int8",)),
    "int16": (("int16", *SIGNED_WEIGHTS), ("int32", "int64"), ("int16",)),
}


def product_arithmetic(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    channels: int,
    *,
    asymmetric: bool = True,
    float32_scale_product: bool = False,
    rounding: Rounding | None = None,
) -> Arithmetic:
    """`asymmetric` is the reference's choice for hybrid arithmetic, and the rest is for integers.

    The default rounding is the one that suits the accumulator's width.
    """
    roles = {"weights": weights, "bias": bias, "output": node.output}
    for (role, tensor), types in zip(roles.items(), OPERAND_TYPES[x.type]):
        if tensor is not None and tensor.type not in types:
            raise node.unsupported(f"{x.type} input with {tensor.type} {role}")
    if bias is not None and bias.size != channels:
        raise ModelError(f"the bias must have {channels} values, but is {bias}")
    if weights.type == "float32":
        return FloatArithmetic(*activation_range(node))

    quantization = _weight_quantization(node, x, weights, channels)
    scales: np.ndarray = quantization.stored_scales.reshape(() if quantization.per_tensor else -1)
    if x.type == "float32":
        has_zero_points = weights.type in SIGNED_WEIGHTS and quantization.zero_points.any()
        if has_zero_points and node.numerics.fine_hybrid_inputs:  # The references ignore them.
            raise UnsupportedError(
                f"the dynamic-range weights {weights.name!r} have zero points, which TFLite does "
                "not apply: quantize them symmetrically, or put a DEQUANTIZE after them"
            )
        block_size, (low, high) = quantization.block_size, activation_range(node)
        scales = scales.reshape(channels, -1) if block_size else scales
        asymmetric = asymmetric or node.numerics.fine_hybrid_inputs
        zero_point_last = node.numerics.hybrid_zero_point_last
        bits = SIGNED_WEIGHTS.get(weights.type, 8)
        return HybridArithmetic(scales, asymmetric, block_size, low, high, zero_point_last, bits)

    precision = np.float32 if float32_scale_product and quantization.per_tensor else np.float64
    scale_product = np.multiply(node.quantization(x).scale, scales, dtype=precision)
    real = scale_product.astype(np.float64) / node.quantization(node.output).scale
    if rounding is None:
        rounding = Rounding.WIDE if _sums_in_int64(node, x, weights, bias) else Rounding.DOUBLE
    largest = 2.0**30 if rounding is Rounding.FLOAT64 else np.inf
    node.require(
        ((real >= 0) & (real < largest)).all(),
        f"input scale * weight scale / output scale must be in [0, {largest:.0f})",
    )
    node.require(
        (quantization.zero_points == quantization.zero_point).all(),
        "the weights' channels must share one zero point",
    )
    stage = output_stage(node, Rescale.by(real, rounding))
    return IntegerArithmetic(node.quantization(x).zero_point, quantization.zero_point, stage)


def _weight_quantization(node: Node, x: Tensor, weights: Tensor, channels: int) -> Quantization:
    quantization = weights.quantization
    if quantization is None:
        raise ModelError(f"the weights {weights.name!r} need a scale")
    count, block_size = quantization.stored_scales.size, quantization.block_size
    if not block_size:
        node.require(
            count in (1, channels), f"the weights need 1 or {channels} scales, not {count}"
        )
    elif node.name != "FULLY_CONNECTED" or x.type != "float32":
        raise node.unsupported("blockwise quantization, but for FULLY_CONNECTED on float32,")
    elif quantization.zero_points.any():
        raise node.unsupported("blockwise quantization with zero points")
    else:
        node.require(
            weights.shape[-1] % block_size == 0 and 0 < count * block_size == weights.size,
            f"{count} blocks of {block_size} do not cover the rows of {weights}",
        )
    return quantization


def _sums_in_int64(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None) -> bool:
    if x.type != "int16":
        return False
    if node.name in ("DEPTHWISE_CONV_2D", "BATCH_MATMUL") or weights.type == "int16":
        return True
    if bias is not None:
        return bias.type == "int64"
    declared_int32 = node.options.get("quantized_bias_type") == "INT32"
    return node.numerics.int64_sums_without_bias and not declared_int32
