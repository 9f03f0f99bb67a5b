"""Which form a YOLO head has, by its metadata, its shape, its graph and its values.

A row describes one box, and is one of:

    centre, size, a score for each class                raw, from YOLOv8 on
    centre, size, objectness, a score for each class    raw, in YOLOv5, YOLOv6 and YOLOX
    corners, score, class                               end to end, or with NMS built in
    centre, size, score, class                          RT-DETR, and rotated boxes

Keypoints, a mask's coefficients or an angle may follow. The rows may also be stored as columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile

import numpy as np

from qrt.errors import InputError
from qrt.format.ultralytics import Export
from qrt.graph import Shape
from qrt.predict.heads import Head

EDGES = 4  # the values that place a box
MOST_BOXES = 300  # an end-to-end head has a row for each anchor, up to this many

_FINISHED_WIDTH = EDGES + 2  # with a score and a class
_GRIDS = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)  # their strides
_PROTOTYPE_STRIDES = 4, 2  # half that of the finest grid
_V5_ANCHORS_PER_CELL = 3
_COCO_POSE = 17, 3
_CONFIDENT = 0.5
_BUSY = 0.25  # most anchors see background, so the median of a class's scores is far below this
_LEAST_CORRELATION = 0.5
_ENOUGH_ROWS = 12  # for a median or a correlation to mean something
_NEARLY_ALL = 0.9
_ROUNDING = 0.01


@dataclass(frozen=True)
class HeadForm:
    classes: int | None  # None if a row ends in one score and its class
    has_objectness: bool = False
    has_corners: bool = False  # or else a centre and a size
    task: str = "detect"  # or "pose", "segment", "obb"
    keypoints: tuple[int, int] = (0, 0)  # how many, and the values for each

    @property
    def extras_start(self) -> int:
        if self.classes is None:
            return _FINISHED_WIDTH
        return EDGES + self.has_objectness + self.classes


def has_shapes(shapes: Sequence[Shape], size: tuple[int, int]) -> bool:
    """For a model without metadata: a row for each anchor of the grids, or 300 finished ones."""
    heads = [shape for shape in shapes if len(shape) == 3]
    place = find_prototypes(shapes, size)
    masks = shapes[place[0]][place[1]] if place else 0
    if len(heads) != 1 or len(shapes) != 1 + bool(masks):
        return False
    for rows, width in heads[0][1:], heads[0][:0:-1]:
        extra = width - masks - _FINISHED_WIDTH
        if rows == MOST_BOXES and extra >= 0 and (extra < 2 or extra % 2 == 0 or extra % 3 == 0):
            return True
        if _anchors_per_cell(rows, size) and width > EDGES + masks:
            return True
    return False


def find_prototypes(
    shapes: Sequence[Shape], size: tuple[int, int], channels_first: bool = False
) -> tuple[int, int] | None:
    """Which output has the prototypes of a segmenter's masks, and the axis of their channels.

    Where either axis fits, as in [1, 32, 32, 32], they are laid out as the input is.
    """
    for stride, (at, shape) in product(_PROTOTYPE_STRIDES, enumerate(shapes)):
        for axis in (1, 3) if channels_first else (3, 1):
            sides = shape[1:axis] + shape[axis + 1 :]
            if len(shape) == 4 and sides == (size[0] // stride, size[1] // stride):
                return at, axis
    return None


def as_rows(output: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[samples, boxes, values]"""

    def likelihood(table: np.ndarray) -> tuple[bool, bool, float]:
        _, rows, width = table.shape
        is_known = bool(_anchors_per_cell(rows, size))
        return is_known or rows == MOST_BOXES, rows >= width, float(table[..., :EDGES].mean())

    return max(output.transpose(0, 2, 1), output, key=likelihood)


def form_of(
    table: np.ndarray, head: Head, size: tuple[int, int], masks: int, export: Export | None
) -> HeadForm | None:
    """Of one sample's [boxes, values]. None if those cannot be a YOLO head's."""
    rows = table[table[:, :EDGES].any(axis=1), : table.shape[1] - masks]  # without padding
    if rows.shape[1] <= EDGES:
        return None
    per_cell = _anchors_per_cell(len(table), size)
    tolerance = _ROUNDING + (head.tensor.quantization.scale / 2 if head.tensor.quantization else 0)
    may_be_raw = bool(per_cell) or len(table) > MOST_BOXES or rows.shape[1] > _FINISHED_WIDTH
    if _is_finished(rows, head, tolerance, export, may_be_raw=may_be_raw):
        # Without metadata, only the values tell RT-DETR's centres from YOLO's corners.
        is_yolo = may_be_raw or _are_corners(rows[rows[:, EDGES] > 0])
        form = HeadForm(None, has_corners=not export.is_detr if export else is_yolo)
    elif raw := _raw_form(rows, head, tolerance, export, per_cell == _V5_ANCHORS_PER_CELL):
        form = raw
    else:
        return None
    if export:
        return replace(form, task=export.task, keypoints=export.keypoints)
    if (extra := rows.shape[1] - form.extras_start) > 1:
        return replace(form, task="pose", keypoints=_keypoint_shape(rows, form, extra))
    return replace(form, task="obb" if extra else "segment" if masks else "detect")


def corners_of(table: np.ndarray, has_corners: bool) -> np.ndarray:
    """[..., (top left, bottom right), (x, y)]"""
    first, second = table[..., :2], table[..., 2:EDGES]
    pair = (first, second) if has_corners else (first - second / 2, first + second / 2)
    return np.stack(pair, axis=-2)


def _anchors_per_cell(count: int, size: tuple[int, int]) -> int:
    """0 if no usual set of grids has that many anchors."""
    usual = [
        sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)
        for strides in _GRIDS
    ]
    if count in usual:
        return 1
    return _V5_ANCHORS_PER_CELL if count / _V5_ANCHORS_PER_CELL in usual else 0


def _is_finished(
    rows: np.ndarray, head: Head, tolerance: float, export: Export | None, *, may_be_raw: bool
) -> bool:
    """Below 128 pixels an end-to-end head has a row for each anchor, as a raw one has."""
    if rows.shape[1] < _FINISHED_WIDTH or head.class_count:
        return False
    if export and rows.shape[1] != _FINISHED_WIDTH + _declared_extras(export):
        return False
    scores, classes = rows[:, EDGES], rows[:, EDGES + 1]
    is_whole = (abs(classes - classes.round()) <= tolerance).all() and (classes >= -tolerance).all()
    if not (is_whole and _are_fractions(scores, tolerance)):
        return False
    if (
        not may_be_raw
        or (export and export.is_end_to_end)
        or classes.max(initial=0) > 1 + tolerance
    ):
        return True
    # A raw head's second class may score just 0 or 1 too, but only finished rows come best first.
    if (np.diff(scores) > 0).any() or not scores.any() or classes[classes < _CONFIDENT].any():
        return _is_busy(classes)
    return len(np.unique(scores)) > _ENOUGH_ROWS or _are_corners(rows[scores > _BUSY])


def _are_corners(rows: np.ndarray) -> bool:
    """A size is mostly less than a centre, where a far corner is beyond the near one."""
    is_beyond = (rows[:, 2:EDGES] >= rows[:, :2]).all(axis=1)
    return bool(is_beyond.sum() >= _NEARLY_ALL * len(rows))


def _raw_form(
    rows: np.ndarray, head: Head, tolerance: float, export: Export | None, is_v5: bool
) -> HeadForm | None:
    has_corners = _are_corners(rows) and _are_correlated(rows[:, 2:EDGES], rows[:, :2])
    if export:
        count = max(rows.shape[1] - EDGES - _declared_extras(export), 0)
    elif head.class_count and not is_v5:
        count = head.class_count
    else:
        count = _score_count(rows, corners_of(rows, has_corners), head, tolerance, is_v5)
    scores = rows[:, EDGES : EDGES + count]
    has_sizes = (rows[:, 2:EDGES] >= -tolerance).sum() >= _NEARLY_ALL * 2 * len(rows)
    final = scores * scores[:, :1] if is_v5 else scores
    if not (count and _are_fractions(final, tolerance) and (has_sizes or export)):
        return None
    has_objectness = count > 1 and (is_v5 or _has_objectness(scores, head))
    is_settled = export or head.class_count or has_objectness or head.has_labels_for(count)
    has_landmarks = is_v5 and count > 3 and _are_correlated(scores[:, 1:3], rows[:, :2])
    if has_landmarks or (not is_settled and _has_other_values(scores)):
        raise InputError(
            f"the {count} values after each box do not all look like scores of classes, and the "
            "model does not say what they are: give --labels with a name for each class, "
            "or --decoder none for the numbers"
        )
    return HeadForm(count - has_objectness, has_objectness, has_corners)


def _declared_extras(export: Export) -> int:
    return 1 if export.task == "obb" else math.prod(export.keypoints)


def _score_count(
    rows: np.ndarray, corners: np.ndarray, head: Head, tolerance: float, is_v5: bool
) -> int:
    """How many values after the box are scores, and not keypoints or an angle."""
    values = rows[:, EDGES:]
    left = values.shape[1]
    if head.has_labels_for(left - is_v5) and _are_fractions(values, tolerance):
        return left
    if extra := math.prod(_trailing_keypoints(values[:, 1 + is_v5 :], corners)):
        return left - extra
    if is_v5:
        return left
    if left > 1 and _are_fractions(values[:, :-1], tolerance):
        has_angle = not _are_fractions(values[:, -1], tolerance)
        is_only_busy = _is_busy(values[:, -1]) and not _is_busy(values[:, :-1].max(axis=1))
        if has_angle or (is_only_busy and head.has_labels_for(left - 1)):
            return left - 1
    # Keypoints that do not keep to their boxes are still known by their number, or by the labels.
    for count in left - math.prod(_COCO_POSE), head.label_count:
        if 0 < count < left - 1 and _has_other_values(values[:, count - 1 : count + 2]):
            return count
    return left


def _has_objectness(scores: np.ndarray, head: Head) -> bool:
    """With it, a class's score is a chance given that there is an object, and so is often high."""
    count = scores.shape[1]
    if head.class_count or head.has_labels_for(count):
        return False
    best = scores[:, 1:].max(axis=1)
    if head.has_labels_for(count - 1) and _is_busy(best):
        return True
    is_constant = len(scores) > 1 and (scores[:, 0] > 1 - _ROUNDING).all()  # YOLOv6's
    objects = best[scores[:, 0] > _CONFIDENT]
    are_enough = objects.size > (0 if _is_busy(best) else 1)
    return bool(is_constant or (are_enough and (objects > _CONFIDENT).all()))


def _has_other_values(scores: np.ndarray) -> bool:
    """Whether the first column is like a class's scores, and some of the others are not."""
    first, others = scores[:, 0], scores[:, 1:]
    if not others.size or _is_busy(first):
        return False
    is_crowded = others.shape[1] > 1 and np.median(others[first.argmax()]) > _BUSY
    return bool(is_crowded) or _is_busy(others.max(axis=1))


def _keypoint_shape(rows: np.ndarray, form: HeadForm, extra: int) -> tuple[int, int]:
    shapes = [(extra // values, values) for values in (3, 2) if extra % values == 0]
    if len(shapes) == 1:
        return shapes[0]
    corners = corners_of(rows, form.has_corners)
    if (found := _trailing_keypoints(rows[:, -extra:], corners)) in shapes:
        return found
    raise InputError(
        f"each box is followed by {extra} values, and the model does not say which keypoints or "
        "masks they are: export it with its metadata, or give --decoder none for the numbers"
    )


def _trailing_keypoints(values: np.ndarray, corners: np.ndarray) -> tuple[int, int]:
    """The most values at the end of the rows that keep to their boxes, as keypoints do."""
    shapes = []
    for each in 3, 2:
        starts = range(values.shape[1] - each, -1, -each)
        kept = takewhile(lambda at: _keeps_to(values[:, at : at + 2], corners), starts)
        shapes.append((len(list(kept)), each))
    return max(shapes, key=math.prod)


def _keeps_to(points: np.ndarray, corners: np.ndarray) -> bool:
    """Whether each row's point moves with its box or, where few boxes differ, lies in it."""
    centres = corners.mean(axis=1)
    if len(np.unique(centres[:, 0] + 1j * centres[:, 1])) >= _ENOUGH_ROWS:
        return _are_correlated(points, centres)
    is_inside = (points > corners[:, 0].clip(0)) & (points <= corners[:, 1])
    return bool(points.size and is_inside.all())


def _are_correlated(points: np.ndarray, centres: np.ndarray) -> bool:
    """Both are [rows, (x, y)], in any units."""
    if len(points) < _ENOUGH_ROWS:
        return False
    a, b = points - points.mean(axis=0), centres - centres.mean(axis=0)
    spread = np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0)
    return bool(((a * b).sum(axis=0) > _LEAST_CORRELATION * spread).all())


def _is_busy(column: np.ndarray) -> bool:
    return len(column) >= _ENOUGH_ROWS and bool(np.median(column) > _BUSY)


def _are_fractions(values: np.ndarray, tolerance: float) -> bool:
    return bool(((values >= -tolerance) & (values <= 1 + tolerance)).all())
