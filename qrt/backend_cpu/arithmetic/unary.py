"""Activations and other functions of one tensor. Every quantized one becomes a table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qrt.backend_cpu.arithmetic.elementwise import elementwise, require_types
from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES, quantized_range
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOATS, INTEGERS, QUANTIZED, Range, Trait, operator
from qrt.backend_cpu.scales import (
    affine,
    checked_rescale,
    is_rescaled,
    ratio_precision,
    scale_ratio,
    unwrapped,
)
from qrt.cker.arithmetic import libm
from qrt.cker.arithmetic import quantized_activations as fixed
from qrt.cker.arithmetic.fixed_point import power_of_two
from qrt.cker.arithmetic.functions import UnaryParams, unary
from qrt.cker.arithmetic.lookup import (
    Function,
    Interpolation,
    LookupParams,
    every_value,
    interpolation_table,
    lookup,
    sampled_table,
)
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize, quantize
from qrt.cker.arithmetic.rescale import OutputStage, Rescale
from qrt.cker.eltwise import EltwiseParams, eltwise

Params = EltwiseParams | UnaryParams
Table = np.ndarray | Function  # the results, or else a formula of the stored values


@dataclass(frozen=True, eq=False)
class Tabulation:
    """A real function between two quantizations, and the steps from which its table is made."""

    node: Node
    params: Params
    source: QuantizeParams
    target: QuantizeParams

    @property
    def steps(self) -> np.ndarray:
        """Every input value, less the zero point."""
        return every_value(self.source.dtype).astype(np.int64) - self.source.zero_point

    @property
    def is_int16(self) -> bool:
        return self.source.dtype == np.int16

    def real(self, x: np.ndarray) -> np.ndarray:
        params = self.params
        return eltwise(params, x) if isinstance(params, EltwiseParams) else unary(params, x)

    def rescale(self, factor: float = 1) -> Rescale:
        return scale_ratio(self.node, [self.source.scale, factor])

    def stored(self, steps: np.ndarray) -> np.ndarray:
        target = self.target
        return np.clip(steps + target.zero_point, target.low, target.high).astype(target.dtype)

    def ramp(self, rescale: Rescale, low: int, high: int) -> fixed.Ramp:
        output = OutputStage(rescale, int(self.target.zero_point), low, high, self.target.dtype)
        return fixed.Ramp(int(self.source.zero_point), output)

    def unclamped(self) -> fixed.Ramp:
        return self.ramp(self.rescale(), self.target.low, self.target.high)

    def sampled(self) -> np.ndarray:
        return sampled_table(self.real, self.source, self.target)

    def interpolated(self, at_most_zero: float | None = None) -> Table:
        """Sampled for 8 bits. `at_most_zero` is the value where a function is not defined."""

        def function(x: np.ndarray) -> np.ndarray:
            y = self.real(x)
            return y if at_most_zero is None else np.where(x > 0, y, np.float32(at_most_zero))

        source, target = self.source, self.target
        if not self.is_int16 or target.zero_point:
            return sampled_table(function, source, target)
        knots = interpolation_table(
            function, float(source.scale), int(source.zero_point), float(target.scale)
        )
        return Interpolation(knots)


def _clipped(t: Tabulation) -> Table:
    bounds = ACTIVATION_RANGES[t.node.name]
    return t.ramp(t.rescale(), *quantized_range(t.node, bounds))


def _relu6(t: Tabulation) -> Table:
    if not t.node.numerics.unscaled_relu6:
        return _clipped(t)
    zero, six = quantize(t.source, np.array([0, 6], np.float32)).tolist()
    return fixed.Ramp(0, OutputStage(Rescale.by(1), 0, zero, six, t.source.dtype))


def _leaky_relu(t: Tabulation) -> Table:
    alpha = t.node.options["alpha"]
    return replace(t.unclamped(), below_zero=t.rescale(abs(alpha)), falls_below_zero=alpha < 0)


def _hard_swish(t: Tabulation) -> np.ndarray:
    to_output = t.rescale(1 / 128)
    if t.is_int16 or to_output.shift > 0 or to_output.real > 1:
        return t.sampled()
    to_gate = checked_rescale(t.node, t.source.scale / np.float32(3 * 128 / 2**15))
    return t.stored(fixed.hard_swish(t.steps, unwrapped(t.node, to_gate), to_output))


def _sigmoid(t: Tabulation, *, is_tanh: bool) -> Table:
    if t.is_int16 and power_of_two(float(t.target.scale)) == -15:
        sigmoid = fixed.InterpolatedSigmoid.at(float(t.source.scale), is_tanh=is_tanh)
        is_symmetric = not (t.source.zero_point or t.target.zero_point)
        return sigmoid if is_symmetric else t.stored(sigmoid(t.steps).astype(np.int64))
    if t.source.dtype == np.int8 and t.node.numerics.fixed_point_sigmoids:
        return (fixed.int8_tanh if is_tanh else fixed.int8_logistic)(t.steps, float(t.source.scale))
    return t.sampled()


_logistic = functools.partial(_sigmoid, is_tanh=False)
_tanh = functools.partial(_sigmoid, is_tanh=True)


def _log(t: Tabulation) -> Table:
    return t.interpolated(at_most_zero=float(dequantize(t.target, np.array(t.target.low))))


def _sqrt(t: Tabulation) -> np.ndarray:
    """The reference kernel rounds down. A negative input counts as zero."""
    root = t.real(np.maximum(t.steps, 0).astype(np.float32) * t.source.scale)
    return t.stored(np.trunc(root / t.target.scale))


def _rsqrt(t: Tabulation) -> Table:
    """An input that is not positive gives the highest value."""
    if t.is_int16 and not t.node.numerics.int16_like_int8:
        return t.interpolated(at_most_zero=float(dequantize(t.target, np.array(t.target.high))))
    root_scale = libm.sqrt(np.asarray(t.source.scale, ratio_precision(t.node)))
    rescale = checked_rescale(t.node, 1 / np.float64(root_scale * t.target.scale))
    roots = fixed.rsqrt(t.steps, unwrapped(t.node, rescale))
    return t.stored(np.where(t.steps > 0, roots, t.target.high - t.target.low))


@dataclass(frozen=True)
class Row:
    params: Params | Callable[[Node], Params]
    table: Callable[[Tabulation], Table] = Tabulation.sampled
    traits: Trait = Trait.NONE
    types: tuple[str, ...] = (*FLOATS, *QUANTIZED)
    output_range: Range | None = None
    saturation: Range | None = None


def _gelu(node: Node) -> Params:
    return EltwiseParams("gelu_tanh" if node.options.get("approximate") else "gelu_erf")


_SIGNED = (*FLOATS, "float64", *QUANTIZED, *INTEGERS)
_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_ACTIVATION = Trait.ACTIVATION | Trait.INT8
_WIDE_ACTIVATION = _ACTIVATION | Trait.INT16
# The specification lets a clamp rescale, but TFLite Micro and XNNPACK take it that none does.
_CLAMP = _ACTIVATION | Trait.SAME_SCALE

ROWS = {
    "RELU": Row(EltwiseParams("relu"), _clipped, _CLAMP | Trait.INT16 | Trait.SCALE_EQUIVARIANT),
    "RELU6": Row(EltwiseParams("clip", 0, 6), _relu6, _CLAMP | Trait.INT16),
    "RELU_N1_TO_1": Row(EltwiseParams("clip", -1, 1), _clipped, _CLAMP),
    "RELU_0_TO_1": Row(EltwiseParams("clip", 0, 1), _clipped, _CLAMP),
    "LEAKY_RELU": Row(
        lambda node: EltwiseParams("relu", node.options["alpha"]),
        _leaky_relu,
        _WIDE_ACTIVATION | Trait.SCALE_EQUIVARIANT,
    ),
    "ELU": Row(EltwiseParams("elu", 1), traits=_ACTIVATION),
    "GELU": Row(_gelu, Tabulation.interpolated, _ACTIVATION),
    # They are flat below -3 and beyond 6.3. Half a unit more is for the end of a grid, which moves
    # to make zero exact.
    "HARD_SWISH": Row(
        EltwiseParams("hardswish"), _hard_swish, _ACTIVATION, saturation=(-3.5, np.inf)
    ),
    "LOGISTIC": Row(
        EltwiseParams("logistic"),
        _logistic,
        _WIDE_ACTIVATION,
        output_range=(0, 1),
        saturation=(-7, 7),
    ),
    "TANH": Row(EltwiseParams("tanh"), _tanh, _WIDE_ACTIVATION, output_range=(-1, 1)),
    "EXP": Row(EltwiseParams("exp"), Tabulation.interpolated, _WIDE_ACTIVATION),
    "LOG": Row(EltwiseParams("log"), _log, Trait.COMPRESSES),
    "SQRT": Row(EltwiseParams("sqrt"), _sqrt, Trait.COMPRESSES),
    "RSQRT": Row(UnaryParams("rsqrt"), _rsqrt, Trait.QUANTIZES | Trait.NORMALIZES),
    "SQUARE": Row(EltwiseParams("square")),
    "ROUND": Row(EltwiseParams("round")),
    "CEIL": Row(UnaryParams("ceil")),
    "FLOOR": Row(UnaryParams("floor")),
    "SIN": Row(UnaryParams("sin")),
    "COS": Row(UnaryParams("cos")),
    "ABS": Row(
        UnaryParams("abs"),
        lambda t: replace(t.unclamped(), is_even=True),
        Trait.QUANTIZES,
        _SIGNED,
    ),
    "NEG": Row(UnaryParams("negative"), types=_SIGNED),
    "SIGN": Row(UnaryParams("sign"), types=_SIGNED),
    "LOGICAL_NOT": Row(UnaryParams("logical_not"), types=("bool",)),
    "REAL": Row(UnaryParams("real"), types=tuple(_COMPLEX)),
    "IMAG": Row(UnaryParams("imag"), types=tuple(_COMPLEX)),
    "COMPLEX_ABS": Row(UnaryParams("abs"), types=tuple(_COMPLEX)),
}


def _configure(row: Row, node: Node) -> Layer:
    x = node.input()
    require_types(node, x.type, output=_COMPLEX.get(x.type, x.type))
    params = row.params(node) if callable(row.params) else row.params
    plain_integers = "int32" in row.types and not is_rescaled(x)
    if x.type in QUANTIZED and not plain_integers:
        table = row.table(Tabulation(node, params, affine(node, x), affine(node, node.output)))
        tabulated = LookupParams.of(table, x.dtype) if callable(table) else LookupParams(table)
        return elementwise(node, lookup, tabulated)
    return elementwise(node, eltwise if isinstance(params, EltwiseParams) else unary, params)


for _name, _row in ROWS.items():
    _details = {"output_range": _row.output_range, "saturation": _row.saturation}
    operator(_name, _row.types, _row.traits, **_details)(functools.partial(_configure, _row))
