"""From the quantization of a node's tensors to checked scales, zero points and factors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.backend_cpu.layer import Node
from qrt.backend_cpu.registry import QUANTIZED
from qrt.cker.arithmetic.quantize import QuantizeParams
from qrt.cker.arithmetic.rescale import Rescale
from qrt.graph import Tensor, is_quantized

Real = float | np.floating | np.ndarray

NARROW_LIMITS = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15)}


def is_rescaled(tensor: Tensor) -> bool:
    """Whether arithmetic heeds its scale. Like the peers, it takes wider integers as they are."""
    return is_quantized(tensor) and tensor.type in QUANTIZED


def integer_limits(tensor: Tensor) -> tuple[int, int]:
    limits = np.iinfo(tensor.dtype)
    return NARROW_LIMITS.get(tensor.type, (limits.min, limits.max))


def affine(node: Node, tensor: Tensor) -> QuantizeParams:
    """A tensor's one scale and zero point, checked."""
    quantization, (low, high) = node.quantization(tensor), integer_limits(tensor)
    scale, zero_point = np.float32(quantization.scale), quantization.zero_point
    node.require(
        low <= zero_point <= high, f"tensor {tensor.name!r} cannot have zero point {zero_point}"
    )
    return QuantizeParams(scale, zero_point, low, high, tensor.dtype)


def ratio_precision(node: Node) -> type[np.floating]:
    return np.float32 if node.numerics.float32_scale_ratio else np.float64


def scale_ratio(node: Node, factors: Sequence[Real], divisors: Sequence[Real] = ()) -> Rescale:
    """The product of `factors`, over that of `divisors` and the output's scale."""
    precision = ratio_precision(node)
    below = [*divisors, affine(node, node.output).scale]
    ratio = np.array(factors, precision).prod() / np.array(below, precision).prod()
    return checked_rescale(node, ratio)


def checked_rescale(node: Node, real: Real) -> Rescale:
    factor = float(real)
    node.require(np.isfinite(factor), f"its scales give a factor of {factor}")
    return Rescale.by(factor)


def unwrapped(node: Node, rescale: Rescale) -> Rescale:
    """For a kernel that reckons with the shift, which must then be the factor's true one."""
    node.require(rescale.real < 2**30, "the output's scale is too small for the input's")
    return rescale
