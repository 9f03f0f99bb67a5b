"""The random operators: a step that takes words from the stream, then maps of those words."""

from __future__ import annotations

import functools
import math

import numpy as np

from qrt.backend_cpu.tensor.random import DrawParams, draw
from qrt.cker.tensor import random
from qrt.compiler.ir import costs, functions, libm
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, F64, I32, I64, Value
from qrt.compiler.kernels.random import advance, philox
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.indexing import running_sums
from qrt.compiler.lowering.reductions import fold, largest
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.lowering.search import places_in
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph.extents import is_live


def _words(lower: Lowering, params: DrawParams, count: int, skipped: int | None = None) -> View:
    """The stream's next `count` words. It moves on by their blocks, or by `skipped` blocks."""
    blocks = ceil_div(count, random.BLOCK_WORDS)
    stream = lower.state(params.stream)
    before, words = lower.new(I64, stream.shape), lower.new(I32, (blocks, random.BLOCK_WORDS))
    lower.routine(
        functools.partial(advance, blocks if skipped is None else skipped),
        [stream],
        [stream, before],
    )
    lower.routine(philox, [before], [words])
    return words.regrouped(words.size).narrow(0, 0, count)


def _pairs(words: View) -> tuple[View, View]:
    return words.narrow(0, 0, words.size // 2, 2), words.narrow(0, 1, words.size // 2, 2)


def _fraction(word: Value) -> Value:
    return (word & (2**random.FRACTION_BITS - 1)).astype(F32) * 2.0**-random.FRACTION_BITS


def _uniform(lower: Lowering, params: DrawParams) -> View:
    words = _words(lower, params, params.sample.count)
    return lower.map(lambda k, word: _fraction(word), F32, words, cost=costs.DEQUANTIZE)


def _standard_normal(lower: Lowering, params: DrawParams) -> View:
    def radius(k: Kernel, word: Value) -> Value:
        fraction = _fraction(word).maximum(random.LEAST_FRACTION)
        return (functions.log(fraction, F64) * -2).apply("sqrt")

    def angle(k: Kernel, word: Value) -> Value:
        return (_fraction(word).astype(F64) * (2 * math.pi)).astype(F32)

    count = params.sample.count
    even = 2 * ceil_div(count, 2)
    first, second = _pairs(_words(lower, params, even))
    radii = lower.map(radius, F32, first, cost=costs.FLOAT64_FUNCTION)
    angles = lower.map(angle, F32, second)
    result = lower.new(F32, (even,))
    products = (lambda k, a, r: libm.sin(a) * r, lambda k, a, r: libm.cos(a) * r)
    for product, target in zip(products, _pairs(result)):
        lower.write(apply(product, F32, angles, radii, cost=costs.FLOAT64_FUNCTION), target)
    return result.narrow(0, 0, count)


def _multinomial(lower: Lowering, params: DrawParams, logits: View) -> View:
    """Each draw is looked up among the running sums of its row's exponentials."""

    def finite(k: Kernel, x: Value) -> Value:
        return (abs(x) < math.inf).select(x, -math.inf)

    def weight(k: Kernel, x: Value, peak: Value) -> Value:
        return libm.exp(x.astype(F64) - peak.astype(F64))

    def target(k: Kernel, high: Value, low: Value, total: Value) -> Value:
        bits = (high.astype(I64) << 32) | (low.astype(I64) & random.WORD)
        mantissa = bits & (2**random.WIDE_FRACTION_BITS - 1)
        return mantissa.astype(F64) * 2.0**-random.WIDE_FRACTION_BITS * total

    (rows, draws), classes = params.sample.shape, logits.shape[1]
    require(not is_live([classes]))
    words = _words(lower, params, 2 * rows * draws, random.multinomial_blocks(rows, draws))
    logits = lower.map(finite, F32, logits.regrouped(rows, classes, 1))
    peaks = fold(lower, logits, largest, float(np.finfo(F32).min))
    weights = lower.map(weight, F64, logits, peaks, cost=costs.FLOAT64_FUNCTION)
    totals = running_sums(lower, weights).regrouped(rows, classes)
    halves = (half.regrouped(rows, draws) for half in _pairs(words))
    targets = lower.map(target, F64, *halves, totals.narrow(1, classes - 1, 1))
    return places_in(lower, totals, targets, after_equals=True, dtype=params.sample.dtype)


@lowers(draw, live=True)
def _draw(lower: Lowering, params: DrawParams, *logits: View) -> View:
    if params.sampler is random.multinomial:
        return _multinomial(lower, params, *logits)
    return (_uniform if params.sampler is random.uniform else _standard_normal)(lower, params)
