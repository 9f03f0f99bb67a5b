"""Reductions along axes. Results keep the reduced axes, with size one."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.cker.arithmetic.fixed_point import divide_towards_zero, quantize_multiplier
from qrt.cker.arithmetic.rescale import OutputStage, Rescale
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class ReduceParams:
    axes: tuple[int, ...]  # ascending, and not negative
    combine: np.ufunc
    initial: np.generic  # also the result where there is nothing to combine


@dataclass(frozen=True, eq=False)
class MeanParams:
    axes: tuple[int, ...]
    count: int  # of the values behind each result


@dataclass(frozen=True, eq=False)
class QuantizedReduceParams:
    axes: tuple[int, ...]
    count: int
    input_zero_point: int
    output: OutputStage


@dataclass(frozen=True, eq=False)
class ArgParams:
    axis: int
    largest: bool
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class CumsumParams:
    axis: int
    exclusive: bool
    reverse: bool


def reduce(params: ReduceParams, x: np.ndarray) -> np.ndarray:
    return params.combine.reduce(x, params.axes, x.dtype, keepdims=True, initial=params.initial)


def mean(params: MeanParams, x: np.ndarray) -> np.ndarray:
    """An integer mean is rounded towards zero."""
    if x.dtype.kind == "f":
        return x.sum(params.axes, keepdims=True) / x.dtype.type(params.count)
    total = x.sum(params.axes, np.int64, keepdims=True)
    return divide_towards_zero(total, max(params.count, 1)).astype(x.dtype)


def most_headroom(shift: int) -> int:
    """How far a mean's multiplier may be shifted left before it is divided by the count."""
    return min(32, 31 + shift)


def mean_rescale(ratio: float, count: int) -> Rescale:
    """ratio / count. The ratio is quantized first, and the division rounds down."""
    multiplier, shift = map(int, quantize_multiplier(ratio))
    headroom = min(count.bit_length() - 1, most_headroom(shift))
    divided = (multiplier << headroom) // count
    real = np.array(ratio / count)
    return Rescale(real, np.array(divided, np.int64), np.array(shift - headroom, np.int64))


def quantized_sum(params: QuantizedReduceParams, x: np.ndarray) -> np.ndarray:
    """Also the mean, whose division is part of the output stage."""
    total = x.sum(params.axes, np.int64, keepdims=True)
    return params.output(total - params.count * params.input_zero_point)


def quantized_mean(params: QuantizedReduceParams, x: np.ndarray) -> np.ndarray:
    """For a count that is a live extent. The output stage has only the ratio of the scales."""
    rescale = mean_rescale(float(params.output.rescale.real), max(params.count, 1))
    return quantized_sum(replace(params, output=replace(params.output, rescale=rescale)), x)


def quantized_product(params: QuantizedReduceParams, x: np.ndarray) -> np.ndarray:
    """Each factor brings its share of the rescaling, which keeps the product in 32 bits."""
    shape = tuple(1 if axis in params.axes else size for axis, size in enumerate(x.shape))
    leading = np.moveaxis(x, params.axes, range(len(params.axes)))
    factors = leading.reshape(params.count, math.prod(shape)).astype(np.int64)
    factors -= params.input_zero_point
    product = factors[0] if params.count else np.ones(shape, np.int64)
    for factor in factors[1:]:
        product = params.output.rescale(product * factor)
    return params.output(product).reshape(shape)


def arg_extreme(params: ArgParams, x: np.ndarray) -> np.ndarray:
    """The first index of the largest or the smallest value. NaN is neither."""
    if x.dtype.kind == "f":
        extreme = (np.fmax if params.largest else np.fmin).reduce(x, params.axis, keepdims=True)
        return np.argmax(x == extreme, params.axis, keepdims=True).astype(params.dtype)
    find = np.argmax if params.largest else np.argmin
    return find(x, params.axis, keepdims=True).astype(params.dtype)


def cumsum(params: CumsumParams, x: np.ndarray) -> np.ndarray:
    order = slice(None, None, -1 if params.reverse else 1)
    terms = np.moveaxis(x, params.axis, 0)[order]
    if params.exclusive:
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    return np.moveaxis(np.cumsum(terms, 0, x.dtype)[order], 0, params.axis)
