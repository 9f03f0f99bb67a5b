"""The fused RNNs and LSTMs. Each sample is a whole sequence, which starts from a zero state.

The input's product is taken for all steps at once, and the rest is one internal operator.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from qrt.cker.eltwise import EltwiseParams
from qrt.cker.recurrent import sequences
from qrt.cker.recurrent.cells import TANH, Dense, LSTMCell, VanillaCell
from qrt.cker.recurrent.training import RecurrenceParams
from qrt.optimize.training.batching.nn import dense
from qrt.optimize.training.batching.rules import Call, batches, require, shared
from qrt.optimize.training.trace import Symbol, concatenate

# Where an LSTM's weights lie among its inputs, counted from its first. The input gate is first.
_INPUT, _RECURRENT, _PEEPHOLE, _BIAS = range(4), range(4, 8), range(8, 11), range(11, 15)
_PROJECTION = 15
_SECOND_DIRECTION = {VanillaCell: 5, LSTMCell: 18}  # where its weights start


@batches(sequences.sequence)
def _sequence(call: Call, x: Symbol) -> Symbol:
    time_major = call.params.time_major
    outputs = _direction(call, call.params, _by_time(x, time_major), first=1)
    return _by_sample(outputs, x.shape[0], time_major)


@batches(sequences.bidirectional_sequence)
def _bidirectional_sequence(call: Call, x: Symbol) -> Symbol | Sequence[Symbol]:
    require(call.input(call.layer.operands[1]) is None, "with an auxiliary input")
    forward, backward = call.params.directions
    steps = _by_time(x, forward.time_major)
    outputs = [
        _direction(call, forward, steps, first=1),
        _direction(call, backward, steps[::-1], _SECOND_DIRECTION[type(backward.cell)])[::-1],
    ]
    results = [concatenate(outputs, 2)] if call.params.merge else outputs
    return [_by_sample(result, x.shape[0], forward.time_major) for result in results]


def _by_time(x: Symbol, time_major: bool) -> Symbol:
    """As [step, sequence, channel]. A sample of rank 2 is a single step."""
    if len(x.shape) == 3:
        return x.reshape(1, -1, x.shape[-1])
    x = x.transpose(1, 0, 2, 3) if time_major else x.transpose(2, 0, 1, 3)
    return x.reshape(x.shape[0], -1, x.shape[-1])


def _by_sample(y: Symbol, batch: int, time_major: bool) -> Symbol:
    y = y.reshape(y.shape[0], batch, -1, y.shape[-1])
    return y.transpose(1, 0, 2, 3) if time_major else y.transpose(1, 2, 0, 3)


def _direction(call: Call, params: sequences.SequenceParams, steps: Symbol, first: int) -> Symbol:
    """Its weights are the operator's inputs from `first` on."""

    def given(positions: Iterable[int]) -> list[Symbol]:
        inputs = (call.input(first + position) for position in positions)
        return [shared(weights) for weights in inputs if weights]

    cell, peephole, projection = params.cell, None, None
    if isinstance(cell, VanillaCell):
        require(cell.activation != "sign_bit", "with the activation SIGN_BIT")
        assert isinstance(cell.activation, EltwiseParams)
        (matrix, recurrent, bias), recurrence = given(range(3)), RecurrenceParams(cell.activation)
    else:
        assert isinstance(cell, LSTMCell)
        _require_a_backward_pass(cell)

        def gates(positions: range) -> Symbol:
            """A coupled input gate is one minus the forget gate: that gate of the negated sum."""
            parts = given(positions[cell.coupled :])
            return concatenate([-parts[0], *parts] if cell.coupled else parts)

        matrix, recurrent, bias = map(gates, (_INPUT, _RECURRENT, _BIAS))
        if cell.peephole is not None:
            peephole = gates(_PEEPHOLE).reshape(len(_PEEPHOLE), -1)
        if cell.projection is not None:
            (projection,) = given([_PROJECTION])
        recurrence = RecurrenceParams(None, cell.cell_clip)
    from_input = dense(steps, matrix, bias).reshape(*steps.shape[:2], -1)
    operands = from_input, recurrent, peephole, projection
    return steps.trace.internal("recurrence", recurrence, *operands)


def _require_a_backward_pass(cell: LSTMCell) -> None:
    require(cell.activation is TANH, "with another activation than TANH")
    require(cell.layer_norm is None, "with layer normalization")
    require(isinstance(cell.recurrent, Dense), "with diagonal weights")
    if cell.projection is not None:
        is_linear = cell.projection.bias is None and cell.projection_clip == math.inf
        require(is_linear, "with a projection that has a bias or is clipped")
