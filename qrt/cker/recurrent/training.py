"""A recurrence from a zero state, with its weights as operands, and its backward pass.

`from_input` is the product of each step's input with the input weights: [step, batch, gates].
`recurrent` is [gates, outputs]. Only an LSTM may have a `peephole` or a `projection`.
"""

from __future__ import annotations

import math

import numpy as np

from qrt.cker.eltwise import EltwiseParams
from qrt.cker.recurrent import cells
from qrt.cker.recurrent.cells import Arrays, Dense, LSTMCell, VanillaCell
from qrt.on_demand import dataclass


@dataclass(frozen=True)
class RecurrenceParams:
    activation: EltwiseParams | None  # of a plain RNN; None for an LSTM
    cell_clip: float = math.inf


def recurrence(
    params: RecurrenceParams,
    from_input: np.ndarray,
    recurrent: np.ndarray,
    peephole: np.ndarray | None,
    projection: np.ndarray | None,
) -> np.ndarray:
    """Every hidden state: [step, batch, outputs]."""
    cell, state = _start(params, from_input, recurrent, peephole, projection)
    return cells.unroll(cell, from_input, state)[0]


def recurrence_backward(
    params: RecurrenceParams,
    from_input: np.ndarray,
    recurrent: np.ndarray,
    peephole: np.ndarray | None,
    projection: np.ndarray | None,
    diff_dst: np.ndarray,
) -> list[np.ndarray]:
    """The gradient of each operand of `recurrence` that is given."""
    cell, zeros = _start(params, from_input, recurrent, peephole, projection)
    steps: list[Arrays] = []
    cells.unroll(cell, from_input, zeros, steps)
    diff_from_input, _, diffs = cells.unroll_backward(cell, steps, diff_dst, zeros)
    names = ("weights_iter", "weights_peephole", "weights_projection")
    return [diff_from_input, *(diffs[name].T for name in names if name in diffs)]


def _start(
    params: RecurrenceParams,
    from_input: np.ndarray,
    recurrent: np.ndarray,
    peephole: np.ndarray | None,
    projection: np.ndarray | None,
) -> tuple[VanillaCell | LSTMCell, Arrays]:
    """The cell, and its zero state. `peephole` has rows for the input, forget and output gates."""
    batch, (gates, outputs) = from_input.shape[1], recurrent.shape
    hidden = np.zeros((batch, outputs), from_input.dtype)
    if params.activation:
        return VanillaCell(Dense(recurrent), params.activation), (hidden,)
    cell = LSTMCell(
        Dense(recurrent),
        None if peephole is None else np.insert(peephole, -1, 0, axis=0),
        None if projection is None else Dense(projection),
        cell_clip=params.cell_clip,
    )
    return cell, (hidden, np.zeros((batch, gates // 4), from_input.dtype))
