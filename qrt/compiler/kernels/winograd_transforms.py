"""Winograd's minimal filtering along one axis: F(m, r) gives m outputs of r taps in m + r - 1
products (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").

A product of polynomials is settled by its values at enough points. So the inputs and the taps are
each transformed to one number for each point, those are multiplied, and a third transform gives the
outputs. A strided convolution is the sum of a plain one for each phase of its stride.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qrt.compiler.ir.values import Value

# Infinity is always one more point. Beyond six, floats lose too much and integers outgrow int16.
_MOST_POINTS = 6
_INTEGER_POINTS = (0, 1, -1, 2, -2)
_FLOAT_POINTS = (0, 0.75, -0.75, 1.5, -1.5)  # These round half as badly as the integers.
_MOST_FILTER_GAIN = 12  # on each axis, so that a transformed int8 filter fits int16


@dataclass(frozen=True)
class Transform:
    """outputs @ ((inputs @ x) * (filters @ taps)) is `scale` times the convolution of x."""

    size: int  # the outputs of a tile
    taps: int
    stride: int
    is_integer: bool  # All three matrices then hold whole numbers.
    inputs: np.ndarray = field(repr=False, compare=False)  # [point, input]
    filters: np.ndarray = field(repr=False, compare=False)  # [point, tap]
    outputs: np.ndarray = field(repr=False, compare=False)  # [output, point]
    scale: int = 1

    @property
    def points(self) -> int:
        return len(self.inputs)

    @property
    def span(self) -> int:
        """The inputs of a tile."""
        return self.inputs.shape[1]


@functools.cache
def transform(size: int, taps: int, stride: int, is_integer: bool) -> Transform | None:
    """None if it would take too many points."""
    span = (size - 1) * stride + taps
    inputs, filters, outputs, divisors = [], [], [], []
    for phase in range(min(stride, taps)):
        own_taps = np.eye(taps)[phase::stride]
        count = size + len(own_taps) - 1
        if size == 1 or len(own_taps) == 1:
            parts = _direct(size, len(own_taps))
        elif count <= _MOST_POINTS:
            finite = _INTEGER_POINTS if is_integer or count <= 4 else _FLOAT_POINTS
            parts = _cook_toom(size, len(own_taps), np.array(finite[: count - 1], float))
        else:
            return None
        inputs.append(parts[0] @ np.eye(span)[phase::stride][:count])
        filters.append(parts[1] @ own_taps)
        outputs.append(parts[2])
        divisors.append(parts[3])
    divisor = np.concatenate(divisors)
    scale = int(np.lcm.reduce(divisor.astype(int))) if is_integer else 1
    for_filters, for_outputs = np.vstack(filters) * (scale / divisor)[:, None], np.hstack(outputs)
    # A factor of two can move from a point's filters to its products, which have more bits.
    moves = (np.abs(for_filters).sum(1) > _MOST_FILTER_GAIN) & (for_filters % 2 == 0).all(1)
    for_filters[moves] /= 2
    for_outputs[:, moves] *= 2
    return Transform(
        size, taps, stride, is_integer, np.vstack(inputs), for_filters, for_outputs, scale
    )


def _direct(size: int, taps: int) -> tuple[np.ndarray, ...]:
    """With one output or one tap, there is nothing to save: each product is a point."""
    count = size * taps
    if size == 1:
        return np.eye(count), np.eye(count), np.ones((1, count)), np.ones(count)
    return np.eye(count), np.ones((count, 1)), np.eye(count), np.ones(count)


def _cook_toom(size: int, taps: int, finite: np.ndarray) -> tuple[np.ndarray, ...]:
    """The matrices for inputs, filters and outputs, and what each point's filter is divided by."""
    count = len(finite) + 1

    def evaluation(coefficients: int) -> np.ndarray:
        at_infinity = np.eye(coefficients)[-1]
        return np.vstack([np.vander(finite, coefficients, increasing=True), at_infinity])

    # Each point's Lagrange polynomial has the other finite points for its roots.
    roots = (finite[np.arange(count - 1) != point] for point in range(count))
    lagrange = np.array([np.append(np.poly(own)[::-1], 0)[:count] for own in roots])
    return lagrange, evaluation(taps), evaluation(size).T, (lagrange * evaluation(count)).sum(1)


def gain(matrix: np.ndarray) -> float:
    """The most by which it can multiply the largest magnitude."""
    return float(np.abs(matrix).sum(1).max())


def multiply(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Emit matrix @ values.

    The points p and -p have rows or columns that differ only in their signs, and share their work.
    """
    matrix, values = matrix.copy(), list(values)
    for a, b in _mirrored_rows(matrix.T):
        values[a], values[b] = values[a] + values[b], values[a] - values[b]
        agree = matrix[:, a] == matrix[:, b]
        matrix[:, a], matrix[:, b] = matrix[:, a] * agree, matrix[:, a] * ~agree
    results: dict[int, Value] = {}
    for a, b in _mirrored_rows(matrix):
        agree = matrix[a] == matrix[b]
        even, odd = (_weighted_sum(matrix[a] * part, values) for part in (agree, ~agree))
        results[a], results[b] = even + odd, even - odd
    return [results.get(at) or _weighted_sum(row, values) for at, row in enumerate(matrix)]


def _mirrored_rows(matrix: np.ndarray) -> list[tuple[int, int]]:
    """Disjoint pairs of rows with equal magnitudes, where some signs agree and some do not."""
    pairs: list[tuple[int, int]] = []
    for (a, first), (b, second) in itertools.combinations(enumerate(matrix.tolist()), 2):
        if all(abs(x) == abs(y) for x, y in zip(first, second)):
            agreements = {x == y for x, y in zip(first, second) if x}
            if len(agreements) == 2 and not {a, b} & {*itertools.chain(*pairs)}:
                pairs.append((a, b))
    return pairs


def _weighted_sum(factors: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(factor, value) for factor, value in zip(factors.tolist(), values) if factor]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if value.dtype.kind == "f" and abs(factor) != 1:
            total = value.multiply_add(factor, total)
        else:
            term = value if abs(factor) == 1 else value * abs(factor)
            total = total + term if factor > 0 else total - term
    return total
