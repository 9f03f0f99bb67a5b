"""LSTMs and plain RNNs: one product for the inputs of all time steps, then a loop over time."""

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
    LAYER_NORM_EPSILON,
    LOGISTIC,
    OUTPUT,
    Activation,
    Dense,
    LSTMCell,
    VanillaCell,
)
from qrt.cker.recurrent.integer_lstm import (
    GATE_FRACTION_BITS,
    NORM_FRACTION_BITS,
    IntegerDense,
    IntegerLayerNorm,
    IntegerLSTMParams,
)
from qrt.compiler.ir import costs, functions, requantize
from qrt.compiler.ir.expression import Expression, apply
from qrt.compiler.ir.functions import INT32_WORD, shift_right_ties_away
from qrt.compiler.ir.kernel import Kernel, Op
from qrt.compiler.ir.values import F32, I8, I16, I32, I64, Value
from qrt.compiler.kernels.scan import Scan
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.elementwise import activation, look_up_words
from qrt.compiler.lowering.products import dense
from qrt.compiler.lowering.reductions import fold, widened
from qrt.compiler.lowering.rules import Declined, lowers, require
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.passes.fusion import fuse
from qrt.graph.extents import same

Cell = Callable[..., Sequence[View]]
"""(the input's product, *state) -> the next state, hidden state first. All are [batch, n]."""

_INT16_MIN, _INT16_MAX = -(2**15), 2**15 - 1


def _over_time(
    lower: Lowering,
    x: View,
    time_major: bool,
    product: Callable[[View], View],
    cell: Cell,
    state: Sequence[View],
    backwards: bool = False,
) -> View:
    """Run `cell` over x, which is a sequence or one time step, and give every hidden state."""
    is_one_step = len(x.shape) == 2
    outer = (1, x.shape[0]) if is_one_step else x.shape[:2]
    time_first = (0, 1, 2) if time_major or is_one_step else (1, 0, 2)
    # Where size comes first, each step makes its own product, and those of all are never stored.
    is_step_by_step = lower.isa.prefers_size
    rows = lower.reshape(x, -1, x.shape[-1])
    inputs = lower.contiguous(rows) if is_step_by_step else product(rows)
    inputs = lower.reshape(inputs, *outer, -1).transpose(time_first)
    count, batch, _ = inputs.shape
    carried = [lower.load_state(part, batch, part.size // batch) for part in state]
    if is_step_by_step and same(count, 1):  # Steps of their own can share their code.
        following = cell(product(inputs.regrouped(*inputs.shape[1:])), *carried)
        for part, value in zip(state, following):
            lower.store_state(value, part)
        return lower.reshape(following[0], *outer, -1)
    result = lower.new(state[0].dtype, (*outer, carried[0].shape[1]))

    # The body reads and writes placeholder buffers, which Scan points at one row of each sequence.
    first, direction = (count - 1, -1) if backwards else (0, 1)
    sequences = {
        Buffer(view.buffer.dtype, 0): view.narrow(0, first, count, direction)
        for view in (inputs, result.transpose(time_first))
    }
    row_input, row_output = (
        View(buffer, view.dtype, view.shape[1:], view.strides[1:])
        for buffer, view in sequences.items()
    )

    with lower.apart() as cell_steps:
        hidden, *other_state = cell(product(row_input) if is_step_by_step else row_input, *carried)
        lower.write(hidden, row_output)
    body = fuse(cell_steps, [row_output.buffer, *(part.buffer for part in other_state)])
    # These copies are kept from fusion, which could move them before a read of the old state.
    with lower.apart() as copies:
        for source, target in zip([row_output, *other_state], carried):
            lower.write(source, target)

    lower.add(Scan(count, [op for op in body + copies if isinstance(op, Op)], sequences))
    for part, copy in zip(state, carried):
        lower.store_state(copy, part)
    return result


def _gates(totals: View, coupled: bool) -> list[View]:
    """Split [batch, gates * cells] by gate. A coupled LSTM has no input gate."""
    count = 3 if coupled else 4
    cells = totals.shape[1] // count
    return [totals.narrow(1, gate * cells, cells) for gate in range(count)]


def _constant_like(view: View, values: np.ndarray) -> View:
    return View.of(values).broadcast_to(view.shape)


def _row_sums(lower: Lowering, rows: View, terms: Callable[[View], Expression]) -> View:
    """The sum of each row's terms, as [batch, 1]."""
    sums = fold(lower, terms(rows.regrouped(*rows.shape, 1)), operator.add, 0)
    return sums.regrouped(rows.shape[0], 1)


def float_product(lower: Lowering, matrix: object, x: View, clip: float = math.inf) -> View:
    """x times a cker Dense, with float or int8 weights. Other kinds of matrix are declined."""
    if not isinstance(matrix, Dense):
        raise Declined
    arithmetic: Arithmetic = FloatArithmetic(-clip, clip)
    if matrix.scales is not None:
        rounding = matrix.zero_point_last
        arithmetic = HybridArithmetic(matrix.scales, matrix.asymmetric, 0, -clip, clip, rounding)
    bias = None if matrix.bias is None else View.of(matrix.bias)
    return dense(lower, arithmetic, x, View.of(matrix.weights), bias, F32)


def activated(function: Activation, x: Expression) -> Expression:
    if isinstance(function, str):  # "sign_bit", which is no eltwise algorithm
        raise Declined
    compute = activation(function)
    return apply(lambda k, x: compute(x), F32, x, cost=costs.TRANSCENDENTAL)


def _float_totals(lower: Lowering, matrix: object, from_input: View, hidden: View) -> View:
    return lower.map(lambda k, a, b: a + b, F32, from_input, float_product(lower, matrix, hidden))


def _vanilla_step(lower: Lowering, cell: VanillaCell, from_input: View, hidden: View) -> list[View]:
    totals = _float_totals(lower, cell.recurrent, from_input, hidden)
    return [lower.compute(activated(cell.activation, totals))]


def _lstm_step(
    lower: Lowering, lstm: LSTMCell, from_input: View, hidden: View, cell: View
) -> list[View]:
    totals = _gates(_float_totals(lower, lstm.recurrent, from_input, hidden), lstm.coupled)

    def gate(index: int, function: Activation, peeked: View | None) -> Expression:
        """`peeked` is the cell state that the gate's peephole sees."""
        total: Expression = totals[index]
        if lstm.peephole is not None and peeked:
            weights = _constant_like(cell, lstm.peephole[index])
            total = apply(lambda k, t, w, c: w.multiply_add(c, t), F32, total, weights, peeked)
        if lstm.layer_norm is not None:
            scale, bias = (_constant_like(cell, part[index]) for part in lstm.layer_norm)
            normal = _float_layer_norm(lower, lower.compute(total))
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


def _float_layer_norm(lower: Lowering, x: View) -> View:
    count = x.shape[1]
    centred = lower.map(lambda k, x, total: x - total / count, F32, x, _row_sums(lower, x, widened))
    squares = _row_sums(lower, centred, functools.partial(apply, lambda k, x: x * x, F32))

    def normalize(k: Kernel, x: Value, squares: Value) -> Value:
        return x / (squares / count + LAYER_NORM_EPSILON).apply("sqrt")

    return lower.map(normalize, F32, centred, squares)


@lowers(sequences.sequence, live=True)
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
    return _over_time(lower, x, params.time_major, product, cell, state, backwards)


@lowers(sequences.bidirectional_sequence, live=True)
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
    x: View,
    low: int,
    high: int,
    zero_point: int = 0,
    dtype: np.dtype = I32,
) -> View:
    """x times a cker IntegerDense, plus the zero point, clamped to [low, high]."""
    arithmetic = IntegerArithmetic(0, 0, OutputStage(matrix.rescale, zero_point, low, high, dtype))
    return dense(lower, arithmetic, x, View.of(matrix.weights), View.of(matrix.bias), dtype)


def _saturated(x: Value) -> Value:
    return x.clamp(_INT16_MIN, _INT16_MAX)


def _integer_layer_norm(lower: Lowering, norm: IntegerLayerNorm, x: View) -> Expression:
    count, bits = x.shape[1], NORM_FRACTION_BITS

    def inverse_deviation(mean: Value, squares: Value) -> tuple[Value, Value]:
        variance = (squares * (4**bits // count) - mean * mean) >> (2 * bits)
        usable = (variance < 1).select(norm.fallback_variance, variance)
        return fixed_point_math.inverse_sqrt_multiplier(usable, INT32_WORD)

    def normalize(k: Kernel, *operands: Value) -> Value:
        x, mean, multiplier, shift, weight, bias = (operand.astype(I64) for operand in operands)
        normal = functions.multiply_by_quantized_multiplier((x << bits) - mean, multiplier, shift)
        weighted = shift_right_ties_away((normal * weight + bias).astype(I32).astype(I64), bits)
        return _saturated(requantize.rescale(k, norm.rescale, weighted))

    totals = _row_sums(lower, x, functools.partial(widened, dtype=I64))
    squares = _row_sums(lower, x, functools.partial(apply, lambda k, x: (x * x).astype(I64), I64))
    mean = lower.map(lambda k, total: (total << bits) / count, I64, totals)
    factor = lower.map_to_pair(inverse_deviation, mean, squares)
    operands = lower.broadcast(x, mean, *factor, View.of(norm.weights), View.of(norm.bias))
    return apply(normalize, I32, *operands, cost=3 * costs.WIDE_RESCALE)


def _looked_up(table: LookupParams, x: Expression) -> Expression:
    """An int16 table, from and to 32-bit lanes, in which the gates' arithmetic is done."""

    def look_up(k: Kernel, x: Value) -> Value:
        return look_up_words(k, table, x.astype(I16)).astype(I32)

    return apply(look_up, I32, x, cost=costs.LANE_BY_LANE_LOOKUP)


def _integer_step(
    lower: Lowering, lstm: IntegerLSTMParams, from_input: View, hidden: View, cell: View
) -> list[View]:
    from_hidden = integer_product(lower, lstm.recurrent, hidden, *lstm.recurrent_bounds)

    def add(k: Kernel, a: Value, b: Value) -> Value:
        return _saturated(a.astype(I32) + b).astype(a.dtype)

    summed = lower.map(add, from_input.dtype, from_input, from_hidden)
    totals, update = _gates(summed, lstm.coupled), lstm.cell_update

    def gate(index: int, table: LookupParams) -> Expression:
        total = widened(totals[index])
        if lstm.peephole and index != CANDIDATE:
            rescale = lstm.peephole.rescales[index]

            def peek(k: Kernel, total: Value, weight: Value, cell: Value) -> Value:
                term = requantize.rescale(k, rescale, weight.astype(I32) * cell.astype(I32))
                return _saturated(total.apply("sadd.sat", term))

            weights = _constant_like(cell, lstm.peephole.weights[index])
            total = apply(peek, I32, total, weights, cell, cost=costs.REQUANTIZE)
        if lstm.layer_norms:
            total = _integer_layer_norm(lower, lstm.layer_norms[index], lower.compute(total))
        return _looked_up(table, total)

    def rounded(product: Value, shift: int) -> Value:
        if update.double_rounding:
            return _saturated(shift_right_ties_away((product + 1) >> 1, shift - 1))
        return shift_right_ties_away(product, shift)

    def advance(k: Kernel, cell: Value, forget: Value, admit: Value, candidate: Value) -> Value:
        kept = rounded(forget * cell.astype(I32), GATE_FRACTION_BITS)
        added = rounded(admit * candidate, GATE_FRACTION_BITS + update.integer_bits)
        return (kept + added).clamp(update.low, update.high).astype(I16)

    require(abs(update.integer_bits) <= GATE_FRACTION_BITS)  # so that the shift fits in 32 bits
    require(update.integer_bits > -GATE_FRACTION_BITS or not update.double_rounding)
    forget = gate(FORGET, lstm.logistic)
    complement = apply(lambda k, forget: integer_lstm.ONE - forget, I32, forget)
    admit = complement if lstm.coupled else gate(INPUT, lstm.logistic)
    cell = lower.compute(apply(advance, I16, cell, forget, admit, gate(CANDIDATE, lstm.tanh)))
    factors = gate(OUTPUT, lstm.logistic), _looked_up(lstm.cell_tanh, cell)
    product = lower.compute(apply(lambda k, a, b: a * b, I32, *factors))
    hidden = lower.map(
        lambda k, x: requantize.requantize(k, lstm.gated, x),
        lstm.gated.dtype,
        product,
        cost=costs.REQUANTIZE,
    )
    if projection := lstm.projection:
        hidden = integer_product(
            lower,
            projection.dense,
            hidden,
            projection.low,
            projection.high,
            projection.zero_point,
            I8,
        )
    return [hidden, cell]


@lowers(integer_lstm.integer_lstm, live=True)
def _integer_lstm(lower: Lowering, params: IntegerLSTMParams, x: View, *state: View) -> View:
    totals = I16 if lower.isa.prefers_size else I32
    product = functools.partial(
        integer_product, lower, params.input, low=_INT16_MIN, high=_INT16_MAX, dtype=totals
    )
    cell = functools.partial(_integer_step, lower, params)
    return _over_time(lower, x, params.time_major, product, cell, state)
