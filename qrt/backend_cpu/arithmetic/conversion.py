"""Operators that change how values are stored: CAST, QUANTIZE, DEQUANTIZE and FAKE_QUANT."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.backend_cpu.arithmetic.elementwise import elementwise
from qrt.backend_cpu.checks import require_outputs
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, FLOATS, INTEGERS, QUANTIZED, Trait, operator
from qrt.backend_cpu.scales import NARROW_LIMITS, affine, checked_rescale, integer_limits
from qrt.cker.arithmetic import quantize as kernels
from qrt.cker.arithmetic.functions import CastParams, cast
from qrt.cker.arithmetic.lookup import LookupParams, every_value, lookup
from qrt.cker.arithmetic.quantize import QuantizeParams
from qrt.cker.arithmetic.rescale import OutputStage
from qrt.graph import Shape, Tensor

_STORED = (*QUANTIZED, *NARROW_LIMITS, "int32")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_CASTABLE = (
    *(*FLOATS, "float64", "complex64", "complex128", "bool"),
    *(*QUANTIZED, *INTEGERS, "uint16", "uint32", "uint64", *NARROW_LIMITS),
)


def _source(node: Node) -> Tensor:
    node.require(len(node.inputs) == 1, f"it needs one input, not {len(node.inputs)}")
    return node.input()


@operator("CAST", (*_CASTABLE, *_FLOAT8))
def configure_cast(node: Node) -> Layer:
    _source(node)
    require_outputs(node, _CASTABLE)
    output = node.output
    saturates = node.numerics.saturating_cast or output.type in NARROW_LIMITS
    limits = integer_limits(output) if saturates and output.dtype.kind in "iu" else None
    return elementwise(node, cast, CastParams(output.dtype, limits))


@operator("QUANTIZE", (*FLOAT, *QUANTIZED, "int32"))
def configure_quantize(node: Node) -> Layer:
    x = _source(node)
    if x.type == "float32":
        require_outputs(node, (*QUANTIZED, *NARROW_LIMITS))
        return _by_scales(node, node.output, kernels.quantize)
    require_outputs(node, _STORED)
    source, target = affine(node, x), affine(node, node.output)
    rescale = checked_rescale(node, float(source.scale) / float(target.scale))
    output = OutputStage(rescale, int(target.zero_point), target.low, target.high, target.dtype)
    params = kernels.RequantizeParams(int(source.zero_point), output)
    if x.dtype.itemsize > 1:
        return elementwise(node, kernels.requantize, params)
    return elementwise(node, lookup, LookupParams(kernels.requantize(params, every_value(x.dtype))))


@operator("DEQUANTIZE", ("float16", "bfloat16", *_FLOAT8, *_STORED), Trait.DECODES)
def configure_dequantize(node: Node) -> Layer:
    require_outputs(node, FLOAT)
    x = _source(node)
    if x.dtype.kind == "f":
        return configure_cast(node)
    return _by_scales(node, x, kernels.dequantize)


def _by_scales(node: Node, stored: Tensor, kernel: Callable[..., np.ndarray]) -> Layer:
    """Applies the quantization of `stored`: per tensor, per channel or per block."""
    quantization, x = stored.quantization, node.input()
    if quantization is None or quantization.per_tensor:
        return elementwise(node, kernel, affine(node, stored))
    scales, block = quantization.scales, quantization.block_size
    if block:
        fits = x.shape and x.shape[-1] % block == 0 and scales.size * block == x.size
        node.require(fits, f"{scales.size} blocks of {block} do not cover {x}")
        view: Shape = (scales.size, block)
        axis = 0
    else:
        view, axis = x.shape, node.axis(quantization.axis, len(x.shape))
        node.require(view[axis] == scales.size, f"axis {axis} of {x} has {scales.size} scales")
    along_axis = (-1, *[1] * (len(view) - axis - 1))
    params = QuantizeParams(
        scales.reshape(along_axis),
        quantization.zero_points.reshape(along_axis),
        *integer_limits(stored),
        stored.dtype,
    )
    return Layer(lambda params, x: kernel(params, x.reshape(view)), [x.shape], params)


@operator("FAKE_QUANT", FLOAT)
def configure_fake_quant(node: Node) -> Layer:
    _source(node)
    require_outputs(node, FLOAT)
    low, high, bits = (node.options[name] for name in ("min", "max", "num_bits"))
    node.require(-np.inf < low < high < np.inf, f"[{low}, {high}] is not a range")
    node.require(2 <= bits <= 16, f"num_bits must be from 2 to 16, not {bits}")
    steps = 2**bits - (2 if node.options["narrow_range"] else 1)
    return elementwise(node, kernels.fake_quant, kernels.FakeQuantParams.nudged(low, high, steps))
