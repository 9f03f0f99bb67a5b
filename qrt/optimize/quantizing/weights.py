"""The integer weights and the corrected bias of one layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.graph import Quantization, Tensor
from qrt.optimize.quantizing import rounding
from qrt.optimize.quantizing.products import Product

# A bias gets half of its accumulator's range, and the products the rest. int16 sums in 48 bits.
BIAS_LIMITS = {"int8": 2**30, "int16": 2**46}
_SMALLEST_SCALE = 1e-12
_SMALLEST_BLOCK_SCALE = 2.0**-14  # they are stored as float16, and this is its least normal value

# Compensating takes time as the cube of a layer's depth, and gains little at 8 bits.
_DEEPEST_COMPENSATED = {"int8": 1536, "int4": 8192}
# Added to the covariance's diagonal, as shares of its mean: always, and where there are only as
# many rows as columns. It keeps the weights from fitting the chance in a few inputs.
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.25


class Format(NamedTuple):
    type: str
    block_size: int = 0
    per_tensor: bool = False
    bias_unit: float = np.inf  # the input's scale times the largest bias that may be stored


class Evidence(NamedTuple):
    """The same positions in both models. The arrays are large, and are changed in place."""

    rows: np.ndarray  # [groups, positions, depth]: what the quantized layer is given
    targets: np.ndarray  # [groups, positions, channels]: the float layer's sums, without the bias


@dataclass(frozen=True, eq=False)
class Rounded:
    weights: Tensor
    bias: np.ndarray  # real values
    noise: float = 0  # the power of the error that rounding adds, as a share of the signal's
    deviation: float | None = None  # of the float layer's sums, where there was evidence


def round_weights(
    product: Product, format: Format, evidence: Evidence | None = None, *, corrects: bool = False
) -> Rounded:
    """With evidence, rounding errors cancel. If it `corrects`, so do those of earlier layers."""
    weights, bias = product.matrix(), product.bias
    least = np.maximum(np.abs(bias) / format.bias_unit, _SMALLEST_SCALE).astype(np.float32)
    least = least.reshape(product.groups, -1, 1)
    if evidence is None or not evidence.rows.size:
        integers, scales = _plain(weights, format, least)
        error, power = _power(integers * _spread(scales, format) - weights), _power(weights)
        return Rounded(_stored(product, format, integers, scales), bias, error / (power or 1))

    rows, targets = evidence
    power = _power(targets + bias.reshape(product.groups, 1, -1))
    mean_row = rows.mean(1, keepdims=True, dtype=float).astype(np.float32)
    rows -= mean_row
    targets -= targets.mean(1, keepdims=True, dtype=float).astype(np.float32)
    wanted = weights
    if product.depth <= _DEEPEST_COMPENSATED[format.type]:
        covariance = _Covariance(rows)
        if corrects:
            wanted = weights + _correction(weights, rows, targets, covariance)
        integers, scales = covariance.round(wanted, format, least)
    else:
        integers, scales = _plain(weights, format, least)
    real = integers * _spread(scales, format)
    # Only the mean error of this layer's own weights. What earlier layers add to the mean is mostly
    # rectified noise where a feature is absent, and taking it off would weaken it where present.
    corrected = bias + (mean_row @ (weights - real).transpose(0, 2, 1)).ravel()
    error = _power(rows @ (real - wanted).transpose(0, 2, 1))
    deviation = math.sqrt(_power(targets) / targets.size)
    rounded = _stored(product, format, integers, scales)
    return Rounded(rounded, corrected, error / (power or 1), deviation)


def _scales(
    weights: np.ndarray, format: Format, least: np.ndarray, importance: np.ndarray | None = None
) -> np.ndarray:
    """[groups, channels, blocks]. Without a block size, a channel is one block."""
    if format.per_tensor:
        scale = rounding.best_scales(weights.reshape(1, -1), format.type)
        return np.full(least.shape, np.maximum(scale, least.max()))
    size = format.block_size or weights.shape[-1]
    blocks = weights.reshape(*weights.shape[:2], -1, size)
    weighting = 1 if importance is None else importance.reshape(len(weights), 1, -1, size)
    scales = rounding.best_scales(blocks, format.type, weighting)[..., 0]
    if format.block_size:
        # XNNPACK reads them as bfloat16, so they get no more than its 8 significant bits.
        fractions, exponents = np.frexp(np.maximum(scales, _SMALLEST_BLOCK_SCALE))
        return np.ldexp(np.rint(fractions * 256) / 256, exponents).astype(np.float32)
    return np.maximum(scales, least)


def _spread(scales: np.ndarray, format: Format) -> np.ndarray:
    return scales.repeat(format.block_size, axis=-1) if format.block_size else scales


def _plain(weights: np.ndarray, format: Format, least: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = _scales(weights, format, least)
    return rounding.nearest(weights, _spread(scales, format), format.type), scales


class _Covariance:
    """Of a layer's inputs, damped and factored. The rows have a mean of zero."""

    def __init__(self, rows: np.ndarray) -> None:
        _, count, depth = rows.shape
        matrix = rows.transpose(0, 2, 1) @ rows
        diagonal = np.einsum("gjj->gj", matrix)  # a view
        damping = diagonal.mean(1, keepdims=True) * (
            _DAMPING + _DAMPING_FOR_FEW_ROWS * depth / count
        )
        diagonal += np.where(damping > 0, damping, np.float32(1))
        self.variances = diagonal.copy()
        # The inputs that vary most go last: they are rounded first, so that the others can answer.
        self._order = np.argsort(diagonal.sum(0), kind="stable")
        self._restore = np.argsort(self._order)
        self._lower = np.linalg.cholesky(matrix.take(self._order, 1).take(self._order, 2))

    def solve(self, right: np.ndarray) -> np.ndarray:
        return rounding.solve(self._lower, right.take(self._order, 1)).take(self._restore, 1)

    def round(
        self, weights: np.ndarray, format: Format, least: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The integers and the scales."""
        scales = _scales(weights, format, least, self.variances)
        ordered = weights.take(self._order, -1)
        if format.block_size or format.per_tensor:
            steps = np.broadcast_to(_spread(scales, format), weights.shape).take(self._order, -1)
            integers, _ = rounding.compensated(ordered, steps, self._lower, format.type)
        else:
            integers, scales = rounding.compensated_with_best_scales(
                ordered, scales, least, self._lower, format.type
            )
        return integers.take(self._restore, -1), scales


def _correction(
    weights: np.ndarray, rows: np.ndarray, targets: np.ndarray, covariance: _Covariance
) -> np.ndarray:
    """The change of the weights that best undoes the earlier layers' error, by ridge regression.

    Much of what a regression on few samples finds is chance. So each half of the samples gives its
    own, and their sum is shrunk to the share on which the two agree.
    """
    residuals = targets - rows @ weights.transpose(0, 2, 1)
    halves = zip(np.array_split(rows, 2, axis=1), np.array_split(residuals, 2, axis=1))
    first, second = (x.transpose(0, 2, 1) @ residual for x, residual in halves)
    by_first, by_second = np.split(covariance.solve(np.concatenate([first, second], -1)), 2, -1)
    # Where the halves are equal, their product is a quarter of the whole's square.
    agreed = 4 * (first * by_second).sum(dtype=float)
    whole = ((first + second) * (by_first + by_second)).sum(dtype=float)
    share = min(agreed / whole, 1) if agreed > 0 else 0
    return np.float32(share) * (by_first + by_second).transpose(0, 2, 1)


def _stored(product: Product, format: Format, integers: np.ndarray, scales: np.ndarray) -> Tensor:
    scales = scales.reshape(product.channels, -1) if format.block_size else scales.ravel()
    scales = scales[:1] if format.per_tensor else scales
    zero_points = np.zeros(scales.shape, np.int64)
    quantization = Quantization(scales, zero_points, product.channel_axis, format.block_size)
    data, source = product.from_matrix(integers.astype(np.int8)), product.weights
    return Tensor(source.name, source.shape, format.type, data.dtype, quantization, data)


def _power(values: np.ndarray) -> float:
    return float(np.square(values).sum(dtype=float))
