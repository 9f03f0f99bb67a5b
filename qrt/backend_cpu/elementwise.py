"""What the Layers of the elementwise operators have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.backend_cpu.registry import QUANTIZED
from qrt.cker.functions import in_bfloat16
from qrt.cker.quantize import QuantizeParams
from qrt.cker.rescale import Rescale
from qrt.graph import Shape, Tensor, is_quantized

Real = float | np.floating | np.ndarray

FLOATS = ("float32", "float16", "bfloat16")
NARROW_LIMITS = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15)}


def elementwise(node: Node, kernel: Callable[..., Any], params: Any = None) -> Layer:
    """A Layer that reads all the inputs, and broadcasts them."""
    if node.output.type == "bfloat16":
        kernel = functools.partial(in_bfloat16, kernel)
    positions = range(len(node.inputs))
    return Layer(kernel, [broadcast_shape(node)], params, positions, Role.ELEMENTWISE)


def broadcast_shape(node: Node) -> Shape:
    shapes = [node.input(at).shape for at in range(len(node.inputs))]
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes))]
    node.require(all(len(sizes) <= 1 for sizes in axes), "the inputs' shapes do not broadcast")
    return tuple(max(sizes, default=1) for sizes in axes)


def require_types(node: Node, *inputs: str, output: str) -> None:
    given = [node.input(at).type for at in range(len(node.inputs))]
    node.require(given == list(inputs), f"its inputs must be {', '.join(inputs)}")
    node.require(node.output.type == output, f"its output must be {output}, not {node.output.type}")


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


def scale_ratio(node: Node, factors: Sequence[Real], divisors: Sequence[Real] = ()) -> Rescale:
    """The product of `factors`, over that of `divisors` and the output's scale."""
    precision = np.float32 if node.numerics.float32_scale_ratio else np.float64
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
