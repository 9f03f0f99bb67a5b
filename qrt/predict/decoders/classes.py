"""Classifiers: an output with a score for each class."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qrt.graph import Shape
from qrt.io.labels import fit_labels
from qrt.predict.decoders.base import DEFAULT_TOP, SCORERS, Run
from qrt.predict.heads import Calibration, Head
from qrt.predict.predictions import Class, Labels, Prediction, Ranking


def decode(run: Run) -> list[Prediction] | None:
    pairs = run.numeric()
    heads, shapes = [head for head, _ in pairs], [real.shape for _, real in pairs]
    was_asked = bool(run.top or run.decoder)
    is_alone = len(run.heads) == 1 and bool(run.size or run.heads[0].labels)
    chosen = [pairs[at] for at in class_outputs(heads, shapes, any_vector=was_asked or is_alone)]
    if not chosen:
        return None
    rankings = []
    for head, real in chosen:
        rows = score_rows(head, real)
        labels = class_labels(head, rows.shape[1])
        if len(labels) == 1 == rows.shape[1]:  # the score of that one name, as it is
            labels = head.labels
        else:
            rows = class_scores(head, rows)
        rankings.append([Ranking(head.tensor.name, _top(labels, row, run.top)) for row in rows])
    return [
        Prediction(classes=each[0].classes, rankings=list(each) if len(each) > 1 else None)
        for each in zip(*rankings)
    ]


def class_outputs(heads: Sequence[Head], shapes: Sequence[Shape], *, any_vector: bool) -> list[int]:
    """All that fit labels of their own. Or else one that fits the labels, or is a softmax."""
    counts = {at: count for at, shape in enumerate(shapes) if (count := class_count(shape))}
    fitting = [at for at, count in counts.items() if heads[at].has_labels_for(count)]
    if owners := [at for at in fitting if heads[at].owns_labels]:
        return owners
    if len(heads) == 1 and counts == {0: 1} and heads[0].labels and heads[0].operator != "ARG_MAX":
        return [0]  # one score for two classes
    counts = {at: count for at, count in counts.items() if count > 1}
    fitting = [at for at in fitting if at in counts]
    softmaxes = [at for at in counts if heads[at].operator in ("SOFTMAX", "LOG_SOFTMAX")]
    others = sorted(counts, key=lambda at: heads[at].operator not in SCORERS) if any_vector else []
    return (fitting or softmaxes or others)[:1]


def class_count(shape: Shape) -> int | None:
    """If the shape has one vector for each sample."""
    count = math.prod(shape[1:] if len(shape) > 1 else shape)
    return count if count in (shape[-3:] or (1,)) else None


def score_rows(head: Head, real: np.ndarray) -> np.ndarray:
    """[samples, classes]"""
    rows = np.atleast_2d(real)
    rows = rows.reshape(len(rows), -1)
    if isinstance(head.calibration, Calibration):
        head.calibration.require_classes(rows.shape[1])
    return head.calibrated(rows, np.arange(rows.shape[1]))


def class_labels(head: Head, scores: int) -> Labels:
    return head.binary_labels() if scores == 1 else fit_labels(head.labels, scores)


def class_scores(head: Head, rows: np.ndarray) -> np.ndarray:
    """One score is the probability of class 1, or its logit, and so gives two."""
    if rows.shape[-1] > 1:
        return rows
    probability = (1 + np.tanh(rows / 2)) / 2 if head.gives_logits else rows
    return np.concatenate([1 - probability, probability], axis=-1)


def best_first(scores: np.ndarray, count: int) -> list[int]:
    return np.argsort(-scores.astype(float), kind="stable")[:count].tolist()


def _top(labels: Labels, scores: np.ndarray, count: int | None) -> list[Class]:
    best = best_first(scores, count or DEFAULT_TOP)
    return [Class(index, labels.get(index), float(scores[index])) for index in best]
