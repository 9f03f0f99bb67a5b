"""Reverse-mode differentiation: for each operator of a trace, a rule adds its backward pass.

Rules cover the operators that `batching` writes. A rule gives the gradient of every input, and
those that nothing needs are dropped when the trace is built, so frozen layers cost nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.optimize.training.gradients import elementwise, movement, nn
from qrt.optimize.training.gradients.rules import RULES
from qrt.optimize.training.trace import F32, Applied, Symbol

__all__ = ["RULES", "elementwise", "gradients", "movement", "nn"]


def gradients(result: Symbol, diff: Symbol, sources: Sequence[Symbol]) -> list[Symbol]:
    """The gradient of sum(result * diff) by each source."""
    trace, varying = result.trace, set(sources)
    forward = []
    for op in trace.applied:
        if not varying.isdisjoint(op.inputs):
            varying.update(output for output in op.outputs if output.dtype == F32)
            forward.append(op)

    diffs = {result: diff}

    def diff_of(x: Symbol) -> Symbol:
        return diffs.get(x) or trace.constant(np.zeros((), F32)).broadcast_to(x.shape)

    for op in reversed(forward):
        if any(output in diffs for output in op.outputs):
            for x, term in zip(op.inputs, _backward(op, [*map(diff_of, op.outputs)])):
                if x in varying and term:
                    diffs[x] = diffs[x] + term if x in diffs else term
    return [*map(diff_of, sources)]


def _backward(op: Applied, diffs: list[Symbol]) -> Sequence[Symbol | None]:
    fused = op.options.get("fused_activation_function")
    if fused in ACTIVATION_RANGES:
        diffs = [elementwise.through_clamp(fused, op.output, diffs[0])]
    return RULES[op.name](op, *diffs)
