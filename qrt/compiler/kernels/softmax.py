"""The arithmetic of fixed-point softmax, and a kernel of it that needs no memory but its table."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic import fixed_point_math
from qrt.cker.softmax import SUM_BITS
from qrt.compiler.ir.functions import INT32_WORD
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.scalar import load, store
from qrt.compiler.ir.values import I32, I64, Index, Value
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity

_CYCLES_PER_ELEMENT = 40


def total_type(count: int) -> np.dtype:
    """For a row's sum of exponentials, each of which is at most one."""
    return I64 if capacity(count) >= 2**SUM_BITS else I32


def term_of_total(exponential: Value) -> Value:
    """Shifting by one bit less, and rounding with that bit, cannot overflow."""
    return ((exponential >> (SUM_BITS - 1)) + 1) >> 1


def reciprocal(bits: int, total: Value) -> tuple[Value, Value]:
    """The fraction and the shift that take an exponential to steps of a result with these bits."""
    fraction, exponent = fixed_point_math.reciprocal(total, SUM_BITS, INT32_WORD)
    return fraction, exponent + (31 - bits)


def probability_steps(exponential: Value, fraction: Value, shift: Value) -> Value:
    """Above the lowest value of the result's type."""
    product = ((exponential.astype(I64) * fraction.astype(I64) + 2**30) >> 31).astype(I32)
    # Shifting by one bit less, and rounding with that bit, cannot overflow int32.
    doubled = (shift <= 31).select(product >> (shift - 1).minimum(31), 0)
    return (doubled + 1) >> 1


def softmax_by_rows(exponentials: np.ndarray, k: Kernel, source: View, target: View) -> None:
    """Along the middle axis of [outer, count, inner]. `exponentials` are by depth below the peak.

    The table ends at the first that adds nothing to a total, and so makes no step of a result.
    """
    last = min(int(np.count_nonzero(exponentials >> (SUM_BITS - 1))), len(exponentials) - 1)
    table, deepest = k.table(exponentials[: last + 1].astype(I32)), Loaded(last)
    (outer, count, inner), limits = source.shape, np.iinfo(target.dtype)

    def normalize(row: Index, column: Index) -> None:
        def logit(at: Index) -> Value:
            return load(k, source, row, at, column).astype(I32)

        def exponential(at: Index) -> Value:
            return (table + (peak[0] - logit(at)).minimum(deepest)).load()

        peak = [k.constant(np.iinfo(source.dtype).min, I32)]
        total = [k.constant(0, total_type(count))]
        for at in k.range(0, count, 1, peak):
            peak[0] = peak[0].maximum(logit(at))
        for at in k.range(0, count, 1, total):
            total[0] += term_of_total(exponential(at)).astype(total[0].dtype)
        fraction, shift = (x.astype(I32) for x in reciprocal(limits.bits, total[0]))
        for at in k.range(0, count):
            result = probability_steps(exponential(at), fraction, shift) + limits.min
            store(k, target, row, at, column, value=result.minimum(limits.max).astype(limits.dtype))

    for place in k.share(outer, inner, cycles=_CYCLES_PER_ELEMENT * capacity(count)):
        normalize(*place)
