"""Operators that pad, crop or spread out their input."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import QUANTIZED, operator
from qrt.backend_cpu.shape_rules import (
    integers_of,
    moved_input,
    scalar_input,
    valid_shape,
    zero_of,
)
from qrt.cker import padding


def _widths(node: Node, position: int, axes: int) -> padding.Widths:
    flat = integers_of(node, position, 2 * axes)
    node.require(min(flat, default=0) >= 0, f"input {position} has a negative width")
    return tuple(zip(flat[::2], flat[1::2]))


def _real_zero(node: Node) -> np.ndarray:
    output = node.output
    if output.quantization is None or output.type not in QUANTIZED:
        return zero_of(output)
    zero_point, limits = output.quantization.zero_point, np.iinfo(output.dtype)
    node.require(limits.min <= zero_point <= limits.max, f"the zero point is no {output.type}")
    return np.array(zero_point, output.dtype)


@operator("PAD")
@operator("PADV2")
def configure_pad(node: Node) -> Layer:
    shape = moved_input(node).shape
    widths, value = _widths(node, 1, len(shape)), _real_zero(node)
    if node.optional(2) is not None:
        scalar_input(node, 2)
        value = node.value(2).reshape(())
    padded = valid_shape(node, padding.padded_shape(shape, widths))
    return Layer(padding.pad, [padded], padding.PadParams(widths, value))
