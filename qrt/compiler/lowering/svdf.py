"""SVDF, as a product, a shift of the state, and a reduction over it."""

from __future__ import annotations

import operator

import numpy as np

from qrt.cker.recurrent import svdf
from qrt.compiler.ir import costs, requantize
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, Value
from qrt.compiler.kernels.copy import copy_row
from qrt.compiler.kernels.reduce import widened_product
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.recurrent import activated, float_product, integer_product
from qrt.compiler.lowering.reductions import fold
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View
from qrt.compiler.targets.portable import with_sign


def _push_in_place(k: Kernel, features: View, older: View, memory: View) -> None:
    """All rows move as one run. What that brings to the end of each is then overwritten."""
    rows, length = memory.shape
    for _ in k.share(1, cycles=memory.size):
        copy_row(k, k.at(older) + 1, k.at(memory), memory.size - 1)
        for row in k.range(0, rows):
            newest = with_sign(k.at(features, (row,)).load(), memory.buffer.dtype)
            k.at(memory, (row, length - 1)).store(newest)


def _filtered(lower: Lowering, features: View, state: View, time_weights: np.ndarray) -> View:
    """Push the features into the state, and filter it over time. The result is [batch, units].

    The state has a row for each feature, of its last `length` values with the newest at the end.
    """
    batch, (units, _, length) = features.shape[0], time_weights.shape
    if lower.isa.prefers_size:
        require(state.buffer.is_state)
        memory = state.regrouped(features.size, length)
        lower.routine(_push_in_place, [lower.reshape(features, -1), memory], [memory])
    else:
        older = lower.load_state(state, features.size, length)
        kept = [older.narrow(1, 1, length - 1)] if length > 1 else []
        memory = lower.concatenate([*kept, lower.reshape(features, -1, 1)], 1)
        lower.store_state(memory, state)

    wide = F32 if state.dtype == F32 else I32
    if lower.isa.prefers_size:
        weights = View.of(time_weights.reshape(units, -1, 1))
        weights = weights.broadcast_to((batch, *weights.shape))
    else:
        weights = View.of(np.tile(time_weights, (batch, 1, 1)).reshape(batch * units, -1, 1))
    operands = memory.regrouped(*weights.shape), weights
    products = apply(widened_product, wide, *operands)
    return fold(lower, products, operator.add, 0).regrouped(batch, units)


@lowers(svdf.svdf)
def _svdf(lower: Lowering, params: svdf.SVDFParams, x: View, state: View) -> View:
    sums = _filtered(lower, float_product(lower, params.features, x), state, params.time_weights)
    biased = apply(lambda k, a, b: a + b, F32, *lower.broadcast(sums, View.of(params.bias)))
    return lower.compute(activated(params.activation, biased))


@lowers(svdf.integer_svdf)
def _integer_svdf(lower: Lowering, params: svdf.IntegerSVDFParams, x: View, state: View) -> View:
    def finish(k: Kernel, total: Value, bias: Value) -> Value:
        return requantize.requantize(k, params.output, total + bias)

    limits = np.iinfo(state.dtype)
    features = integer_product(
        lower, params.features, x, limits.min, limits.max, params.state_zero_point, state.dtype
    )
    sums = _filtered(lower, features, state, params.time_weights)
    bias = View.of(params.bias.astype(I32))
    return lower.map(finish, params.output.dtype, sums, bias, cost=costs.REQUANTIZE)
