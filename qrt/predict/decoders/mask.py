"""Segmenters: an output with a class, or with scores, for each pixel."""

from __future__ import annotations

import numpy as np

from qrt.io.labels import fit_labels
from qrt.io.picture_layout import Placement
from qrt.predict.decoders.base import SCORERS, Run
from qrt.predict.heads import Head
from qrt.predict.predictions import Class, Labels, Prediction


def decode(run: Run) -> list[Prediction] | None:
    for head, real in run.numeric() if run.size or run.decoder else ():
        if head.operator == "ARG_MAX":
            masks = real[..., 0] if real.shape[3:] == (1,) else real
            if masks.ndim == 3 and min(masks.shape[1:]) > 1:
                labels = fit_labels(head.labels, head.class_count or head.label_count)
                return [_prediction(run, mask.astype(np.int64), labels) for mask in masks]
        elif (scores := _scores(run, head, real)) is not None:
            if scores.shape[-1] == 1:
                return _binary(run, head, scores[..., 0])
            labels = fit_labels(head.labels, scores.shape[-1])
            return [_prediction(run, mask, labels) for mask in scores.argmax(-1)]
    return None


def _scores(run: Run, head: Head, real: np.ndarray) -> np.ndarray | None:
    """[batch, height, width, classes], if that is what the output holds."""
    if real.ndim != 4:
        return None
    if run.size in (real.shape[1:3], real.shape[2:]):
        scores = real if real.shape[1:3] == run.size else np.moveaxis(real, 1, -1)
        # One channel or three may as well be a picture, unless something says otherwise.
        is_said = run.decoder or head.labels or head.operator in SCORERS
        return scores if is_said or scores.shape[-1] not in (1, 3) else None
    is_coarse = min(real.shape[1:3]) > 1 and head.has_labels_for(real.shape[-1])
    return real if run.decoder or is_coarse else None


def _binary(run: Run, head: Head, scores: np.ndarray) -> list[Prediction]:
    """The one channel scores the subject, which becomes class 1."""
    labels = head.binary_labels()
    are_logits = head.operator != "LOGISTIC" and scores.min() < -1
    masks = scores >= (0 if are_logits else 0.5)
    return [_prediction(run, mask.astype(np.int64), labels) for mask in masks]


def _prediction(run: Run, mask: np.ndarray, labels: Labels) -> Prediction:
    if (place := run.placement) and min(place.left, place.top) >= 0:  # without a letterbox's bars
        rows = np.rint(np.array([place.top, place.top + place.height]) * mask.shape[0])
        columns = np.rint(np.array([place.left, place.left + place.width]) * mask.shape[1])
        mask = mask[slice(*map(int, rows)), slice(*map(int, columns))]
    indices, counts = np.unique(mask, return_counts=True)
    by_area = sorted(zip(indices.tolist(), counts.tolist()), key=lambda pair: -pair[1])
    segments = [Class(index, labels.get(index), count / mask.size) for index, count in by_area]
    if place and min(place.left, place.top) < 0:
        mask = _uncropped(mask, place)
    return Prediction(segments=segments, mask=mask)


def _uncropped(mask: np.ndarray, place: Placement) -> np.ndarray:
    """Over the whole picture, and no finer than it. What the model did not see is background."""
    height, width = mask.shape
    rows = _cells(height, place.top, place.height, place.picture[1])
    columns = _cells(width, place.left, place.width, place.picture[0])
    return np.pad(mask, 1)[np.ix_(rows + 1, columns + 1)]


def _cells(count: int, start: float, extent: float, most: int) -> np.ndarray:
    """Along one axis of the picture: the mask's cell at each place, or -1 or `count` outside."""
    size = min(round(count * extent), most)
    centres = start + (np.arange(size) + 0.5) * extent / size
    return np.floor(centres * count).astype(int).clip(-1, count)
