"""The float recurrent operators: cells run over sequences, with state that is updated in place."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize, quantize
from qrt.cker.recurrent.cells import Cell, Dense, LSTMCell, unroll
from qrt.on_demand import dataclass


def by_time(x: np.ndarray, time_major: bool) -> np.ndarray:
    """A sequence as [steps, batch, channels], or back again. Rank 2 is a single step."""
    if x.ndim == 2:
        return x[None]
    return x if time_major else x.swapaxes(0, 1)


def by_sample(state: np.ndarray, batch: int) -> np.ndarray:
    """State may have any shape that holds its values."""
    return state.reshape(batch, -1 if batch else state.shape[-1])


def assign(state: np.ndarray, value: np.ndarray) -> None:
    state[...] = value.reshape(state.shape)


@dataclass(frozen=True, eq=False)
class SequenceParams:
    input: Dense  # with the gates' bias, unless the cell adds that after a layer norm
    cell: Cell
    time_major: bool


def _advance(cell: Cell, from_input: np.ndarray, state: tuple[np.ndarray, ...]) -> np.ndarray:
    batch = from_input.shape[1]
    outputs, last = unroll(cell, from_input, tuple(by_sample(part, batch) for part in state))
    for part, value in zip(state, last):
        assign(part, value)
    return outputs


def sequence(params: SequenceParams, x: np.ndarray, *state: np.ndarray) -> np.ndarray:
    """The state is the hidden state, then an LSTM's cell state."""
    outputs = _advance(params.cell, params.input(by_time(x, params.time_major)), state)
    return by_time(outputs, params.time_major)


def sequence_from(params: SequenceParams, x: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Every hidden state that follows a given one, which stays as it is."""
    return sequence(params, x, first.copy())


def last_state_from(params: SequenceParams, x: np.ndarray, first: np.ndarray) -> np.ndarray:
    hidden = first.copy()
    sequence(params, x, hidden)
    return hidden


@dataclass(frozen=True, eq=False)
class BidirectionalParams:
    directions: tuple[SequenceParams, SequenceParams]
    aux: tuple[Dense, Dense] | None  # for each direction
    aux_feeds_backward: bool  # the backward direction runs on the aux input instead of on x
    merge: bool
    repeats: int = 1  # how often the whole sequence is run, with the state carried on


def bidirectional_sequence(
    params: BidirectionalParams, x: np.ndarray, aux: np.ndarray | None, *state: np.ndarray
) -> np.ndarray | list[np.ndarray]:
    """The state is the forward direction's, then the backward one's."""
    sources = x, (aux if params.aux_feeds_backward and aux is not None else x)
    states = state[: len(state) // 2], state[len(state) // 2 :]
    results = []
    for index, (direction, stride) in enumerate(zip(params.directions, (1, -1))):
        from_input = direction.input(sources[index])
        if params.aux and aux is not None:
            from_input += params.aux[index](aux)
        from_input = by_time(from_input, direction.time_major)[::stride]
        for _ in range(params.repeats):
            outputs = _advance(direction.cell, from_input, states[index])
        results.append(by_time(outputs[::stride], direction.time_major))
    return np.concatenate(results, -1) if params.merge else results


@dataclass(frozen=True, eq=False)
class QuantizedSequenceParams:
    real: SequenceParams
    input: QuantizeParams
    state: tuple[QuantizeParams, ...]
    output: QuantizeParams


def quantized_sequence(
    params: QuantizedSequenceParams, x: np.ndarray, *state: np.ndarray
) -> np.ndarray:
    """Real arithmetic between quantized tensors."""
    real_state = list(map(dequantize, params.state, state))
    outputs = sequence(params.real, dequantize(params.input, x), *real_state)
    for part, value in zip(state, map(quantize, params.state, real_state)):
        assign(part, value)
    return quantize(params.output, outputs)


@dataclass(frozen=True, eq=False)
class BasicLSTMParams:
    gates: Dense  # of the input joined to the hidden state: input, candidate, forget, output
    in_place: tuple[bool, bool]  # whether the hidden and the cell state are variables


def basic_lstm(
    params: BasicLSTMParams, x: np.ndarray, hidden: np.ndarray, cell: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The new hidden and cell state, the joined operand, and the gates' totals."""
    joined = np.hstack([x, hidden])
    totals = params.gates(joined)
    admit, candidate, forget, output = np.hsplit(totals, 4)
    state, _ = LSTMCell(params.gates).update(np.hstack([admit, forget, candidate, output]), cell)
    assign_variables(params.in_place, (hidden, cell), state)
    return *state, joined, totals


def assign_variables(
    in_place: tuple[bool, ...], state: tuple[np.ndarray, ...], values: tuple[np.ndarray, ...]
) -> None:
    for is_variable, part, value in zip(in_place, state, values):
        if is_variable:
            assign(part, value)
