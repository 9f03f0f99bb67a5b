"""YOLO detectors, and RT-DETR. `yolo_forms` tells the forms of their output apart."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qrt.errors import InputError
from qrt.io.labels import class_count, fit_labels, is_background
from qrt.io.picture_layout import Normalization, Placement
from qrt.predict.decoders.base import Run, class_names
from qrt.predict.decoders.yolo_forms import (
    EDGES,
    MOST_BOXES,
    HeadForm,
    as_rows,
    corners_of,
    find_prototypes,
    form_of,
    has_shapes,
)
from qrt.predict.masks import Mask
from qrt.predict.predictions import ClassNames, Labels, Prediction

NORMALIZATION = Normalization((0,), (255,), "YOLO's convention")

_TASKS = ("detect", "pose", "segment", "obb")
_MOST_CANDIDATES = 30_000
_MOST_OVERLAP = 0.7  # intersection over union, as Ultralytics suppresses by default
_LARGEST_FRACTION = 2  # where the typical coordinate is larger, they are pixels


class _Detections(NamedTuple):
    corners: np.ndarray  # [count, (top left, bottom right), (x, y)]
    scores: np.ndarray
    classes: np.ndarray
    keypoints: np.ndarray  # [count, keypoints, (x, y) and perhaps a score]
    coefficients: np.ndarray  # [count, prototypes]

    def take(self, indices: np.ndarray) -> _Detections:
        return _Detections(*(field[indices] for field in self))

    def best_first(self, threshold: float) -> _Detections:
        passing = np.flatnonzero(self.scores >= threshold)
        return self.take(passing[np.argsort(-self.scores[passing], kind="stable")])


def decode(run: Run) -> list[Prediction] | None:
    export, shapes = run.export, [real.shape for real in run.outputs]
    found = [at for at, shape in enumerate(shapes) if len(shape) == 3]
    if not run.size or not (export or run.decoder or has_shapes(shapes, run.size)):
        return None
    if len(found) != 1 or not all(shapes[found[0]]) or (export and export.task not in _TASKS):
        return None
    head, tables = run.heads[found[0]], as_rows(run.outputs[found[0]].astype(np.float32), run.size)
    prototypes = _prototypes(run, run.size)
    masks = 0 if prototypes is None else prototypes.shape[-1]
    form = form_of(tables[0], head, run.size, masks, export)
    if form is None:
        if export:
            raise InputError(
                f"its output of shape {list(shapes[found[0]])} does not hold the {export.task} "
                "head that its metadata describes: give --decoder none for the numbers"
            )
        return None
    if form.task == "obb":
        run.warnings.append("YOLO's rotated boxes are not decoded, so these are its numbers")
        return []
    samples = [_detections(x, form, run.size, masks).best_first(run.threshold) for x in tables]
    if form.classes is not None and not (export and export.is_detr):
        samples = list(map(_suppress, samples))
    count = form.classes or len(export.names if export else ())
    labels = fit_labels(head.labels, count or _least_class_count(tables, head.labels))
    names = class_names(labels, count or class_count(labels))
    predictions = [_prediction(run, each, labels, form, names) for each in samples]
    if prototypes is not None:
        placement = run.placement or Placement(run.size[::-1])
        for prediction, each, own in zip(predictions, samples, prototypes):
            pairs = zip(each.coefficients, run.in_picture(each.corners).clip(0, 1))
            prediction.masks = [Mask(own, *pair, placement) for pair in pairs]
    return predictions


def _prototypes(run: Run, size: tuple[int, int]) -> np.ndarray | None:
    """A segmenter's, as [samples, height, width, channels]."""
    place = find_prototypes([real.shape for real in run.outputs], size, run.channels_first)
    return np.moveaxis(run.outputs[place[0]], place[1], -1) if place else None


def _least_class_count(tables: np.ndarray, labels: Labels) -> int:
    """Finished rows do not show how many classes there are, but YOLO has none for background."""
    named = class_count(labels) - (0 not in labels or is_background(labels[0]))
    return max(named, round(float(tables[..., EDGES + 1].max())) + 1)


def _detections(
    table: np.ndarray, form: HeadForm, size: tuple[int, int], masks: int
) -> _Detections:
    """Each row's best class, with its box and keypoints in fractions of the input."""
    table = table[table[:, :EDGES].any(axis=1)]
    values, extras = table[:, EDGES : form.extras_start], table[:, form.extras_start :]
    if form.classes is None:
        scores, classes = values[:, 0], values[:, 1].round()  # a quantized class is not quite whole
    else:
        values = values[:, 1:] * values[:, :1] if form.has_objectness else values
        scores, classes = values.max(axis=1), values.argmax(axis=1)
    corners = corners_of(table, form.has_corners)
    corners = corners / _unit(corners.mean(axis=1), size)
    count, each = form.keypoints
    keypoints = extras[:, : count * each].reshape(len(table), count, each).copy()
    if count:
        keypoints[..., :2] /= _unit(keypoints[..., :2].mean(axis=1), size)
    return _Detections(corners, scores, classes, keypoints, table[:, table.shape[1] - masks :])


def _unit(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The input's width and height, in the unit of an export's points: fractions or pixels."""
    are_pixels = points.size and np.median(abs(points).max(axis=1)) > _LARGEST_FRACTION
    return np.array(size[::-1] if are_pixels else (1, 1))


def _suppress(found: _Detections) -> _Detections:
    """Greedy non-maximum suppression within each class, of detections that come best first."""
    starts, ends = found.corners[:, 0].astype(float), found.corners[:, 1].astype(float)
    areas = (ends - starts).prod(1)
    left = np.arange(min(len(areas), _MOST_CANDIDATES))
    kept: list[int] = []
    while left.size and len(kept) < MOST_BOXES:
        best, left = int(left[0]), left[1:]
        kept.append(best)
        sides = np.minimum(ends[best], ends[left]) - np.maximum(starts[best], starts[left])
        shared = sides.clip(0).prod(1)
        overlaps = shared > _MOST_OVERLAP * (areas[best] + areas[left] - shared)
        left = left[~(overlaps & (found.classes[left] == found.classes[best]))]
    return found.take(np.array(kept, np.intp))


def _prediction(
    run: Run, found: _Detections, labels: Labels, form: HeadForm, names: ClassNames | None
) -> Prediction:
    corners = run.in_picture(found.corners).clip(0, 1)
    boxes = [
        run.box(int(index), labels, score, each)
        for index, score, each in zip(found.classes, found.scores, corners)
    ]
    if form.task != "pose":
        return Prediction(boxes=boxes, class_names=names)
    points, has_scores = found.keypoints[..., :2], form.keypoints[1] > 2
    scores = found.keypoints[..., 2] if has_scores else np.ones(points.shape[:2])
    return Prediction(boxes=boxes, poses=list(map(run.pose, points, scores)), class_names=names)
