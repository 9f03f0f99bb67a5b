"""The gated delta rule."""

from __future__ import annotations

from qrt.cker.recurrent.gated_delta import gated_delta_update
from qrt.compiler.ir import costs, functions
from qrt.compiler.ir.values import F32
from qrt.compiler.kernels.gated_delta import gated_delta
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View
from qrt.graph.extents import is_live


@lowers(gated_delta_update, live=True)
def _gated_delta_update(
    lower: Lowering,
    _: None,
    queries: View,
    keys: View,
    values: View,
    rates: View,
    log_decays: View,
    state: View,
) -> list[View]:
    """The copy of the state costs nothing if nothing reads the old one afterwards."""
    require(not is_live([keys.shape[1], *state.shape[1:], *values.shape[1::2]]))
    vectors = [lower.contiguous(x) for x in (queries, keys, values)]
    decays = lower.map(lambda k, x: functions.exp(x), F32, log_decays, cost=costs.EXP)
    outputs = lower.new(F32, values.shape)
    updated = lower.like(state, state if state.is_whole else lower.new(F32, state.shape))
    lower.routine(gated_delta, [*vectors, rates, decays, updated], [outputs, updated])
    return [outputs, updated]
