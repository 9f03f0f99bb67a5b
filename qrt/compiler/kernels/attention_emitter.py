"""What the two forms of float attention share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from qrt.compiler.ir import costs, functions
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import (
    F32,
    I64,
    Index,
    Pointer,
    Value,
)
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph.extents import capacity

if TYPE_CHECKING:
    from qrt.compiler.kernels.attention import Attention

LOWEST = float(np.finfo(F32).min)  # the first peak: finite, so that -inf less the peak is -inf
MOST_BROADCASTS = 8  # in a tile, each of which needs a general register for its address
_INSTRUCTIONS_PER_CYCLE = 2


class AttentionEmitter:
    def __init__(self, k: Kernel, op: Attention) -> None:
        self.k, self.op, self.lanes = k, op, k.isa.lanes
        *self.batch, self.rows, self.columns = op.shape
        self.count, self.depth = op.keys.shape[-2:]

    @property
    def cycles_per_register(self) -> float:
        """For a register of scores with each key."""
        instructions = self.depth + self.columns + expressions.cost(self.op.logits) + costs.EXP
        return capacity(self.count) * instructions / _INSTRUCTIONS_PER_CYCLE

    def span(self, batch: Sequence[Index], row: Index, rows: int) -> tuple[Value, Value]:
        """The first and the last key that any of the rows can see."""
        k, spans = self.k, self.op.spans
        first, last = k.alike(0, self.count - 1)
        if spans is None:
            return first, last
        ends = [last, first]
        for at in k.range(0, rows if spans.first.strides[-1] else 1, 1, ends):
            low, high = (k.at(view, (*batch, row + at)).load().astype(I64) for view in spans)
            ends[:] = ends[0].minimum(low), ends[1].maximum(high)
        # Past a live extent, the spans are garbage.
        return ends[0].maximum(0), ends[1].minimum(last)

    def logits(self, scores: Value, corner: Sequence[Index], axis: int) -> Value:
        """The lanes of `scores` run along `axis`, from `corner` on."""

        def load(view: View) -> Value:
            lanes = scores.lanes if view.strides[axis] else 1
            return self.k.at(view, corner).load(lanes).splat(scores.lanes)

        return expressions.evaluate(self.k, self.op.logits, load, scores)

    def exponential(self, logits: Value, peak: Value, *, coarse: bool = False) -> Value:
        return functions.attention_weight(logits - peak, self.op.beta, coarse=coarse)

    def load_query(self, pointer: Pointer) -> Value:
        query = pointer.load(self.lanes)
        return query if self.op.query_scale == 1 else query * self.op.query_scale

    def normalizer(self, totals: Value) -> Value:
        """What the weighted sums of the values are multiplied by."""
        return self.op.value_scale / totals

    def zeros(self, count: int) -> list[Value]:
        return [self.k.constant(0, F32, self.lanes)] * count

    def padded(self, size: int) -> int:
        return ceil_div(capacity(size), self.lanes) * self.lanes


def as_is(x: Value) -> Value:
    return x
