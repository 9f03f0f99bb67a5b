"""LSTMs and plain RNNs: one product for the inputs of all steps, then a loop over the steps."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from qrt.cker.arithmetic import fixed_point_math
from qrt.cker.arithmetic.lookup import LookupParams
from qrt.cker.arithmetic.products import (
    Arithmetic,
    FloatArithmetic,
    HybridArithmetic,
    IntegerArithmetic,
)
from qrt.cker.arithmetic.rescale import OutputStage
from qrt.cker.recurrent import integer_lstm, sequences
from qrt.cker.recurrent.cells import (
    CANDIDATE,
    FORGET,
    INPUT,
    LOGISTIC,
    OUTPUT,
    Activation,
    Dense,
    LSTMCell,
    VanillaCell,
)
from qrt.cker.recurrent.integer_lstm import IntegerDense, IntegerLayerNorm, IntegerLSTMParams
from qrt.jit.ir import functions, requantize
from qrt.jit.ir.builder import F32, I8, I16, I32, I64, Value
from qrt.jit.ir.expression import Expression, apply
from qrt.jit.ir.functions import INT32_WORD, shift_right_ties_away
from qrt.jit.ir.kernel import Kernel, Op
from qrt.jit.kernels.scan import Scan
from qrt.jit.lowering.context import Declined, Lowering, lowers, require
from qrt.jit.lowering.elementwise import activation, look_up_words
from qrt.jit.lowering.products import dense
from qrt.jit.lowering.reductions import fold, widened
from qrt.jit.passes.fusion import fuse
from qrt.plan.memory import Buffer, View

Cell = Callable[..., Sequence[View]]
"""(the input's product, *state) -> the next state, hidden state first. All are [batch, n]."""


def _unrolled(
    lower: Lowering,
    x: View,
    time_major: bool,
    product: Callable[[View], View],
    cell: Cell,
    state: Sequence[View],
    backwards: bool = False,
) -> View:
    outer = (1, x.shape[0]) if len(x.shape) == 2 else x.shape[:2]
    by_time = (0, 1, 2) if time_major or len(x.shape) == 2 else (1, 0, 2)
    from_input = product(lower.reshape(x, -1, x.shape[-1]))
    from_input = lower.reshape(from_input, *outer, -1).transpose(by_time)
    count, batch, _ = from_input.shape
    carried = [lower.load_state(part, batch, part.size // batch) for part in state]
    result = lower.new(state[0].dtype, (*outer, carried[0].shape[1]))
    order = (count - 1, count, -1) if backwards else (0, count, 1)
    in_order = (view.narrow(0, *order) for view in (from_input, result.transpose(by_time)))
    sequences = {Buffer(view.buffer.dtype, 0): view for view in in_order}
    step_input, step_output = (
        View(buffer, view.dtype, view.shape[1:], view.strides[1:])
        for buffer, view in sequences.items()
    )

    with lower.apart() as steps:
        following = cell(step_input, *carried)
        lower.write(following[0], step_output)
    # The state is overwritten last, after fusion has moved other writes forward.
    body = fuse(steps, [step_output.buffer, *(part.buffer for part in following[1:])])
    with lower.apart() as steps:
        for source, target in zip([step_output, *following[1:]], carried):
            lower.write(source, target)

    lower.add(Scan(count, [op for op in body + steps if isinstance(op, Op)], sequences))
    for part, copy in zip(state, carried):
        lower.store_state(copy, part)
    return result


def _gates(totals: View, count: int) -> list[View]:
    cells = totals.shape[1] // count
    return [totals.narrow(1, gate * cells, cells) for gate in range(count)]


def _like(view: View, values: np.ndarray) -> View:
    return View.of(values).broadcast_to(view.shape)


def _per_row(lower: Lowering, rows: View, terms: Callable[[View], Expression]) -> View:
    """The sum of each row's terms, as [batch, 1]."""
    sums = fold(lower, terms(rows.regrouped(*rows.shape, 1)), operator.add, 0)
    return sums.regrouped(rows.shape[0], 1)


def float_product(lower: Lowering, matrix: object, x: View, clip: float = math.inf) -> View:
    if not isinstance(matrix, Dense):
        raise Declined
    arithmetic: Arithmetic = FloatArithmetic(-clip, clip)
    if matrix.scales is not None:
        rounding = matrix.zero_point_last
        arithmetic = HybridArithmetic(matrix.scales, matrix.asymmetric, 0, -clip, clip, rounding)
    bias = None if matrix.bias is None else View.of(matrix.bias)
    return dense(lower, arithmetic, x, View.of(matrix.weights), bias, F32)


def activated(function: Activation, x: Expression) -> Expression:
    if isinstance(function, str):
        raise Declined
    compute = activation(function)
    return apply(lambda k, x: compute(x), F32, x, cost=24)


def _float_totals(lower: Lowering, matrix: object, from_input: View, hidden: View) -> View:
    return lower.map(lambda k, a, b: a + b, F32, from_input, float_product(lower, matrix, hidden))


def _vanilla_step(lower: Lowering, cell: VanillaCell, from_input: View, hidden: View) -> list[View]:
    totals = _float_totals(lower, cell.recurrent, from_input, hidden)
    return [lower.compute(activated(cell.activation, totals))]


def _lstm_step(
    lower: Lowering, lstm: LSTMCell, from_input: View, hidden: View, cell: View
) -> list[View]:
    totals = _gates(_float_totals(lower, lstm.recurrent, from_input, hidden), 4 - lstm.coupled)

    def gate(index: int, function: Activation, peeked: View | None) -> Expression:
        total: Expression = totals[index]
        if lstm.peephole is not None and peeked:
            weights = _like(cell, lstm.peephole[index])
            total = apply(lambda k, t, w, c: w.multiply_add(c, t), F32, total, weights, peeked)
        if lstm.layer_norm is not None:
            scale, bias = (_like(cell, part[index]) for part in lstm.layer_norm)
            normal = _float_norm(lower, lower.compute(total))
            total = apply(lambda k, x, a, b: x.multiply_add(a, b), F32, normal, scale, bias)
        return activated(function, total)

    def update(k: Kernel, cell: Value, forget: Value, admit: Value, candidate: Value) -> Value:
        return forget.multiply_add(cell, admit * candidate).clamp(-lstm.cell_clip, lstm.cell_clip)

    forget = gate(FORGET, LOGISTIC, cell)
    admit = apply(lambda k, f: 1 - f, F32, forget) if lstm.coupled else gate(INPUT, LOGISTIC, cell)
    candidate = gate(CANDIDATE, lstm.activation, None)
    cell = lower.compute(apply(update, F32, cell, forget, admit, candidate))
    factors = gate(OUTPUT, LOGISTIC, cell), activated(lstm.activation, cell)
    hidden = lower.compute(apply(lambda k, a, b: a * b, F32, *factors))
    if lstm.projection:
        hidden = float_product(lower, lstm.projection, hidden, lstm.projection_clip)
    return [hidden, cell]


def _float_norm(lower: Lowering, x: View) -> View:
    count = x.shape[1]
    centred = lower.map(lambda k, x, total: x - total / count, F32, x, _per_row(lower, x, widened))
    squares = _per_row(lower, centred, functools.partial(apply, lambda k, x: x * x, F32))
    return lower.map(lambda k, x, s: x / (s / count + 1e-8).apply("sqrt"), F32, centred, squares)


@lowers(sequences.sequence)
def _sequence(
    lower: Lowering,
    params: sequences.SequenceParams,
    x: View,
    *state: View,
    backwards: bool = False,
) -> View:
    cell: Cell
    if isinstance(params.cell, LSTMCell):
        cell = functools.partial(_lstm_step, lower, params.cell)
    elif isinstance(params.cell, VanillaCell):
        cell = functools.partial(_vanilla_step, lower, params.cell)
    else:
        raise Declined
    product = functools.partial(float_product, lower, params.input)
    return _unrolled(lower, x, params.time_major, product, cell, state, backwards)


@lowers(sequences.bidirectional_sequence)
def _bidirectional(
    lower: Lowering, params: sequences.BidirectionalParams, x: View, aux: View | None, *state: View
) -> list[View]:
    require(aux is None and params.repeats == 1)
    half, (forward, backward) = len(state) // 2, params.directions
    results = [
        _sequence(lower, forward, x, *state[:half]),
        _sequence(lower, backward, x, *state[half:], backwards=True),
    ]
    return [lower.concatenate(results, 2)] if params.merge else results


def integer_product(
    lower: Lowering,
    matrix: IntegerDense,
    low: int,
    high: int,
    x: View,
    zero_point: int = 0,
    dtype: np.dtype = I32,
) -> View:
    arithmetic = IntegerArithmetic(0, 0, OutputStage(matrix.rescale, zero_point, low, high, dtype))
    return dense(lower, arithmetic, x, View.of(matrix.weights), View.of(matrix.bias), dtype)


def _saturated(x: Value) -> Value:
    return x.clamp(-(2**15), 2**15 - 1)


def _integer_norm(lower: Lowering, norm: IntegerLayerNorm, x: View) -> Expression:
    count = x.shape[1]

    def inverse(mean: Value, squares: Value) -> tuple[Value, Value]:
        variance = (squares * (2**20 // count) - mean * mean) >> 20
        usable = (variance < 1).select(norm.fallback_variance, variance)
        return fixed_point_math.inverse_sqrt_multiplier(usable, INT32_WORD)

    def normalize(k: Kernel, *operands: Value) -> Value:
        x, mean, multiplier, shift, weight, bias = (operand.astype(I64) for operand in operands)
        normal = functions.multiply_by_quantized_multiplier((x << 10) - mean, multiplier, shift)
        weighted = shift_right_ties_away((normal * weight + bias).astype(I32).astype(I64), 10)
        return _saturated(requantize.rescale(k, norm.rescale, weighted))

    totals = _per_row(lower, x, functools.partial(widened, dtype=I64))
    squares = _per_row(lower, x, functools.partial(apply, lambda k, x: (x * x).astype(I64), I64))
    mean = lower.map(lambda k, total: (total << 10) / count, I64, totals)
    factor = lower.map_to_pair(inverse, mean, squares)
    operands = lower.broadcast(x, mean, *factor, View.of(norm.weights), View.of(norm.bias))
    return apply(normalize, I32, *operands, cost=60)


def _looked_up(table: LookupParams, x: Expression) -> Expression:
    """Values stay in 32-bit lanes between the tables."""
    return apply(lambda k, x: look_up_words(k, table, x.astype(I16)).astype(I32), I32, x, cost=40)


def _integer_step(
    lower: Lowering, lstm: IntegerLSTMParams, from_input: View, hidden: View, cell: View
) -> list[View]:
    remembered = integer_product(lower, lstm.recurrent, -(2**16), 2**16, hidden)
    summed = lower.map(lambda k, a, b: _saturated(a + b), I32, from_input, remembered)
    totals, update = _gates(summed, 4 - lstm.coupled), lstm.cell_update

    def gate(index: int, table: LookupParams) -> Expression:
        total: Expression = totals[index]
        if lstm.peephole and index != CANDIDATE:
            rescale = lstm.peephole.rescales[index]

            def peek(k: Kernel, total: Value, weight: Value, cell: Value) -> Value:
                term = requantize.rescale(k, rescale, weight.astype(I32) * cell.astype(I32))
                return _saturated(total.apply("sadd.sat", term))

            total = apply(
                peek, I32, total, _like(cell, lstm.peephole.weights[index]), cell, cost=16
            )
        if lstm.layer_norms:
            total = _integer_norm(lower, lstm.layer_norms[index], lower.compute(total))
        return _looked_up(table, total)

    def advance(k: Kernel, cell: Value, forget: Value, admit: Value, candidate: Value) -> Value:
        kept = shift_right_ties_away(forget * cell.astype(I32), 15)
        added = shift_right_ties_away(admit * candidate, 15 + update.integer_bits)
        return (kept + added).clamp(update.low, update.high).astype(I16)

    require(-15 <= update.integer_bits <= 15)
    forget = gate(FORGET, lstm.logistic)
    complement = apply(lambda k, forget: integer_lstm.ONE - forget, I32, forget)
    admit = complement if lstm.coupled else gate(INPUT, lstm.logistic)
    cell = lower.compute(apply(advance, I16, cell, forget, admit, gate(CANDIDATE, lstm.tanh)))
    factors = gate(OUTPUT, lstm.logistic), _looked_up(lstm.cell_tanh, cell)
    product = lower.compute(apply(lambda k, a, b: a * b, I32, *factors))
    hidden = lower.map(lambda k, x: requantize.requantize(k, lstm.gated, x), I8, product, cost=16)
    if projection := lstm.projection:
        stage = projection.low, projection.high, hidden, projection.zero_point, I8
        hidden = integer_product(lower, projection.dense, *stage)
    return [hidden, cell]


@lowers(integer_lstm.integer_lstm)
def _integer_lstm(lower: Lowering, params: IntegerLSTMParams, x: View, *state: View) -> View:
    product = functools.partial(integer_product, lower, params.input, -(2**15), 2**15 - 1)
    cell = functools.partial(_integer_step, lower, params)
    return _unrolled(lower, x, params.time_major, product, cell, state)
