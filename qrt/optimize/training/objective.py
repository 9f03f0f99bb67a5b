"""For each task: how much a sample counts, and the figure that picks the best epoch."""

from __future__ import annotations

import numpy as np

from qrt.format.metadata import LearningTask
from qrt.predict import metrics


def balancing_weights(task: LearningTask, targets: np.ndarray) -> np.ndarray:
    """One for each sample, with a mean of 1, so that every class counts as much as any other.

    With several labels, each label's presence and absence are two such classes.
    """
    if task == "regression":
        return np.ones(len(targets))
    return np.mean([_by_rarity(column) for column in targets.reshape(len(targets), -1).T], axis=0)


def _by_rarity(classes: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return len(classes) / (len(counts) * counts[places])


def score_name(task: LearningTask, is_balanced: bool) -> str:
    names = {"regression": "R2", "multilabel": "macro F1"}
    return names.get(task, "balanced accuracy" if is_balanced else "accuracy")


def score(
    task: LearningTask, targets: np.ndarray, predicted: np.ndarray, is_balanced: bool
) -> float:
    """From class numbers, from a truth value for each label, or from quantities."""
    if task == "regression":
        return float(metrics.r_squared(targets, predicted).mean())
    if task == "multilabel":
        *_, f1 = metrics.precision_recall_f1(targets > 0, predicted)
        return float(f1.sum() / max(np.count_nonzero(targets.any(0)), 1))
    is_right = predicted == targets
    classes = [targets == number for number in np.unique(targets)] if is_balanced else [...]
    return float(np.mean([is_right[own].mean() for own in classes]))
