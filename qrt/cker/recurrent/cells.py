"""The float recurrent cells, forward and backward, for the runtime and the `rnn` primitive alike.

A cell is one step without its input product, which the caller takes for all steps at once. Gates
lie side by side along the last axis. Each cell has three methods:

- `step(from_input, *state)` gives the next state, hidden state first, and what backward needs.
- `step_backward(saved, *diff_state)` gives the earlier state's gradient, and the gradients inside
  the step, that of `from_input` first.
- `gradients(saved, diffs)` takes the rows of all steps, and gives the gradients of the weights.
"""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from qrt.cker.arithmetic.hybrid import quantize_rows
from qrt.cker.eltwise import EltwiseParams, eltwise, eltwise_backward
from qrt.on_demand import dataclass

Arrays = tuple[np.ndarray, ...]
Activation = EltwiseParams | Literal["sign_bit"]

TANH, LOGISTIC = EltwiseParams("tanh"), EltwiseParams("logistic")
_TANH_FROM_DST = EltwiseParams("tanh_use_dst_for_bwd")
_LOGISTIC_FROM_DST = EltwiseParams("logistic_use_dst_for_bwd")

# An LSTM's gates. They count from the end, because a coupled LSTM has no input gate.
INPUT, FORGET, CANDIDATE, OUTPUT = -4, -3, -2, -1

LAYER_NORM_EPSILON = 1e-8  # added to the variance


def activate(activation: Activation, x: np.ndarray) -> np.ndarray:
    return np.signbit(x).astype(x.dtype) if activation == "sign_bit" else eltwise(activation, x)


def _clipped(x: np.ndarray, limit: float) -> np.ndarray:
    return x if limit == math.inf else np.clip(x, -limit, limit)


@dataclass(frozen=True, eq=False)
class Dense:
    """x times the transposed weights, plus a bias, in one product however many rows x has."""

    weights: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | None = None
    scales: np.ndarray | None = None  # [outputs], for int8 weights: each row of x is quantized too
    asymmetric: bool = False  # whether those rows get a zero point
    zero_point_last: bool = False  # and whether it is added after rounding

    @functools.cached_property
    def _float_weights(self) -> np.ndarray:
        return self.weights.astype(np.float32)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if self.scales is None:
            product = rows @ self.weights.T
        else:
            steps, row_scales = quantize_rows(
                rows, self.asymmetric, zero_point_last=self.zero_point_last
            )
            product = (steps @ self._float_weights.T) * (row_scales * self.scales)
        if self.bias is not None:
            product += self.bias
        return product.reshape(*x.shape[:-1], len(self.weights))

    def backward(self, diff: np.ndarray) -> np.ndarray:
        return diff @ self.weights


@dataclass(frozen=True, eq=False)
class Diagonal:
    """A diagonal matrix for each gate."""

    weights: np.ndarray  # [gates, cells]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return (x[:, None] * self.weights).reshape(len(x), self.weights.size)


@dataclass(frozen=True, eq=False)
class VanillaCell:
    recurrent: Dense
    activation: Activation

    def step(self, from_input: np.ndarray, hidden: np.ndarray) -> tuple[Arrays, Arrays]:
        total = from_input + self.recurrent(hidden)
        return (activate(self.activation, total),), (hidden, total)

    def step_backward(self, saved: Arrays, diff_hidden: np.ndarray) -> tuple[Arrays, Arrays]:
        assert isinstance(self.activation, EltwiseParams)
        diff_total = eltwise_backward(self.activation, saved[1], diff_hidden)
        return (self.recurrent.backward(diff_total),), (diff_total,)

    def gradients(self, saved: Arrays, diffs: Arrays) -> dict[str, np.ndarray]:
        return {"weights_iter": saved[0].T @ diffs[0], "bias": diffs[0].sum(0)}


@dataclass(frozen=True, eq=False)
class LSTMCell:
    """Gates: input, forget, candidate, output.

    Backward covers the first three fields, and `cell_clip`.
    """

    recurrent: Dense | Diagonal
    peephole: np.ndarray | None = None  # [gates, cells]; the candidate's row is not used
    projection: Dense | None = None
    coupled: bool = False  # the input gate is left out, and is one minus the forget gate
    layer_norm: tuple[np.ndarray, np.ndarray] | None = None  # scale and bias, [gates, cells] each
    activation: Activation = TANH  # of the candidate, and of the cell state on its way out
    cell_clip: float = math.inf
    projection_clip: float = math.inf

    def step(
        self, from_input: np.ndarray, hidden: np.ndarray, cell: np.ndarray
    ) -> tuple[Arrays, Arrays]:
        state, saved = self.update(from_input + self.recurrent(hidden), cell)
        return state, (hidden, *saved)

    def update(self, totals: np.ndarray, cell: np.ndarray) -> tuple[Arrays, Arrays]:
        """The step from the gates' summed products on."""
        totals = totals.reshape(len(cell), 3 if self.coupled else 4, cell.shape[1])

        def gate(index: int, activation: Activation, peeked: np.ndarray | None) -> np.ndarray:
            total = totals[:, index]
            if self.peephole is not None and peeked is not None:
                total = total + self.peephole[index] * peeked
            if self.layer_norm is not None:
                scale, bias = self.layer_norm
                centred = total - total.mean(-1, keepdims=True)
                variance = np.square(centred).mean(-1, keepdims=True)
                total = (
                    centred / np.sqrt(variance + LAYER_NORM_EPSILON) * scale[index] + bias[index]
                )
            return activate(activation, total)

        forget = gate(FORGET, LOGISTIC, cell)
        admit = 1 - forget if self.coupled else gate(INPUT, LOGISTIC, cell)
        candidate = gate(CANDIDATE, self.activation, None)
        new_cell = _clipped(forget * cell + admit * candidate, self.cell_clip)
        output = gate(OUTPUT, LOGISTIC, new_cell)
        squashed = activate(self.activation, new_cell)
        hidden = output * squashed
        if self.projection is not None:
            hidden = _clipped(self.projection(hidden), self.projection_clip)
        return (hidden, new_cell), (cell, new_cell, admit, forget, candidate, output, squashed)

    def step_backward(
        self, saved: Arrays, diff_hidden: np.ndarray, diff_cell: np.ndarray
    ) -> tuple[Arrays, Arrays]:
        assert isinstance(self.recurrent, Dense)
        _, cell, new_cell, admit, forget, candidate, output, squashed = saved
        peephole = np.zeros(4, cell.dtype) if self.peephole is None else self.peephole
        diff_gated = self.projection.backward(diff_hidden) if self.projection else diff_hidden
        diff_output = eltwise_backward(_LOGISTIC_FROM_DST, output, diff_gated * squashed)
        diff_cell = diff_cell + eltwise_backward(_TANH_FROM_DST, squashed, diff_gated * output)
        diff_cell += diff_output * peephole[OUTPUT]
        diff_cell *= np.abs(new_cell) < self.cell_clip
        diff_admit = eltwise_backward(_LOGISTIC_FROM_DST, admit, diff_cell * candidate)
        diff_forget = eltwise_backward(_LOGISTIC_FROM_DST, forget, diff_cell * cell)
        diff_candidate = eltwise_backward(_TANH_FROM_DST, candidate, diff_cell * admit)
        diff_totals = np.hstack([diff_admit, diff_forget, diff_candidate, diff_output])
        peeked = diff_admit * peephole[INPUT] + diff_forget * peephole[FORGET]
        diff_state = self.recurrent.backward(diff_totals), diff_cell * forget + peeked
        return diff_state, (diff_totals, diff_hidden)

    def gradients(self, saved: Arrays, diffs: Arrays) -> dict[str, np.ndarray]:
        hidden, cell, new_cell, *_, output, squashed = saved
        diff_totals, diff_hidden = diffs
        result = {"weights_iter": hidden.T @ diff_totals, "bias": diff_totals.sum(0)}
        if self.peephole is not None:
            admit, forget, _, last = np.hsplit(diff_totals, 4)
            terms = np.hstack([admit * cell, forget * cell, last * new_cell])
            result["weights_peephole"] = terms.sum(0)
        if self.projection is not None:
            result["weights_projection"] = (output * squashed).T @ diff_hidden
        return result


@dataclass(frozen=True, eq=False)
class GRUCell:
    """Gates: update, reset, candidate."""

    recurrent_gates: Dense  # to update and reset
    recurrent_candidate: Dense
    linear_before_reset: bool  # the reset gate scales the candidate's product, not its operand

    def step(self, from_input: np.ndarray, hidden: np.ndarray) -> tuple[Arrays, Arrays]:
        size = hidden.shape[1]
        gates = eltwise(LOGISTIC, from_input[:, : 2 * size] + self.recurrent_gates(hidden))
        update, reset = gates[:, :size], gates[:, size:]
        before_reset = self.recurrent_candidate(hidden) if self.linear_before_reset else hidden
        remembered = reset * before_reset
        if not self.linear_before_reset:
            remembered = self.recurrent_candidate(remembered)
        candidate = eltwise(TANH, from_input[:, 2 * size :] + remembered)
        new_hidden = update * hidden + (1 - update) * candidate
        return (new_hidden,), (hidden, update, reset, candidate, before_reset)

    def step_backward(self, saved: Arrays, diff_hidden: np.ndarray) -> tuple[Arrays, Arrays]:
        hidden, update, reset, candidate, before_reset = saved
        through_product = self.recurrent_candidate.backward
        diff_candidate = eltwise_backward(_TANH_FROM_DST, candidate, diff_hidden * (1 - update))
        if self.linear_before_reset:
            diff_after_reset, diff_product = diff_candidate, diff_candidate * reset
            diff_remembered = through_product(diff_product)
        else:
            diff_after_reset, diff_product = through_product(diff_candidate), diff_candidate
            diff_remembered = diff_after_reset * reset
        diff_gates = eltwise_backward(
            _LOGISTIC_FROM_DST,
            np.hstack([update, reset]),
            np.hstack([diff_hidden * (hidden - candidate), diff_after_reset * before_reset]),
        )
        earlier = diff_hidden * update + diff_remembered + self.recurrent_gates.backward(diff_gates)
        return (earlier,), (np.hstack([diff_gates, diff_candidate]), diff_gates, diff_product)

    def gradients(self, saved: Arrays, diffs: Arrays) -> dict[str, np.ndarray]:
        hidden, _, reset, *_ = saved
        diff_totals, diff_gates, diff_product = diffs
        operand = hidden if self.linear_before_reset else reset * hidden
        biased = [diff_totals, diff_product] if self.linear_before_reset else [diff_totals]
        weights = np.hstack([hidden.T @ diff_gates, operand.T @ diff_product])
        return {"weights_iter": weights, "bias": np.hstack(biased).sum(0)}


Cell = VanillaCell | LSTMCell | GRUCell


def unroll(
    cell: Cell, from_input: np.ndarray, state: Arrays, trace: list[Arrays] | None = None
) -> tuple[np.ndarray, Arrays]:
    """Every hidden state, [steps, batch, outputs], and the last state. Saves steps in `trace`."""
    outputs = np.empty((len(from_input), *state[0].shape), state[0].dtype)
    for time, row in enumerate(from_input):
        state, saved = cell.step(row, *state)
        outputs[time] = state[0]
        if trace is not None:
            trace.append(saved)
    return outputs, state


def unroll_backward(
    cell: Cell, trace: list[Arrays], diff_outputs: np.ndarray, diff_state: Arrays
) -> tuple[np.ndarray, Arrays, dict[str, np.ndarray]]:
    """The gradients of `from_input` (as rows), of the first state, and of the cell's weights."""
    inside = []
    for saved, diff_output in zip(trace[::-1], diff_outputs[::-1]):
        diff_state, diffs = cell.step_backward(saved, diff_state[0] + diff_output, *diff_state[1:])
        inside.append(diffs)
    saved, diffs = (tuple(map(np.concatenate, zip(*steps))) for steps in (trace, inside[::-1]))
    return diffs[0], diff_state, cell.gradients(saved, diffs)
