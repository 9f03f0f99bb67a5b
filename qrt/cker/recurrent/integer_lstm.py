"""The integer LSTMs. Gate totals are int16 in Q3.12, and gates are int16 in Q0.15.

Gates lie side by side along the last axis, in the order of `cells`. A Rescale of gates has one
entry for each of their rows.
"""

from __future__ import annotations

import functools

import numpy as np

from qrt.cker.arithmetic import libm
from qrt.cker.arithmetic.fixed_point import (
    divide_towards_zero,
    multiply_by_quantized_multiplier,
    round_half_away,
    saturate,
    shift_right_ties_away,
    wrap_to_int32,
)
from qrt.cker.arithmetic.fixed_point_math import FixedPointSigmoid, inverse_sqrt_multiplier
from qrt.cker.arithmetic.lookup import LookupParams, every_value, lookup
from qrt.cker.arithmetic.quantized_activations import InterpolatedSigmoid
from qrt.cker.arithmetic.rescale import OutputStage, Rescale, Rounding
from qrt.cker.eltwise import EltwiseParams, eltwise
from qrt.cker.recurrent.cells import CANDIDATE, FORGET, INPUT, LOGISTIC, OUTPUT, TANH
from qrt.cker.recurrent.sequences import assign, assign_variables, by_sample, by_time
from qrt.on_demand import dataclass

GATE_FRACTION_BITS = 15
ONE = 2**GATE_FRACTION_BITS - 1
GATE_INTEGER_BITS = 3  # of a gate's total, before its activation
NORM_FRACTION_BITS = 10  # of the mean and the normalized values inside a layer norm


@functools.cache
def logistic_table() -> LookupParams:
    return LookupParams.of(FixedPointSigmoid(False, GATE_INTEGER_BITS), np.dtype(np.int16))


@functools.cache
def tanh_table(integer_bits: int) -> LookupParams:
    if not 0 <= integer_bits <= 6:  # TFLite has no fixed-point tanh there
        return truncated_table(TANH, integer_bits)
    return LookupParams.of(FixedPointSigmoid(True, integer_bits), np.dtype(np.int16))


@functools.cache
def interpolated_table(integer_bits: int, *, is_tanh: bool) -> LookupParams:
    """The function of the int16 LOGISTIC or TANH operator."""
    sigmoid = InterpolatedSigmoid.at(2.0 ** (integer_bits - 15), is_tanh=is_tanh)
    return LookupParams.of(sigmoid, np.dtype(np.int16))


@functools.cache
def truncated_table(function: EltwiseParams, integer_bits: int) -> LookupParams:
    """A float32 function of int16 values, cut towards zero to Q0.15."""
    real = every_value(np.dtype(np.int16)) * np.float32(2.0 ** (integer_bits - 15))
    return LookupParams(saturate(np.trunc(eltwise(function, real) * 2**15), np.int16))


@dataclass(frozen=True, eq=False)
class IntegerDense:
    """rescale(x times the transposed weights + bias), not yet saturated."""

    weights: np.ndarray  # [outputs, inputs], with no zero point
    bias: np.ndarray  # with x's zero point folded in; int64 under wide rounding, else int32
    rescale: Rescale

    @classmethod
    def folding(
        cls, zero_point: int, weights: np.ndarray, bias: np.ndarray | int, rescale: Rescale
    ) -> IntegerDense:
        folded = bias - zero_point * weights.sum(1, dtype=np.int64)
        sums = np.int64 if rescale.rounding is Rounding.WIDE else np.int32
        return cls(weights, folded.astype(sums), rescale)

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        return self.weights.T.astype(np.float64)  # in which BLAS sums them exactly

    def __call__(self, x: np.ndarray) -> np.ndarray:
        product = np.tensordot(x.astype(np.float64), self._columns, 1).astype(np.int64)
        return self.rescale(product + self.bias)


@dataclass(frozen=True, eq=False)
class Peephole:
    weights: np.ndarray  # int16 [gates, batch, cells]; the candidate's are not used
    rescales: tuple[Rescale, ...]  # by gate


@dataclass(frozen=True, eq=False)
class IntegerLayerNorm:
    """Of one gate."""

    weights: np.ndarray  # int16
    bias: np.ndarray  # int32, in 1/1024 of the weights' steps
    rescale: Rescale  # from the weights' steps to Q3.12
    fallback_variance: int  # for a row whose variance rounds to zero

    def __call__(self, totals: np.ndarray) -> np.ndarray:
        x, count, bits = totals.astype(np.int64), totals.shape[-1], NORM_FRACTION_BITS
        mean = divide_towards_zero(x.sum(-1, keepdims=True) << bits, count)
        mean_square = np.square(x).sum(-1, keepdims=True) * (4**bits // count)
        variance = (mean_square - mean * mean) >> 2 * bits
        inverse = inverse_sqrt_multiplier(np.where(variance < 1, self.fallback_variance, variance))
        normal = multiply_by_quantized_multiplier((x << bits) - mean, *inverse)
        weighted = shift_right_ties_away(wrap_to_int32(normal * self.weights + self.bias), bits)
        return saturate(self.rescale(weighted), np.int16)


@dataclass(frozen=True, eq=False)
class CellUpdate:
    integer_bits: int  # of the int16 cell state
    low: int
    high: int
    double_rounding: bool = False  # each product is rounded and saturated as by an int16 MUL

    def __call__(
        self, cell: np.ndarray, forget: np.ndarray, admit: np.ndarray, candidate: np.ndarray
    ) -> np.ndarray:
        times = _times_rounded_twice if self.double_rounding else _times
        kept = times(forget, cell, GATE_FRACTION_BITS)
        added = times(admit, candidate, GATE_FRACTION_BITS + self.integer_bits)
        return np.clip(kept + added, self.low, self.high).astype(np.int16)


def _times(a: np.ndarray, b: np.ndarray, shift: int) -> np.ndarray:
    return shift_right_ties_away(np.multiply(a, b, dtype=np.int64), shift)


def _times_rounded_twice(a: np.ndarray, b: np.ndarray, shift: int) -> np.ndarray:
    rescaled = multiply_by_quantized_multiplier(_times(a, b, 0), 2**30, 1 - shift)
    return np.clip(rescaled, -ONE - 1, ONE)


@dataclass(frozen=True, eq=False)
class Projection:
    dense: IntegerDense
    zero_point: int
    low: int
    high: int

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.clip(self.dense(x) + self.zero_point, self.low, self.high).astype(np.int8)


@dataclass(frozen=True, eq=False)
class IntegerLSTMParams:
    input: IntegerDense  # with the gates' bias, unless a layer norm adds it
    recurrent: IntegerDense
    logistic: LookupParams
    tanh: LookupParams
    cell_update: CellUpdate
    cell_tanh: LookupParams
    gated: OutputStage  # takes the output gate times the cell's tanh to the hidden state's type
    time_major: bool
    recurrent_bounds: tuple[int, int]  # of the recurrent product, before the input's is added
    coupled: bool = False
    peephole: Peephole | None = None
    layer_norms: tuple[IntegerLayerNorm, ...] | None = None  # by gate
    projection: Projection | None = None


def integer_lstm(
    params: IntegerLSTMParams, x: np.ndarray, hidden_state: np.ndarray, cell_state: np.ndarray
) -> np.ndarray:
    """int8 activations and weights, with int16 gates and cell state: TFLite's 8x8_16.

    TFLite Micro's int16 LSTM is the same on int16 activations.
    """

    def gate(index: int, table: LookupParams) -> np.ndarray:
        total = totals[index]
        if params.peephole and index != CANDIDATE:
            product = np.multiply(params.peephole.weights[index], cell, dtype=np.int64)
            total = saturate(total + params.peephole.rescales[index](product), np.int16)
        return lookup(table, params.layer_norms[index](total) if params.layer_norms else total)

    from_input = saturate(params.input(by_time(x, params.time_major)), np.int16)
    steps, batch, _ = from_input.shape
    hidden, cell = by_sample(hidden_state, batch), by_sample(cell_state, batch)
    outputs = np.empty((steps, *hidden.shape), hidden.dtype)
    for time in range(steps):
        remembered = np.clip(params.recurrent(hidden), *params.recurrent_bounds)
        summed = saturate(from_input[time] + remembered, np.int16)
        totals = np.hsplit(summed, 3 if params.coupled else 4)
        forget = gate(FORGET, params.logistic)
        admit = ONE - forget if params.coupled else gate(INPUT, params.logistic)
        cell = params.cell_update(cell, forget, admit, gate(CANDIDATE, params.tanh))
        output = gate(OUTPUT, params.logistic)
        hidden = params.gated(_times(output, lookup(params.cell_tanh, cell), 0))
        outputs[time] = hidden = params.projection(hidden) if params.projection else hidden
    assign(hidden_state, hidden)
    assign(cell_state, cell)
    return by_time(outputs, params.time_major)


@dataclass(frozen=True, eq=False)
class NarrowProduct:
    """A product that passes through int8 on its way into the gates' totals."""

    dense: IntegerDense
    zero_points: np.ndarray  # of that int8, for each row
    rescale: Rescale

    def __call__(self, x: np.ndarray) -> np.ndarray:
        narrow = saturate(self.dense(x) + self.zero_points, np.int8)
        return self.rescale(narrow - self.zero_points)


@dataclass(frozen=True, eq=False)
class NarrowLSTMParams:
    input: NarrowProduct
    recurrent: NarrowProduct
    norm_weights: np.ndarray  # float32 [gates, 1, cells], as stored
    norm_scales: np.ndarray  # float32 [gates, 1, 1]
    norm_bias: np.ndarray  # float32 [gates, 1, cells], real
    cell_update: CellUpdate
    projection: Projection


def narrow_lstm(
    params: NarrowLSTMParams, x: np.ndarray, hidden_state: np.ndarray, cell_state: np.ndarray
) -> np.ndarray:
    """TFLite's 8x8_8: one coupled step, whose layer norm and gate functions are in float32."""
    hidden, cell = by_sample(hidden_state, len(x)), by_sample(cell_state, len(x))
    summed = saturate(params.input(x) + params.recurrent(hidden), np.int16)
    totals = np.array(np.hsplit(summed, 3), np.float32)

    def mean_in_order(values: np.ndarray) -> np.ndarray:
        return values.cumsum(-1)[..., -1:] / np.float32(values.shape[-1])

    mean = mean_in_order(totals)
    variance = mean_in_order(totals * totals) - mean * mean
    normal = (totals - mean) * (1 / libm.sqrt(np.where(variance == 0, np.float32(1e-8), variance)))
    real = normal * params.norm_weights * params.norm_scales + params.norm_bias
    forget, candidate, output = saturate(np.nan_to_num(round_half_away(real * 2**12)), np.int16)

    logistic = truncated_table(LOGISTIC, GATE_INTEGER_BITS)
    forget, output = lookup(logistic, forget), lookup(logistic, output)
    candidate = lookup(truncated_table(TANH, GATE_INTEGER_BITS), candidate)
    cell = params.cell_update(cell, forget, ONE - forget, candidate)
    hidden = params.projection(_times(output, lookup(truncated_table(TANH, 0), cell), 15))
    assign(hidden_state, hidden)
    assign(cell_state, cell)
    return hidden


@dataclass(frozen=True, eq=False)
class IntegerBasicLSTMParams:
    gates: IntegerDense  # of the input joined to the hidden state: input, candidate, forget, output
    last_shift: int  # to the right, with ties upwards, after the product's own rescale
    in_place: tuple[bool, bool]  # whether the hidden and the cell state are variables


def integer_basic_lstm(
    params: IntegerBasicLSTMParams, x: np.ndarray, hidden: np.ndarray, cell: np.ndarray
) -> tuple[np.ndarray, ...]:
    """`basic_lstm` with uint8 activations in Q0.7 about 128, and a cell state in Q4.11."""

    def high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (np.multiply(a, b, dtype=np.int64) + 2**14) >> 15

    joined = np.hstack([x, hidden])
    half = (1 << params.last_shift) >> 1
    totals = saturate((params.gates(joined) + half) >> params.last_shift, np.int16)
    admit, _, forget, output = np.hsplit(lookup(logistic_table(), totals), 4)
    candidate = lookup(tanh_table(GATE_INTEGER_BITS), np.hsplit(totals, 4)[1])
    admitted = shift_right_ties_away(high_product(admit, candidate), 4)
    new_cell = saturate(admitted + high_product(forget, cell), np.int16)
    squashed = lookup(
        tanh_table(GATE_INTEGER_BITS), saturate(2 * new_cell.astype(np.int64), np.int16)
    )
    new_hidden = saturate(shift_right_ties_away(high_product(output, squashed), 8) + 128, np.uint8)
    assign_variables(params.in_place, (hidden, cell), (new_hidden, new_cell))
    return new_hidden, new_cell, joined, totals
