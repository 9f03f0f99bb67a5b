"""Products of int16 activations with int16 weights, which may be computed."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.products import IntegerArithmetic
from qrt.compiler.ir import costs, requantize
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F64, I64, Value
from qrt.compiler.kernels.exact_matmul import float64_matmul
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import require
from qrt.compiler.memory.views import View

_MOST_TERMS = 2**21  # Each is below 2^32, and float64 holds integers up to 2^53.


def int16_product(
    lower: Lowering, arithmetic: IntegerArithmetic, x: View, y: View, bias: View | None = None
) -> View:
    """[*batch, row, depth] times [*batch, depth, column]."""
    stage = arithmetic.stage
    require(not lower.is_live)
    require(x.shape[-1] <= _MOST_TERMS and stage.rescale.real.size == 1)
    batch = lower.common_shape(x.shape[:-2], y.shape[:-2])

    def centred(view: View, zero_point: int) -> View:
        wide = lower.map(lambda k, value: value.astype(F64) - zero_point, F64, view)
        return wide.broadcast_to((*batch, *view.shape[-2:]))

    def finish(k: Kernel, total: Value, bias: Value) -> Value:
        return requantize.requantize(k, stage, total.astype(I64) + bias.astype(I64))

    operands = [centred(x, arithmetic.input_zero_point), centred(y, arithmetic.weight_zero_point)]
    sums = lower.new(F64, (*batch, x.shape[-2], y.shape[-1]))
    lower.routine(float64_matmul, operands, [sums])
    addend = lower.reshape(bias, -1) if bias else View.of(np.zeros((), I64))
    return lower.map(finish, stage.dtype, sums, addend, cost=costs.WIDE_RESCALE + costs.NARROW)
