"""Figures for regression and for several labels, as scikit-learn defines them.

Each takes [sample, target], and gives a figure for each target.
"""

from __future__ import annotations

import numpy as np


def r_squared(actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """For a target that never varies, it is 1 if the prediction is exact, and otherwise 0."""
    errors, variances = np.square(actual - predicted).mean(0), actual.var(0)
    varies = np.ptp(actual, axis=0) > 0
    return np.where(varies, 1 - errors / np.where(varies, variances, 1), errors == 0)


def precision_recall_f1(
    actual: np.ndarray, predicted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of truth values. A share of nothing is 0."""
    hits, claims, support = (x.sum(0) for x in (actual & predicted, predicted, actual))
    precision, recall = hits / np.maximum(claims, 1), hits / np.maximum(support, 1)
    return precision, recall, 2 * hits / np.maximum(claims + support, 1)


def average_precision(actual: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean, over a label's samples, of the precision with that sample's score as threshold."""
    figures = []
    for has_label, own in zip(actual.T, scores.T):
        every, positive = np.sort(own), np.sort(own[has_label])
        hits, claims = (len(x) - np.searchsorted(x, positive) for x in (positive, every))
        figures.append((hits / claims).mean() if len(positive) else 0.0)
    return np.array(figures)
