"""Elementwise operators of two quantized tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic import quantized_arithmetic as cker
from qrt.cker.arithmetic.rescale import OutputStage
from qrt.jit.ir import requantize
from qrt.jit.ir.builder import BOOL, I32, U8, Value
from qrt.jit.ir.expression import values_of
from qrt.jit.ir.kernel import Kernel
from qrt.jit.lowering.context import RULES, Lowering, lowers
from qrt.jit.lowering.elementwise import function_named
from qrt.jit.targets.portable import with_sign
from qrt.plan.memory import View

_WORTH_FITTING = 1024  # elements


def _span(x: View) -> int:
    """The most by which a value and a zero point of its type can differ."""
    return 256**x.dtype.itemsize - 1


def _input_stage(k: Kernel, stage: cker.InputStage, x: Value) -> Value:
    shifted = (x.astype(I32) - stage.zero_point) << stage.left_shift
    return requantize.rescale(k, stage.rescale, shifted, 256**x.dtype.itemsize << stage.left_shift)


def _combined(
    combine: Callable[[Value, Value], Value],
    lower: Lowering,
    params: cker.AddParams,
    a: View,
    b: View,
) -> View:
    def compute(k: Kernel, a: Value, b: Value) -> Value:
        total = combine(_input_stage(k, params.a, a), _input_stage(k, params.b, b))
        return requantize.requantize(k, params.output, total, bound)

    # The input stages multiply by less than one.
    bound = 2 * (_span(a) << params.a.left_shift)
    bound = bound if combine in (operator.add, operator.sub) else (bound // 2 + 2) ** 2
    return lower.map(compute, params.output.dtype, a, b, cost=36)


def _add_or_sub(sign: int, lower: Lowering, params: cker.AddParams, a: View, b: View) -> View:
    stage = params.output
    if a.dtype.itemsize == 1 and lower.output.size >= _WORTH_FITTING:
        values = values_of(a.dtype)
        sums = np.add.outer(params.a(values), sign * params.b(values)).astype(I32)
        slopes = [
            own.rescale.real * stage.rescale.real * 2**own.left_shift
            for own in (params.a, params.b)
        ]
        if line := fit_line(stage(sums), (float(slopes[0]), sign * float(slopes[1])), stage):
            return lower.map(functools.partial(_on_line, line, stage), stage.dtype, a, b, cost=9)
    return _combined(operator.add if sign > 0 else operator.sub, lower, params, a, b)


class Line(NamedTuple):
    """((i * a + j * b + c) >> shift) + middle, for the i-th and the j-th of the 256 bytes."""

    a: int
    b: int
    c: int
    shift: int
    middle: int  # taken out of c, so that the sum has all of its 32 bits to itself


def fit_line(results: np.ndarray, slopes: Sequence[float], stage: OutputStage) -> Line | None:
    """A Line that, once clamped, gives results[i, j] throughout.

    The reference rounds five times, but so finely that one line usually gives all 65,536 of its
    results. This finds such a line and proves it, or gives None.
    """
    shift = min(int(31 - np.log2(128 * sum(map(abs, slopes)) + 2)), 31)
    from_below, from_above = results > stage.low, results < stage.high
    if shift < 18 or not (from_below.any() and from_above.any()):
        return None
    a, b = (round(slope * 2**shift) for slope in slopes)
    positions = np.arange(256)
    # Each result bounds c from below and from above, unless the clamp does that for it.
    least = (results.astype(np.int64) << shift) - np.add.outer(positions * a, positions * b)
    nudges = range(-3, 4)
    margin = 4 * 255 * nudges[-1]  # further from the tightest bound, no nudge can matter
    below = np.nonzero(from_below & (least >= least[from_below].max() - margin))
    above = np.nonzero(from_above & (least <= least[from_above].min() + margin))
    lows, highs = least[below], least[above] + (1 << shift)
    for da, db in itertools.product(nudges, repeat=2):
        c = int((lows - below[0] * da - below[1] * db).max())
        if c < (highs - above[0] * da - above[1] * db).min():
            corners = [c + i * (a + da) + j * (b + db) for i in (0, 255) for j in (0, 255)]
            middle = sum(corners) // 4 >> shift
            fits = all(abs(corner - (middle << shift)) < 2**31 for corner in corners)
            return Line(a + da, b + db, c - (middle << shift), shift, middle) if fits else None
    return None


def _on_line(line: Line, stage: OutputStage, k: Kernel, a: Value, b: Value) -> Value:
    i, j = (with_sign(x, U8).astype(I32) for x in (a, b))
    steps = (i * line.a + j * line.b + line.c) >> line.shift
    return requantize.narrow(k, steps, line.middle, stage.low, stage.high, stage.dtype)


RULES[cker.quantized_add] = functools.partial(_add_or_sub, 1)
RULES[cker.quantized_sub] = functools.partial(_add_or_sub, -1)
RULES[cker.quantized_squared_difference] = functools.partial(
    _combined, function_named("squared_difference", I32)
)


@lowers(cker.quantized_compare)
def _compare(lower: Lowering, params: cker.CompareParams, a: View, b: View) -> View:
    compare = function_named(params.function, I32)

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        return compare(_input_stage(k, params.a, a), _input_stage(k, params.b, b))

    return lower.map(compute, BOOL, a, b, cost=26)


@lowers(cker.quantized_mul)
def _mul(lower: Lowering, params: cker.MulParams, a: View, b: View) -> View:
    bound = _span(a) * _span(b)

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        product = (a.astype(I32) - params.a_zero_point) * (b.astype(I32) - params.b_zero_point)
        return requantize.requantize(k, params.output, product, bound)

    return lower.map(compute, params.output.dtype, a, b, cost=16)


@lowers(cker.quantized_prelu)
def _prelu(lower: Lowering, params: cker.PreluParams, x: View, alpha: View) -> View:
    bound, stage = _span(x) * _span(alpha), params.positive

    def compute(k: Kernel, x: Value, alpha: Value) -> Value:
        centered = x.astype(I32) - params.zero_point
        product = centered * (alpha.astype(I32) - params.alpha_zero_point)
        positive = requantize.rescale(k, stage.rescale, centered, bound, negatives_matter=False)
        negative = requantize.rescale(k, params.negative.rescale, product, bound)
        return requantize.narrow_for(k, stage, (centered >= 0).select(positive, negative))

    return lower.map(compute, stage.dtype, x, alpha, cost=26)
