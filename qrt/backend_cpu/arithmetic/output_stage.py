"""From an operator's output tensor and fused activation to its clamp and output stage."""

from __future__ import annotations

import math

import numpy as np

from qrt.backend_cpu.layer import Node
from qrt.cker.arithmetic.fixed_point import round_half_away
from qrt.cker.arithmetic.rescale import OutputStage, Rescale

ACTIVATION_RANGES = {  # of the clamps, as operators or fused into one
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


def activation_range(node: Node) -> tuple[float, float]:
    """The real bounds of the fused activation. Like the peers, this ignores TANH and SIGN_BIT."""
    activation = node.options.get("fused_activation_function", "NONE")
    return ACTIVATION_RANGES.get(activation, (-math.inf, math.inf))


def quantized_range(node: Node, bounds: tuple[float, float] | None = None) -> tuple[int, int]:
    """Real bounds, by default the fused activation's, in the output's integers."""
    quantization, limits = node.quantization(node.output), np.iinfo(node.output.dtype)
    with np.errstate(over="ignore"):
        steps = np.array(bounds or activation_range(node), np.float32) / quantization.scales.flat[0]
    finite = np.clip(steps, -(2.0**40), 2.0**40)
    low, high = (int(step) + quantization.zero_point for step in round_half_away(finite))
    return min(max(low, limits.min), limits.max), max(min(high, limits.max), limits.min)


def output_stage(node: Node, rescale: Rescale) -> OutputStage:
    zero_point = node.quantization(node.output).zero_point
    return OutputStage(rescale, zero_point, *quantized_range(node), node.output.dtype)


def require_output_quantization(node: Node, scale: float, zero_point: int) -> None:
    """For a kernel whose arithmetic implies the output's quantization."""
    given = node.quantization(node.output)
    node.require(
        math.isclose(given.scale, scale, rel_tol=1e-3) and given.zero_point == zero_point,
        f"its output must have scale {scale} and zero point {zero_point}",
    )
