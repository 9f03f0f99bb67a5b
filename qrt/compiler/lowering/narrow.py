"""Products whose Params hold their weights."""

from __future__ import annotations

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.cker.arithmetic.products import HybridArithmetic
from qrt.cker.nn.narrow import NarrowProductParams, NarrowWeights, narrow_product
from qrt.compiler.ir.expression import Computed
from qrt.compiler.ir.narrow import stored_view
from qrt.compiler.ir.values import F32
from qrt.compiler.kernels.weight_only_matmul import StoredWeights, WeightOnlyMatmul
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.half import gains_from_half
from qrt.compiler.lowering.hybrid import hybrid_product
from qrt.compiler.lowering.products import as_rows
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View


@lowers(narrow_product, live=True)
def _narrow_product(
    lower: Lowering, params: NarrowProductParams, x: View, bias: View | None = None
) -> View:
    weights, (channels, depth) = params.weights, params.weights.shape
    x = as_rows(lower, x.swap_last_axes() if params.adj_x else x, depth)
    if isinstance(params.arithmetic, HybridArithmetic):
        return hybrid_product(lower, params.arithmetic, x, weights, bias)
    require(x.shape[-1] == depth and x.fits)
    scales, zero_points = (
        None if values is None else stored_view(values)
        for values in (weights.scales, weights.zero_points)
    )
    result = lower.new(F32, (*x.shape[:-1], channels))
    op = WeightOnlyMatmul(
        expression=Computed(F32),
        destinations=[result],
        source=lower.contiguous(x),
        weights=StoredWeights(_words(weights), scales, zero_points),
        bias=bias and lower.dense(lower.reshape(bias, -1)),
        arithmetic=params.arithmetic,
    )
    # A few rows take as long as the weights take to widen, which rounding them would add to.
    may_be_half = lower.half is Half.BFLOAT16 and not op.streaming_tile(lower.isa)
    if may_be_half and gains_from_half(Half.BFLOAT16, depth, channels, depth // weights.blocks):
        op.source = lower.halved(x)
    lower.add(op)
    return result


def _words(weights: NarrowWeights) -> View:
    """Fields go two bytes to a word where their blocks allow it, which halves the loads."""
    stored = weights.stored
    if weights.per_word > 1 and stored.shape[1] // weights.blocks % 2 == 0:
        return View.of(np.ascontiguousarray(stored).view(f"<{stored.dtype.kind}2"))
    return stored_view(stored)
