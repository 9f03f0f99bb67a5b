"""Ultralytics YOLO detectors, whose first output has one of three forms:

    [4 + classes + extra, anchors]   centre, size and scores, from YOLOv8 on
    [3 * anchors, 5 + classes]       centre, size, objectness and scores, in YOLOv5
    [detections, 6 + extra]          corners, score and class, with NMS built in or not needed

The extra values are keypoints, or a mask's coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrt.errors import InputError
from qrt.format.ultralytics import Export
from qrt.graph import Shape
from qrt.io.images import Normalization
from qrt.predict.decoders.base import Run
from qrt.predict.predictions import Labels, Prediction

NORMALIZATION = Normalization((0,), (255,), "YOLO's convention")

_TASKS = ("detect", "pose", "segment")
_STRIDES = (8, 16, 32)
_V5_ANCHORS_PER_CELL = 3
_EDGES = 4  # the values that place a box
_DETECTION_WIDTH = _EDGES + 2  # with its score and its class
_MOST_BOXES, _MOST_CANDIDATES = 300, 30_000
_MOST_OVERLAP = 0.7  # intersection over union, as Ultralytics suppresses by default
_LARGEST_FRACTION = 4  # exports with larger coordinates give them in pixels


class _Detections(NamedTuple):
    corners: np.ndarray  # [count, (top left, bottom right), (x, y)]
    scores: np.ndarray
    classes: np.ndarray
    extra: np.ndarray

    def take(self, indices: np.ndarray) -> _Detections:
        return _Detections(*(field[indices] for field in self))

    def best_first(self, threshold: float) -> _Detections:
        passing = np.flatnonzero(self.scores >= threshold)
        return self.take(passing[np.argsort(-self.scores[passing], kind="stable")])


def has_shapes(shapes: Sequence[Shape], size: tuple[int, int]) -> bool:
    """For a model without metadata: an anchor for each cell of the three grids, or 300 boxes."""
    if len(shapes) != 1 or len(shapes[0]) != 3:
        return False
    _, rows, columns = shapes[0]
    anchors = _anchors(size)
    is_v8 = columns == anchors and rows > _EDGES
    is_v5 = rows == _V5_ANCHORS_PER_CELL * anchors and columns > _EDGES + 1
    return is_v8 or is_v5 or (rows, columns) == (_MOST_BOXES, _DETECTION_WIDTH)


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
    if len(found) != 1 or min(shapes[found[0]][1:]) <= _EDGES:
        return None
    head, output = run.heads[found[0]], run.outputs[found[0]].astype(np.float32)
    extra = math.prod(export.keypoints)
    if export.task == "segment":  # a coefficient for each channel of the masks' prototypes
        extra = next((min(shape[1], shape[3]) for shape in shapes if len(shape) == 4), 0)
        run.warnings.append("YOLO's masks are not decoded, only its boxes")
    _, rows, columns = output.shape
    anchors = _anchors(run.size)
    if columns == _DETECTION_WIDTH + extra and rows not in (
        anchors,
        _V5_ANCHORS_PER_CELL * anchors,
    ):
        kept = [_finished(sample).best_first(run.threshold) for sample in output]
    else:
        candidates, class_count = _candidates(output, extra, anchors, head.label_count)
        run.check_labels(head, class_count)
        kept = [_suppress(each.best_first(run.threshold)) for each in candidates]
    return [_prediction(run, run.size, each, head.labels, export) for each in kept]


def _anchors(size: tuple[int, int]) -> int:
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in _STRIDES)


def _finished(rows: np.ndarray) -> _Detections:
    """From the third form."""
    corners, scores, classes = rows[:, :_EDGES], rows[:, _EDGES], rows[:, _EDGES + 1]
    return _Detections(corners.reshape(-1, 2, 2), scores, classes, rows[:, _DETECTION_WIDTH:])


def _candidates(
    output: np.ndarray, extra: int, anchors: int, label_count: int
) -> tuple[list[_Detections], int]:
    """From the first two forms: each sample's best class for each anchor, and the class count."""
    _, rows, columns = output.shape
    is_v5 = rows == _V5_ANCHORS_PER_CELL * anchors
    has_row_per_anchor = is_v5 or (columns != anchors and rows > columns)
    # With a fourth grid, as in YOLOv5n6, only the labels show that one column is no class.
    is_v5 |= has_row_per_anchor and label_count > 0 and columns == _EDGES + 1 + label_count + extra
    table = output if has_row_per_anchor else output.transpose(0, 2, 1)
    centres, sizes, scores, extras = np.split(table, [2, _EDGES, table.shape[2] - extra], axis=2)
    if is_v5:
        scores = scores[..., 1:] * scores[..., :1]
    if not scores.shape[2]:
        raise InputError(f"an output of shape {[rows, columns]} has no room for YOLO's scores")
    corners = np.stack([centres - sizes / 2, centres + sizes / 2], axis=2)
    samples = map(_Detections, corners, scores.max(2), scores.argmax(2), extras)
    return list(samples), scores.shape[2]


def _suppress(found: _Detections) -> _Detections:
    """Greedy non-maximum suppression within each class, of detections that come best first."""
    starts, ends = found.corners[:, 0].astype(float), found.corners[:, 1].astype(float)
    areas = (ends - starts).prod(1)
    left = np.arange(min(len(areas), _MOST_CANDIDATES))
    kept: list[int] = []
    while left.size and len(kept) < _MOST_BOXES:
        best, left = int(left[0]), left[1:]
        kept.append(best)
        sides = np.minimum(ends[best], ends[left]) - np.maximum(starts[best], starts[left])
        shared = sides.clip(0).prod(1)
        overlaps = shared > _MOST_OVERLAP * (areas[best] + areas[left] - shared)
        left = left[~(overlaps & (found.classes[left] == found.classes[best]))]
    return found.take(np.array(kept, np.intp))


def _prediction(
    run: Run, size: tuple[int, int], found: _Detections, labels: Labels, export: Export
) -> Prediction:
    corners = run.in_picture(_as_fractions(found.corners, size)).clip(0, 1)
    boxes = [
        run.box(round(index), labels, score, each)  # a quantized class is not quite whole
        for index, score, each in zip(found.classes.tolist(), found.scores, corners)
    ]
    if export.task != "pose":
        return Prediction(boxes=boxes)
    keypoints = found.extra.reshape(-1, *export.keypoints)
    points = _as_fractions(keypoints[..., :2], size)
    scores = keypoints[..., 2] if export.keypoints[1] > 2 else np.ones(points.shape[:2])
    return Prediction(boxes=boxes, poses=list(map(run.pose, points, scores)))


def _as_fractions(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[..., (x, y)]. Which unit an export uses depends on its version and its head."""
    return points / np.array(size[::-1]) if points.max(initial=0) > _LARGEST_FRACTION else points
