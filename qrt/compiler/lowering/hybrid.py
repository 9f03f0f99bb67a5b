"""Dynamic-range products: cker's quantization of their input, and constant weights as a stream."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.hybrid import INT8_MAX, RowQuantizer
from qrt.cker.arithmetic.products import HybridArithmetic
from qrt.cker.nn.narrow import NarrowWeights
from qrt.compiler.ir import requantize
from qrt.compiler.ir.expression import Computed, Expression, apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I8, I32, U8, U32, Value
from qrt.compiler.kernels.hybrid_matmul import HybridMatmul, QuantizedRows
from qrt.compiler.kernels.hybrid_packing import TERMS_PER_LOAD, hybrid_dot, weight_offset
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.products import MOST_BYTE_TERMS
from qrt.compiler.lowering.reductions import fold, widened
from qrt.compiler.lowering.rules import require
from qrt.compiler.memory.views import View
from qrt.compiler.targets.portable import sign_offset

# In vector instructions, with a division counted as about ten.
_ROW_FORMULA_COST, _QUANTIZE_COST = 30, 7
_LONG_ROW, _SHORTEST_PIECE, _LONGEST_PIECE = 1 << 15, 128, 512  # in elements


class _Quantized(NamedTuple):
    levels: Expression  # int8
    scales: View
    zero_points: View  # int32


def _most_positive(a: Value, b: Value) -> Value:
    """Positive floats are ordered as their bits are, with a positive NaN above them all."""
    return a.view(I32).maximum(b.view(I32)).view(F32)


def _most_negative(a: Value, b: Value) -> Value:
    """As unsigned bits, floats below zero are the largest, and a negative NaN tops them all."""
    return a.view(U32).maximum(b.view(U32)).view(F32)


def _range(lower: Lowering, x: View) -> tuple[View, View]:
    """Of [..., row, depth, 1]. A long row goes in pieces, which threads share and read once."""
    *rows, depth, _ = x.shape
    lows = highs = x
    if not (x.is_live or lower.isa.prefers_size) and depth >= _LONG_ROW:
        piece = max(n for n in range(1, _LONGEST_PIECE + 1) if depth % n == 0)
        if piece >= _SHORTEST_PIECE:
            ends = _range(lower, lower.reshape(x, *rows, -1, piece, 1))
            lows, highs = (lower.reshape(end, *rows, -1, 1) for end in ends)
    # As bits, -0.0 is above every positive float, so a row without negatives has a `low` of zero.
    return fold(lower, lows, _most_negative, -0.0), fold(lower, highs, _most_positive, 0)


def _quantized(lower: Lowering, x: View, asymmetric: bool, zero_point_last: bool) -> _Quantized:
    """Of [..., row, depth, 1]."""
    quantizer = RowQuantizer(asymmetric, zero_point_last, Value.select, requantize.round_half_away)
    low, high = _range(lower, x)

    def for_each_row(formula: Callable[[Value, Value], Value], dtype: np.dtype = F32) -> View:
        def of_ends(k: Kernel, low: Value, high: Value) -> Value:
            """int8 holds no NaN, so a row's NaN reaches its products by `high` and the scale."""
            return formula(low, low.differs(low).select(low, high)).astype(dtype)

        return lower.map(of_ends, dtype, low, high, cost=_ROW_FORMULA_COST)

    def quantize(k: Kernel, x: Value, inverse_scale: Value, zero_point: Value) -> Value:
        to_integers = replace(quantizer, round=k.isa.round_to_int32)
        addend = zero_point if zero_point_last else zero_point.astype(F32)
        whole = to_integers.quantize(x, inverse_scale, addend)
        return requantize.narrow(k, whole, 0, quantizer.lowest, INT8_MAX, I8)

    scales = for_each_row(quantizer.scale)
    inverse_scales = for_each_row(quantizer.inverse_scale)
    zero_points = for_each_row(quantizer.zero_point, I32)
    operands = lower.broadcast(x, inverse_scales, zero_points)
    return _Quantized(apply(quantize, I8, *operands, cost=_QUANTIZE_COST), scales, zero_points)


def quantize_rows(
    lower: Lowering, x: View, asymmetric: bool, zero_point_last: bool
) -> tuple[View, View, View]:
    """Of [row, depth, 1]: the int8 values, and each row's scale and stored zero point."""
    levels, scales, zero_points = _quantized(lower, x, asymmetric, zero_point_last)
    offset = sign_offset(I8, lower.stored_type(I8))
    stored_zero_points = lower.map(lambda k, zero: zero + offset, I32, zero_points)
    return lower.compute(levels), scales, stored_zero_points


def streamed_product(
    lower: Lowering, arithmetic: HybridArithmetic, x: View, weights: View, bias: View | None
) -> View:
    """[..., row, depth] times constant weights of [unit, depth]."""
    return hybrid_product(lower, arithmetic, x, NarrowWeights(weights.values().view(I8)), bias)


def hybrid_product(
    lower: Lowering,
    arithmetic: HybridArithmetic,
    x: View,
    weights: NarrowWeights,
    bias: View | None,
) -> View:
    units, depth = weights.shape
    require(x.shape[-1] == depth and arithmetic.scaled_block_size % TERMS_PER_LOAD == 0)
    require((arithmetic.scaled_block_size or depth) <= MOST_BYTE_TERMS)
    source, result = _quantized_input(lower, arithmetic, x), lower.new(F32, (*x.shape[:-1], units))
    lower.add(
        HybridMatmul(
            expression=Computed(F32),
            destinations=[result],
            source=source,
            weights=weights,
            bias=bias and lower.dense(lower.reshape(bias, -1)),
            arithmetic=arithmetic,
        )
    )
    return result


def _quantized_input(lower: Lowering, arithmetic: HybridArithmetic, x: View) -> QuantizedRows:
    """Products of the same input share it."""
    *rows, depth = x.shape

    def in_blocks(view: View, size: int) -> View:
        blocks = (depth // size, size) if size else (depth,)
        return lower.streamable(lower.reshape(view, *rows, *blocks, 1))

    dtype = hybrid_dot(lower.isa, arithmetic).input_type
    blocks = in_blocks(x, arithmetic.input_block_size)
    key = blocks, arithmetic.asymmetric, arithmetic.zero_point_last, dtype
    levels, scales, zero_points = lower.once(key, lambda: _stored_levels(lower, *key))
    levels, corrections = levels.regrouped(*x.shape), None
    if offset := weight_offset(lower.isa, arithmetic):
        terms = in_blocks(levels, arithmetic.scaled_block_size)
        corrections = lower.once((terms, offset), lambda: _corrections(lower, terms, offset))
        corrections = lower.reshape(corrections, *rows, -1)
    has_zero_points = arithmetic.asymmetric or dtype == U8
    zero_points = lower.reshape(zero_points, *rows, 1) if has_zero_points else None
    return QuantizedRows(levels, lower.reshape(scales, *rows, -1), zero_points, corrections)


def _stored_levels(
    lower: Lowering, x: View, asymmetric: bool, zero_point_last: bool, dtype: np.dtype
) -> tuple[View, View, View]:
    """The levels are stored as `dtype`, whichever sign other kernels prefer."""
    levels, scales, zero_points = _quantized(lower, x, asymmetric, zero_point_last)
    stored = View.new(dtype, x.shape)
    if offset := sign_offset(I8, dtype):
        lower.write(levels, replace(stored, dtype=I8))
        return stored, scales, lower.map(lambda k, zero: zero + offset, I32, zero_points)
    lower.write(apply(lambda k, level: level.astype(dtype), dtype, levels), stored)
    return stored, scales, zero_points


def _corrections(lower: Lowering, levels: View, offset: int) -> View:
    totals = fold(lower, widened(levels), operator.add, 0)
    return lower.map(lambda k, total: total * -offset, I32, totals)
