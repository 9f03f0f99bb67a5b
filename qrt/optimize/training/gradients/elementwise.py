"""Activations and arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.cker.eltwise import EltwiseParams
from qrt.optimize.training.gradients.rules import Gradients, gradient
from qrt.optimize.training.trace import Applied, Symbol


def through_clamp(name: str, y: Symbol, dy: Symbol) -> Symbol:
    """It needs only the result, so the sum that a convolution clamps is never stored."""
    clip = EltwiseParams("clip_v2_use_dst_for_bwd", *ACTIVATION_RANGES[name])
    params = EltwiseParams("relu_use_dst_for_bwd") if name == "RELU" else clip
    return y.trace.internal("eltwise_backward", params, y, dy)


@gradient(*ACTIVATION_RANGES)
def _clamp(op: Applied, dy: Symbol) -> Gradients:
    return [through_clamp(op.name, op.output, dy)]


@gradient("ELU", "LOGISTIC", "TANH")
def _from_result(op: Applied, dy: Symbol) -> Gradients:
    params = replace(op.params, alg=f"{op.params.alg}_use_dst_for_bwd")
    return [dy.trace.internal("eltwise_backward", params, op.output, dy)]


@gradient("LEAKY_RELU", "GELU", "HARD_SWISH", "ABS")
def _from_source(op: Applied, dy: Symbol) -> Gradients:
    params = EltwiseParams("abs") if op.name == "ABS" else op.params
    return [dy.trace.internal("eltwise_backward", params, op.input(), dy)]


@gradient("FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_DIV")
def _flat(op: Applied, dy: Symbol) -> Gradients:
    return []


def _power(dy: Symbol, y: Symbol, base: Symbol, exponent: Symbol) -> Gradients:
    logarithm = (base > 0).select(base, 1).apply("LOG")
    return dy * exponent * base.apply("POW", exponent - 1), dy * y * logarithm


def _choice(first: Symbol, dy: Symbol) -> Gradients:
    return first.select(dy, 0), first.select(0, dy)


def _squared_difference(dy: Symbol, y: Symbol, a: Symbol, b: Symbol) -> Gradients:
    slope = (a - b) * dy * 2
    return slope, -slope


# (the result's gradient, the result, *inputs) -> the inputs' gradients, in the result's shape
_FORMULAS: dict[str, Callable[..., Gradients]] = {
    "CAST": lambda dy, y, x: [dy],
    "NEG": lambda dy, y, x: [-dy],
    "EXP": lambda dy, y, x: [dy * y],
    "LOG": lambda dy, y, x: [dy / x],
    "SQUARE": lambda dy, y, x: [dy * x * 2],
    "SQRT": lambda dy, y, x: [dy / y * 0.5],
    "RSQRT": lambda dy, y, x: [dy * y / x * -0.5],
    "SIN": lambda dy, y, x: [dy * x.apply("COS")],
    "COS": lambda dy, y, x: [-dy * x.apply("SIN")],
    "ADD": lambda dy, y, a, b: [dy, dy],
    "ADD_N": lambda dy, y, *terms: [dy] * len(terms),
    "SUB": lambda dy, y, a, b: [dy, -dy],
    "MUL": lambda dy, y, a, b: [dy * b, dy * a],
    "DIV": lambda dy, y, a, b: [dy / b, -dy * y / b],
    "POW": _power,
    "SQUARED_DIFFERENCE": _squared_difference,
    "MAXIMUM": lambda dy, y, a, b: _choice(a >= b, dy),
    "MINIMUM": lambda dy, y, a, b: _choice(a <= b, dy),
    "PRELU": lambda dy, y, x, alpha: [(x > 0).select(dy, dy * alpha), (x > 0).select(0, dy * x)],
    "SELECT": lambda dy, y, condition, a, b: [None, *_choice(condition, dy)],
    "SELECT_V2": lambda dy, y, condition, a, b: [None, *_choice(condition, dy)],
}


def _broadcasting(formula: Callable[..., Gradients], op: Applied, dy: Symbol) -> Gradients:
    diffs = formula(dy, op.output, *op.inputs)
    return [diff and diff.sum_to(op.input(at).shape) for at, diff in enumerate(diffs)]


for _name, _formula in _FORMULAS.items():
    gradient(_name)(functools.partial(_broadcasting, _formula))
