"""Elementwise operators of two or more tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qrt.backend_cpu.arithmetic.elementwise import elementwise, require_types
from qrt.backend_cpu.arithmetic.output_stage import activation_range, output_stage, quantized_range
from qrt.backend_cpu.checks import require_same_shape
from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.backend_cpu.registry import ANY, FLOAT, FLOATS, INTEGERS, QUANTIZED, Trait, operator
from qrt.backend_cpu.scales import (
    affine,
    checked_rescale,
    integer_limits,
    is_rescaled,
    scale_ratio,
    unwrapped,
)
from qrt.cker.arithmetic import quantized_arithmetic as kernels
from qrt.cker.arithmetic.fixed_point import INT32_MAX, power_of_two
from qrt.cker.arithmetic.functions import BinaryParams, add_n, binary, select_rows
from qrt.cker.arithmetic.quantize import QuantizeParams
from qrt.cker.arithmetic.quantized_arithmetic import InputStage
from qrt.cker.arithmetic.rescale import Rescale

Quantized = Callable[[Node, str, QuantizeParams, QuantizeParams], Layer]
"""Configures a row's function for operands that have these quantizations."""


def _through_float(node: Node, function: str, a: QuantizeParams, b: QuantizeParams) -> Layer:
    output = None
    if node.output.type != "bool":
        output = affine(node, node.output)
        low, high = quantized_range(node)
        output = replace(output, low=low, high=high)
    params = kernels.ThroughFloatParams(function, a, b, output)
    return elementwise(node, kernels.through_float, params)


def _to_common_scale(left_shift: int, *operands: QuantizeParams) -> tuple[float, list[InputStage]]:
    """The common scale is twice the larger one, before the shift, so that a sum has room."""
    common = 2 * max(float(x.scale) for x in operands)
    return common / 2**left_shift, [
        InputStage(int(x.zero_point), left_shift, Rescale.by(float(x.scale) / common))
        for x in operands
    ]


def _by_shifts_alone(node: Node, *operands: QuantizeParams) -> list[InputStage] | None:
    """Where int16 scales are powers of two, one operand is shifted to the other's and output's."""
    allowed = node.numerics.int16_add_by_shifts and node.options.get("pot_scale_int16")
    if node.output.type != "int16" or not allowed:
        return None
    tensors = (*operands, affine(node, node.output))
    exponents = [power_of_two(float(x.scale)) for x in tensors if x.zero_point == 0]
    known = [exponent for exponent in exponents if exponent is not None]
    if len(known) < 3 or max(known[:2]) != known[2] or known[2] - min(known) > 31:
        return None
    # The multiplier nearest to one leaves 16 bits as they are, so that only the shift rounds.
    one, shifts = np.array(INT32_MAX, np.int64), np.array(known[:2], np.int64) - known[2]
    return [InputStage(0, 0, Rescale(2.0**shift, one, shift)) for shift in shifts]


def _add_or_sub(node: Node, function: str, a: QuantizeParams, b: QuantizeParams) -> Layer:
    stages, factor = _by_shifts_alone(node, a, b), 1.0
    if stages is None:
        scale, stages = _to_common_scale(15 if a.dtype == np.int16 else 20, a, b)
        factor = scale / float(affine(node, node.output).scale)
    output = output_stage(node, checked_rescale(node, factor))
    subtract = kernels.quantized_sub_to_dead_output if factor > 1 else kernels.quantized_sub
    kernel = kernels.quantized_add if function == "add" else subtract
    return elementwise(node, kernel, kernels.AddParams(stages[0], stages[1], output))


def _squared_difference(node: Node, function: str, a: QuantizeParams, b: QuantizeParams) -> Layer:
    if a.dtype == np.int16 and not node.numerics.int16_like_int8:
        return _through_float(node, function, a, b)
    scale, stages = _to_common_scale(0 if a.dtype == np.int16 else 7, a, b)
    rescale = checked_rescale(node, scale * scale / float(affine(node, node.output).scale))
    params = kernels.AddParams(stages[0], stages[1], output_stage(node, rescale))
    return elementwise(node, kernels.quantized_squared_difference, params)


def _mul_or_div(node: Node, function: str, a: QuantizeParams, b: QuantizeParams) -> Layer:
    if function == "divide":
        kernel = kernels.quantized_div
        rescale = unwrapped(node, scale_ratio(node, [a.scale], [b.scale]))
    else:
        kernel, rescale = kernels.quantized_mul, scale_ratio(node, [a.scale, b.scale])
        if a.dtype != node.output.dtype and rescale.real == 2**-23:
            # From two Q0.15 values to Q0.7, the product is rounded to Q0.15 on the way.
            multiplier, shift = np.array(2**16, np.int64), np.array(-8, np.int64)
            rescale = replace(rescale, multiplier=multiplier, shift=shift)
    params = kernels.MulParams(int(a.zero_point), int(b.zero_point), output_stage(node, rescale))
    return elementwise(node, kernel, params)


def _prelu(node: Node, function: str, x: QuantizeParams, alpha: QuantizeParams) -> Layer:
    positive = output_stage(node, scale_ratio(node, [x.scale]))
    negative = output_stage(node, scale_ratio(node, [x.scale, alpha.scale]))
    params = kernels.PreluParams(int(x.zero_point), int(alpha.zero_point), positive, negative)
    return elementwise(node, kernels.quantized_prelu, params)


def _compare(node: Node, function: str, a: QuantizeParams, b: QuantizeParams) -> Layer:
    """The reference kernels compare real values that are rounded to steps of 1/256."""
    coarse = node.numerics.coarse_int16_equality and function in ("equal", "not_equal")
    if a.dtype == np.int16 and not coarse:
        return _through_float(node, function, a, b)
    stages = [InputStage(int(x.zero_point), 8, checked_rescale(node, x.scale)) for x in (a, b)]
    return elementwise(node, kernels.quantized_compare, kernels.CompareParams(function, *stages))


@dataclass(frozen=True)
class Row:
    function: str
    types: tuple[str, ...]
    quantized: Quantized | None = None  # without one, the stored integers are the operands
    traits: Trait = Trait.NONE
    clamped: bool = False  # it has a fused activation
    partial: bool = False  # it refuses some integers as its second operand


_ARITHMETIC = (*FLOATS, *QUANTIZED, *INTEGERS)
_FACTORS = (*_ARITHMETIC, "uint32", "complex64")
_BITS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_STABLEHLO = (*FLOATS, "float64", *_BITS, "bool")
_LINEAR = Trait.QUANTIZES | Trait.LINEAR

ROWS = {
    "ADD": Row("add", _ARITHMETIC, _add_or_sub, _LINEAR, clamped=True),
    "SUB": Row("subtract", _ARITHMETIC, _add_or_sub, _LINEAR, clamped=True),
    "MUL": Row("multiply", _FACTORS, _mul_or_div, _LINEAR | Trait.SCALE_EQUIVARIANT, clamped=True),
    "DIV": Row("divide", _ARITHMETIC, _mul_or_div, Trait.NORMALIZES, clamped=True, partial=True),
    "SQUARED_DIFFERENCE": Row("squared_difference", _ARITHMETIC, _squared_difference, Trait.INT8),
    "PRELU": Row("prelu", (*FLOATS, *QUANTIZED), _prelu, Trait.INT8 | Trait.ACTIVATION),
    "MAXIMUM": Row("maximum", _ARITHMETIC, traits=Trait.QUANTIZES | Trait.SAME_SCALE),
    "MINIMUM": Row("minimum", _ARITHMETIC, traits=Trait.QUANTIZES | Trait.SAME_SCALE),
    "POW": Row("power", _ARITHMETIC, _through_float, Trait.COMPRESSES, partial=True),
    "FLOOR_DIV": Row("floor_divide", _ARITHMETIC, partial=True),
    "FLOOR_MOD": Row("floor_mod", _ARITHMETIC, partial=True),
    "ATAN2": Row("atan2", (*FLOATS, "float64")),
    "EQUAL": Row("equal", (*_ARITHMETIC, "bool", "string"), _compare),
    "NOT_EQUAL": Row("not_equal", (*_ARITHMETIC, "bool", "string"), _compare),
    "GREATER": Row("greater", _ARITHMETIC, _compare),
    "GREATER_EQUAL": Row("greater_equal", _ARITHMETIC, _compare),
    "LESS": Row("less", _ARITHMETIC, _compare),
    "LESS_EQUAL": Row("less_equal", _ARITHMETIC, _compare),
    "LOGICAL_AND": Row("bitwise_and", ("bool",)),
    "LOGICAL_OR": Row("bitwise_or", ("bool",)),
    "BITWISE_XOR": Row("bitwise_xor", _BITS),
    "RIGHT_SHIFT": Row("right_shift", _BITS),
    "STABLEHLO_ADD": Row("add", _STABLEHLO),
    "STABLEHLO_MULTIPLY": Row("multiply", _STABLEHLO),
    "STABLEHLO_MAXIMUM": Row("maximum", _STABLEHLO),
    "STABLEHLO_MINIMUM": Row("minimum", _STABLEHLO),
    "STABLEHLO_AND": Row("bitwise_and", (*_BITS, "bool")),
    "STABLEHLO_SHIFT_LEFT": Row("left_shift", _BITS),
}


def _clamp(node: Node) -> np.ndarray | None:
    """Even without an activation, the reference kernels clamp an infinity to the largest float."""
    (low, high), output = activation_range(node), node.output
    if output.dtype.kind == "f":
        largest = float(np.finfo(output.dtype).max)
        return np.array([max(low, -largest), min(high, largest)], output.dtype)
    if low == -np.inf:
        return None
    node.require(output.dtype.kind != "c", "complex numbers cannot have a fused activation")
    lowest, highest = integer_limits(output)
    return np.array([int(max(low, lowest)), int(min(high, highest))], output.dtype)


def _configure(row: Row, node: Node) -> Layer:
    a, b = node.input(0), node.input(1)
    second, result = a.type, "bool" if row.quantized is _compare else a.type
    if row.quantized and is_rescaled(a):
        # An int16 PRELU has int8 slopes, and an LSTM's last product is from int16 to 8 bits.
        second = b.type if node.name == "PRELU" and is_rescaled(b) else second
        result = node.output.type if node.name == "MUL" and is_rescaled(node.output) else result
        require_types(node, a.type, second, output=result)
        layer = row.quantized(node, row.function, affine(node, a), affine(node, b))
    else:
        require_types(node, a.type, second, output=result)
        params = BinaryParams(row.function, _clamp(node) if row.clamped else None)
        layer = elementwise(node, binary, params)
    may_refuse = row.partial and b.dtype.kind != "f" and b.data is None
    return replace(layer, role=Role.PURE) if may_refuse else layer


for _name, _row in ROWS.items():
    operator(_name, _row.types, _row.traits)(functools.partial(_configure, _row))


@operator("ADD_N", (*FLOAT, *INTEGERS))
def configure_add_n(node: Node) -> Layer:
    first = node.input()
    require_types(node, *[first.type] * len(node.inputs), output=first.type)
    return elementwise(node, add_n)


@operator("SELECT", ANY, Trait.LINEAR, data_input=1)
@operator("SELECT_V2", ANY, Trait.LINEAR, data_input=1)
def configure_select(node: Node) -> Layer:
    condition, a, b = (node.input(at) for at in range(3))
    require_types(node, "bool", a.type, a.type, output=a.type)
    if node.name == "SELECT" and len(condition.shape) == 1 and len(a.shape) > 1:
        require_same_shape(node, a.shape, b.shape, "inputs 1 and 2 must have one shape")
        require_same_shape(
            node, condition.shape, a.shape[:1], "the condition needs one value for each row"
        )
        return Layer(select_rows, [a.shape], operands=(0, 1, 2))
    return elementwise(node, np.where)
