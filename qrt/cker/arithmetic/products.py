"""The three kinds of arithmetic in which a convolution or a matrix product can run.

An operator supplies only its `Product`: which inputs meet which weights. An arithmetic turns the
stored operands into numbers for it, and its sums into the stored result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.hybrid import INT8_MIN, INT8_SPAN, Range, quantize_rows
from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.on_demand import dataclass

Sums = Callable[[np.ndarray, np.ndarray], np.ndarray]
Quantized = tuple[np.ndarray, np.ndarray]
"""Levels, and a scale for each row. Scales that vary along a row are in the levels."""


class Product(NamedTuple):
    sums: Sums  # of inputs times weights: a new array, with the channels last
    depth: int  # the most terms in one sum
    span: Range | None = None  # what hybrid arithmetic quantizes, if not each row's own range


@dataclass(frozen=True, eq=False)
class FloatArithmetic:
    low: float
    high: float

    def __call__(
        self, product: Product, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
    ) -> np.ndarray:
        return np.clip(_add_bias(product.sums(x, weights), bias), self.low, self.high)


@dataclass(frozen=True, eq=False)
class IntegerArithmetic:
    """stage(sum((x - input_zero_point) * (weights - weight_zero_point)) + bias)"""

    input_zero_point: int
    weight_zero_point: int
    stage: OutputStage

    def __call__(
        self, product: Product, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
    ) -> np.ndarray:
        largest_input = _largest_step(x.dtype, self.input_zero_point)
        largest_weight = _largest_step(weights.dtype, self.weight_zero_point)
        largest = product.depth * largest_input * largest_weight
        exact = exact_type(largest)
        sums = product.sums(
            np.subtract(x, self.input_zero_point, dtype=exact),
            np.subtract(weights, self.weight_zero_point, dtype=exact),
        )
        wraps_at_32_bits = self.stage.rescale.rounding is Rounding.DOUBLE and largest < 2**31
        return self.stage(_add_bias(sums.astype(np.int32 if wraps_at_32_bits else np.int64), bias))


@dataclass(frozen=True, eq=False)
class HybridArithmetic:
    """Float in and out. The input is quantized during the run, and the sums are of integers."""

    weight_scales: np.ndarray  # one, one for each channel, or [channels, blocks], maybe float16
    asymmetric: bool
    block_size: int  # if not 0, a scale covers this many neighbours in a row of the weights
    low: float
    high: float
    zero_point_last: bool = False  # see RowQuantizer
    weight_bits: int = 8
    # If not 0, a scale covers this many neighbours in a row of the input, which is symmetric. Any
    # blocks of the weights have the same size.
    input_block_size: int = 0
    keeps_float_input: bool = False  # so that only the weights are quantized

    @property
    def scaled_block_size(self) -> int:
        """How many terms of a sum share their scales, or 0 if all do."""
        return self.block_size or self.input_block_size

    def of_channels(self, channels: slice) -> HybridArithmetic:
        scales = self.weight_scales
        return replace(self, weight_scales=scales[channels]) if scales.ndim else self

    def __call__(
        self, product: Product, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
    ) -> np.ndarray:
        return self.multiply(product, self.quantize(x, product.span), weights, bias)

    def multiply(
        self, product: Product, x: Quantized, weights: np.ndarray, bias: np.ndarray | None
    ) -> np.ndarray:
        levels, scales = x
        if weights.dtype == np.uint8:  # Early converters stored these signed bytes as uint8.
            weights = weights.view(np.int8)
        if self.block_size:
            by_weight = self.weight_scales.astype(np.float32).repeat(self.block_size, -1)
            sums = product.sums(levels, weights * by_weight)
        elif self.input_block_size or self.keeps_float_input:
            sums = product.sums(levels, weights.astype(np.float32, copy=False))
            scales = self.weight_scales
        else:
            exact = exact_type(product.depth * INT8_SPAN * -INT8_MIN)
            operands = (array.astype(exact, copy=False) for array in (levels, weights))
            sums = product.sums(*operands).astype(np.float32)
            scales = scales * self.weight_scales
        return np.clip(_add_bias(sums * scales, bias), self.low, self.high)

    def quantize(self, x: np.ndarray, span: Range | None = None) -> Quantized:
        if self.keeps_float_input:
            return x, np.ones((), np.float32)
        if not self.input_block_size:
            return quantize_rows(x, self.asymmetric, span, zero_point_last=self.zero_point_last)
        levels, scales = quantize_rows(x.reshape(-1, self.input_block_size), asymmetric=False)
        return (levels * scales).reshape(x.shape), np.ones((), np.float32)


Arithmetic = FloatArithmetic | IntegerArithmetic | HybridArithmetic


def exact_type(largest: int) -> type[np.number]:
    """The fastest type that holds every integer up to `largest`.

    If that bounds the sum of the terms' magnitudes, no partial sum is rounded in any order, so a
    float BLAS gives the exact integer result.
    """
    return np.float32 if largest <= 2**24 else np.float64 if largest <= 2**53 else np.int64


def _largest_step(dtype: np.dtype, zero_point: int) -> int:
    limits = np.iinfo(dtype)
    return max(limits.max - zero_point, zero_point - limits.min)


def _add_bias(sums: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    if bias is not None:
        sums += bias.reshape(-1)
    return sums
