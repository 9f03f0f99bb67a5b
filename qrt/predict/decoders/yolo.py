"""Ultralytics YOLO detectors, whose first output has one of three forms:

    [4 + classes + extra, anchors]   centre, size and scores, from YOLOv8 on
    [3 * anchors, 5 + classes]       centre, size, objectness and scores, in YOLOv5
    [detections, 6 + extra]          corners, score and class, with NMS built in or not needed

The extra values are keypoints, or a mask's coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qrt.errors import InputError
from qrt.format.ultralytics import Export
from qrt.graph import Shape
from qrt.io.images import Normalization
from qrt.predict.decoders.base import Run
from qrt.predict.predictions import Prediction

NORMALIZATION = Normalization((0,), (255,), "YOLO's convention")

_TASKS = ("detect", "pose", "segment")
_STRIDES = (8, 16, 32)
_MOST_BOXES, _MOST_CANDIDATES = 300, 30_000
_MOST_OVERLAP = 0.7  # intersection over union, as Ultralytics suppresses by default
_LARGEST_FRACTION = 4  # exports with larger coordinates give them in pixels


def has_shapes(shapes: Sequence[Shape], size: tuple[int, int]) -> bool:
    """For a model without metadata: an anchor for each cell of the three grids, or 300 boxes."""
    if len(shapes) != 1 or len(shapes[0]) != 3:
        return False
    _, rows, columns = shapes[0]
    is_raw = (columns == _anchors(size) and rows > 4) or (
        rows == 3 * _anchors(size) and columns > 5
    )
    return is_raw or (rows, columns) == (_MOST_BOXES, 6)


def decode(run: Run) -> list[Prediction] | None:
    export, shapes = run.export or Export({}), [real.shape for real in run.outputs]
    if not run.size or not (run.export or run.decoder or has_shapes(shapes, run.size)):
        return None
    if export.task not in _TASKS or export.is_detr:
        if export.task != "classify":
            kind = "RT-DETR" if export.is_detr else export.task
            run.warnings.append(f"Ultralytics {kind} outputs are not decoded")
        return None
    found = [at for at, shape in enumerate(shapes) if len(shape) == 3]
    if len(found) != 1 or min(shapes[found[0]][1:]) < 5:
        return None
    head, extra = run.heads[found[0]], math.prod(export.keypoints)
    if export.task == "segment":
        extra = next((min(shape[1], shape[3]) for shape in shapes if len(shape) == 4), 0)
        run.warnings.append("YOLO's masks are not decoded, only its boxes")
    predictions: list[Prediction] = []
    for sample in run.outputs[found[0]].astype(np.float32):
        has_row_per_anchor = len(sample) in (_anchors(run.size), 3 * _anchors(run.size))
        if sample.shape[1] == 6 + extra and not has_row_per_anchor:
            rows = sample
            kept = np.flatnonzero(rows[:, 4] >= run.threshold).tolist()
        else:
            rows, count = _candidates(sample, extra, run.size)
            kept = _suppress(rows, run.threshold)
            if not predictions:
                run.check_labels(head, count)
        rows = rows[sorted(kept, key=lambda at: -rows[at, 4])]
        corners = run.in_picture(_as_fractions(rows[:, :4].reshape(-1, 2, 2), run.size)).clip(0, 1)
        boxes = [run.box(round(x[5]), head.labels, x[4], each) for x, each in zip(rows, corners)]
        prediction = Prediction(boxes=boxes)
        if export.task == "pose":
            keypoints = rows[:, 6:].reshape(-1, *export.keypoints)
            points = _as_fractions(keypoints[..., :2], run.size)
            scores = keypoints[..., 2] if export.keypoints[1] > 2 else np.ones(points.shape[:2])
            prediction.poses = list(map(run.pose, points, scores))
        predictions.append(prediction)
    return predictions


def _anchors(size: tuple[int, int]) -> int:
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in _STRIDES)


def _candidates(sample: np.ndarray, extra: int, size: tuple[int, int]) -> tuple[np.ndarray, int]:
    """A row in the third form for each anchor, and the number of classes."""
    has_objectness = len(sample) == 3 * _anchors(size)
    is_by_anchor = sample.shape[1] != _anchors(size) and len(sample) > sample.shape[1]
    rows = sample if has_objectness or is_by_anchor else sample.T
    end = rows.shape[1] - extra
    scores = rows[:, 5:end] * rows[:, 4:5] if has_objectness else rows[:, 4:end]
    if not scores.shape[1]:
        raise InputError(f"an output of shape {list(sample.shape)} has no room for YOLO's scores")
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    columns = centres - halves, centres + halves, scores.max(1), scores.argmax(1), rows[:, end:]
    return np.column_stack(columns), scores.shape[1]


def _suppress(rows: np.ndarray, threshold: float) -> list[int]:
    """Greedy non-maximum suppression within each class."""
    left = np.flatnonzero(rows[:, 4] >= threshold)
    left = left[np.argsort(-rows[left, 4], kind="stable")[:_MOST_CANDIDATES]]
    areas = (rows[:, 2:4] - rows[:, :2]).prod(1)
    kept: list[int] = []
    while left.size and len(kept) < _MOST_BOXES:
        best, left = int(left[0]), left[1:]
        kept.append(best)
        sides = np.minimum(rows[best, 2:4], rows[left, 2:4]) - np.maximum(
            rows[best, :2], rows[left, :2]
        )
        shared = sides.clip(0).prod(1)
        overlaps = shared > _MOST_OVERLAP * (areas[best] + areas[left] - shared)
        left = left[~(overlaps & (rows[left, 5] == rows[best, 5]))]
    return kept


def _as_fractions(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[..., (x, y)]. Which unit an export uses depends on its version and its head."""
    return points / np.array(size[::-1]) if points.max(initial=0) > _LARGEST_FRACTION else points
