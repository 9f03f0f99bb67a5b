"""COCO's average precision of boxes, which pycocotools computes."""

from __future__ import annotations

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from qrt.errors import UnsupportedError
from qrt.io.detection.annotations import Annotation

BOX, SCORE, CLASS = slice(4), 4, 5  # the columns of detections; a box is left, top, width, height

_ALL, _SMALL, _MEDIUM, _LARGE = range(4)  # pycocotools' ranges of areas
_IOU_50, _IOU_75 = 0, 5  # among its thresholds, from 0.5 to 0.95
_MOST_DETECTIONS = 100  # of one class in one picture


@dataclass(frozen=True)
class Precision:
    """A figure is None if there is no object to find."""

    objects: int  # without crowds
    map: float | None  # the mean over IoU thresholds from 0.5 to 0.95
    map50: float | None
    map75: float | None
    map_small: float | None
    map_medium: float | None
    map_large: float | None
    recall: float | None

    @classmethod
    def mean(cls, classes: Iterable[Precision]) -> Precision:
        counts, *figures = zip(*(vars(one).values() for one in classes))
        known = [[x for x in figure if x is not None] for figure in figures]
        return cls(sum(counts), *(sum(x) / len(x) if x else None for x in known))


def require_pycocotools() -> ModuleType:
    try:
        import pycocotools.coco
        import pycocotools.cocoeval
    except ImportError:
        raise UnsupportedError(
            "scoring a detector needs qrt's `detection` extra: pip install pycocotools"
        ) from None
    return pycocotools


def by_category(
    truths: Sequence[Sequence[Annotation]],
    detections: Sequence[np.ndarray],
    numbering: Mapping[int, int],
) -> dict[int, Precision]:
    """Both have an item for each picture. `numbering` gives the model's class of a category.

    Categories are scored one at a time, on the pictures where they are or were found. The figures
    are the same, without a table of all pictures by all categories.
    """
    objects: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for picture, each in enumerate(truths):
        for one in each:
            box = [one.left, one.top, one.width, one.height]
            objects[one.category].append(_entry(picture, box, one.area, iscrowd=one.is_crowd))
    pictures = np.repeat(np.arange(len(detections)), [len(x) for x in detections])
    rows = np.concatenate(detections)
    figures = {}
    for category in sorted(objects):
        chosen = rows[:, CLASS] == numbering.get(category, np.nan)
        pairs = zip(pictures[chosen].tolist(), rows[chosen].tolist())
        found = [_entry(picture, row[BOX], None, score=row[SCORE]) for picture, row in pairs]
        figures[category] = _of_one_class(objects[category], found)
    return figures


def _entry(picture: int, box: list[float], area: float | None, **more: object) -> dict[str, Any]:
    area = box[2] * box[3] if area is None else area
    return {"image_id": picture, "category_id": 1, "bbox": box, "area": area, **more}


def _of_one_class(objects: list[dict[str, Any]], found: list[dict[str, Any]]) -> Precision:
    library = require_pycocotools()
    images = [{"id": at} for at in {entry["image_id"] for entry in (*objects, *found)}]

    def indexed(entries: list[dict[str, Any]]) -> Any:
        coco = library.coco.COCO()
        # From 1, since pycocotools takes a match with id 0 for no match.
        numbered = [entry | {"id": at} for at, entry in enumerate(entries, 1)]
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": numbered}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):  # It prints its progress.
        scoring = library.cocoeval.COCOeval(indexed(objects), indexed(found), "bbox")
        scoring.params.maxDets = [_MOST_DETECTIONS]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"][:, :, 0, :, 0]  # [IoU thresholds, recalls, areas]
    parts = (
        *(precision[at, :, _ALL] for at in (slice(None), _IOU_50, _IOU_75)),
        *(precision[..., area] for area in (_SMALL, _MEDIUM, _LARGE)),
        scoring.eval["recall"][:, 0, _ALL, 0],
    )
    count = sum(not entry["iscrowd"] for entry in objects)
    return Precision(count, *(float(x.mean()) if x.min() >= 0 else None for x in parts))
