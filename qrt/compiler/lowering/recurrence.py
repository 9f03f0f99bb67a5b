"""The recurrences of training graphs: a loop over time that keeps every state, and one back.

A state is a sequence with one more row than there are steps. Each step reads one row and writes
the next, so nothing is updated in place.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn import backward, matmul
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.cker.recurrent import training
from qrt.cker.recurrent.training import RecurrenceParams
from qrt.compiler.ir import costs
from qrt.compiler.ir import functions as vector
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Op
from qrt.compiler.ir.values import F32, Value
from qrt.compiler.kernels.scan import Scan
from qrt.compiler.lowering.backward import ELTWISE_BACKWARD
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.elementwise import activation
from qrt.compiler.lowering.reductions import fold
from qrt.compiler.lowering.rules import RULES, lowers, require
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.passes.fusion import fuse

_PLAIN_PRODUCT = matmul.BatchMatMulParams(False, False, FloatArithmetic(-math.inf, math.inf))


@lowers(training.recurrence)
def _recurrence(lower: Lowering, params: RecurrenceParams, *operands: View | None) -> View:
    return _after(_unrolled(lower, params, *operands).hidden)


@lowers(training.recurrence_backward)
def _recurrence_backward(
    lower: Lowering, params: RecurrenceParams, *operands: View | None
) -> Sequence[View]:
    *forward, diff = operands
    assert diff
    return _unrolled(lower, params, *forward).backward(lower.streamable(diff))


def _unrolled(lower: Lowering, params: RecurrenceParams, *operands: View | None) -> _RNN | _LSTM:
    """The backward pass builds on the forward one."""
    from_input, recurrent, peephole, projection = (x and lower.dense(x) for x in operands)
    assert from_input and recurrent

    def unroll() -> _RNN | _LSTM:
        if params.activation:
            return _RNN(lower, params, from_input, recurrent)
        return _LSTM(lower, params, from_input, recurrent, peephole, projection)

    return lower.once((params, *operands), unroll)


class _RNN:
    def __init__(
        self, lower: Lowering, params: RecurrenceParams, from_input: View, recurrent: View
    ) -> None:
        assert params.activation
        self._lower, self._activation, self._recurrent = lower, params.activation, recurrent
        function, weights = activation(params.activation), _transposed(lower, recurrent)

        def step(row: View, hidden: View) -> list[View]:
            return [_map(lower, lambda a, b: function(a + b), row, _times(lower, hidden, weights))]

        self.hidden = _state(lower, from_input.shape, zero_row=0)
        _scan(lower, step, [from_input, _before(self.hidden)], [_after(self.hidden)])

    def backward(self, diff: View) -> list[View]:
        lower, params = self._lower, self._activation
        name = "clip_v2" if params.alg == "clip" else params.alg
        slope = ELTWISE_BACKWARD.get(f"{name}_use_dst_for_bwd")
        require(slope or params.alg == "linear")

        def through(y: Value, own: Value, later: Value) -> Value:
            total = own + later
            return slope(y, total, params.alpha, params.beta) if slope else total * params.alpha

        def step(hidden: View, own: View, later: View) -> list[View]:
            totals = _map(lower, through, hidden, own, later)
            return [totals, _times(lower, totals, self._recurrent)]

        totals, carried = lower.new(F32, diff.shape), _state(lower, diff.shape, zero_row=-1)
        inputs = [_after(self.hidden), diff, _after(carried)]
        _scan(lower, step, _reversed(*inputs), _reversed(totals, _before(carried)))
        return [totals, _outer_sums(lower, _before(self.hidden), totals)]


class _LSTM:
    """Gates are in the order input, forget, candidate, output."""

    def __init__(
        self,
        lower: Lowering,
        params: RecurrenceParams,
        from_input: View,
        recurrent: View,
        peephole: View | None,
        projection: View | None,
    ) -> None:
        self._lower, self._clip = lower, params.cell_clip
        self._recurrent, self._peephole, self._projection = recurrent, peephole, projection
        steps, batch, width = from_input.shape
        by_cell = (steps, batch, width // 4)
        self.hidden = _state(lower, (steps, batch, recurrent.shape[1]), zero_row=0)
        self._cell = _state(lower, by_cell, zero_row=0)
        # The four gates' values, and the tanh of the new cell state.
        self._saved = [lower.new(F32, by_cell) for _ in range(5)]
        weights = _transposed(lower, recurrent), projection and _transposed(lower, projection)
        _scan(
            lower,
            lambda *rows: self._step(*weights, *rows),
            [from_input, _before(self.hidden), _before(self._cell)],
            [_after(self.hidden), _after(self._cell), *self._saved],
        )

    def _step(
        self, recurrent: View, projection: View | None, row: View, hidden: View, cell: View
    ) -> list[View]:
        lower, clip = self._lower, self._clip
        totals = _gates(_map(lower, operator.add, row, _times(lower, hidden, recurrent)))
        admit, forget = (
            _map(lower, vector.logistic, self._peeking(totals[at], at, cell)) for at in (0, 1)
        )
        candidate = _map(lower, vector.tanh, totals[2])
        cell = _map(
            lower,
            lambda c, f, i, g: (c * f + i * g).clamp(-clip, clip),
            cell,
            forget,
            admit,
            candidate,
        )
        output = _map(lower, vector.logistic, self._peeking(totals[3], 2, cell))
        squashed = _map(lower, vector.tanh, cell)
        hidden = _map(lower, operator.mul, output, squashed)
        hidden = _times(lower, hidden, projection) if projection else hidden
        return [hidden, cell, admit, forget, candidate, output, squashed]

    def _peeking(self, total: View, peephole: int, seen: View) -> View:
        """Plus `seen` times one of the three peepholes' weights, if there are any."""
        if not self._peephole:
            return total
        weights = self._peephole.narrow(0, peephole, 1)
        return _map(self._lower, Value.multiply_add, seen, weights, total)

    def backward(self, diff: View) -> list[View]:
        lower, (steps, batch, cells) = self._lower, self._saved[0].shape
        totals, whole = lower.new(F32, (steps, batch, 4 * cells)), lower.new(F32, diff.shape)
        to_hidden = _state(lower, diff.shape, zero_row=-1)
        to_cell = _state(lower, (steps, batch, cells), zero_row=-1)
        before, after = _before(self._cell), _after(self._cell)
        inputs = _reversed(diff, _after(to_hidden), _after(to_cell), before, after, *self._saved)
        outputs = _reversed(totals, whole, _before(to_hidden), _before(to_cell))
        _scan(lower, self._step_backward, inputs, outputs)
        results = [totals, _outer_sums(lower, _before(self.hidden), totals)]
        if self._peephole:
            admit, forget, _, output = _gates(totals)
            pairs = (admit, before), (forget, before), (output, after)
            results.append(lower.concatenate([_dot_by_cell(lower, *pair) for pair in pairs], 1))
        if self._projection:
            gated = _map(lower, operator.mul, *self._saved[3:])
            results.append(_outer_sums(lower, gated, whole))
        return results

    def _step_backward(
        self, own: View, later: View, later_cell: View, before: View, after: View, *saved: View
    ) -> list[View]:
        """The gradients of the gates' totals, the hidden state, and the two earlier states."""
        lower, (admit, forget, candidate, output, squashed) = self._lower, saved

        def through_gate(diff: View, factor: View, gate: View) -> View:
            return _map(lower, lambda d, x, y: d * x * (y * (1 - y)), diff, factor, gate)

        whole = _map(lower, operator.add, own, later)
        gated = _times(lower, whole, self._projection) if self._projection else whole
        to_output = through_gate(gated, squashed, output)
        to_cell = _map(
            lower, lambda c, d, o, y: c + d * o * (1 - y * y), later_cell, gated, output, squashed
        )
        to_cell = self._peeking(to_cell, 2, to_output)
        to_cell = _map(lower, lambda d, c: (abs(c) < self._clip).select(d, 0), to_cell, after)
        to_admit = through_gate(to_cell, candidate, admit)
        to_forget = through_gate(to_cell, before, forget)
        to_candidate = _map(lower, lambda d, i, y: d * i * (1 - y * y), to_cell, admit, candidate)
        totals = lower.concatenate([to_admit, to_forget, to_candidate, to_output], 1)
        earlier = self._peeking(_map(lower, operator.mul, to_cell, forget), 0, to_admit)
        earlier = self._peeking(earlier, 1, to_forget)
        return [totals, whole, _times(lower, totals, self._recurrent), earlier]


def _scan(
    lower: Lowering,
    step: Callable[..., Sequence[View]],
    inputs: Sequence[View],
    outputs: Sequence[View],
) -> None:
    """For each time, the rows of `outputs` are `step` of the rows of `inputs`."""
    sequences = {Buffer(F32, 0): view for view in (*inputs, *outputs)}
    rows = [View(buffer, F32, x.shape[1:], x.strides[1:]) for buffer, x in sequences.items()]
    sources, targets = rows[: len(inputs)], rows[len(inputs) :]
    with lower.apart() as steps:
        for result, target in zip(step(*sources), targets):
            lower.write(result, target)
    body = [op for op in fuse(steps, [row.buffer for row in targets]) if isinstance(op, Op)]
    lower.add(Scan(inputs[0].shape[0], body, sequences))


def _state(lower: Lowering, shape: Sequence[int], zero_row: int) -> View:
    state = lower.new(F32, (shape[0] + 1, *shape[1:]))
    lower.fill(state.narrow(0, zero_row % state.shape[0], 1), 0)
    return state


def _before(state: View) -> View:
    return state.narrow(0, 0, state.shape[0] - 1)


def _after(state: View) -> View:
    return state.narrow(0, 1, state.shape[0] - 1)


def _reversed(*sequences: View) -> list[View]:
    return [x.narrow(0, x.shape[0] - 1, x.shape[0], -1) for x in sequences]


def _gates(totals: View) -> list[View]:
    cells = totals.shape[-1] // 4
    return [totals.narrow(-1, gate * cells, cells) for gate in range(4)]


def _map(lower: Lowering, function: Callable[..., Value], *operands: View) -> View:
    is_curve = function in (vector.logistic, vector.tanh)
    cost = costs.TRANSCENDENTAL if is_curve else len(operands)
    return lower.map(lambda k, *values: function(*values), F32, *operands, cost=cost)


def _transposed(lower: Lowering, matrix: View) -> View:
    return lower.dense(matrix.transpose((1, 0)))


def _times(lower: Lowering, rows: View, matrix: View) -> View:
    product = RULES[matmul.batch_matmul](lower, _PLAIN_PRODUCT, rows, matrix)
    assert isinstance(product, View)
    return product.regrouped(rows.shape[0], matrix.shape[1])


def _outer_sums(lower: Lowering, x: View, diff: View) -> View:
    """The gradient of the weights that x was multiplied by at each time."""
    space = x.shape[:2]
    params = BackwardParams(Window((1, 1), (1, 1), (1, 1), (0, 0), space), space)
    images = (view.regrouped(1, *view.shape) for view in (x, diff))
    sums = RULES[backward.conv_backward_weights](lower, params, *images)
    assert isinstance(sums, View)
    return sums


def _dot_by_cell(lower: Lowering, a: View, b: View) -> View:
    a, b = (lower.reshape(view, 1, -1, view.shape[2]) for view in (a, b))
    return fold(lower, apply(lambda k, x, y: x * y, F32, a, b), operator.add, 0)
