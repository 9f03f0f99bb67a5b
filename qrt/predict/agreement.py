"""Whether two runs give the same answer, and an answer in a few words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.predict.decoders.base import Run
from qrt.predict.predictions import Box, Keypoint, Prediction, name_of

LEAST_OVERLAP = 0.5  # of two boxes around one object, as in the usual scoring of detectors
FARTHEST_KEYPOINT = 0.05  # of the picture's side
_LEAST_SAME_PIXELS = 0.95
_CLOSE_VALUES = 0.01  # of an output's largest magnitude
_CLOSE_PROBABILITIES = 0.05
_MOST_NAMED = 3


@dataclass(frozen=True, eq=False)
class Answer:
    run: Run
    predictions: Sequence[Prediction]  # without any, the outputs' values are the answer

    def agrees_with(self, other: Answer) -> bool:
        """On what was found and where. Scores may differ."""
        are_values = not self.predictions or self.predictions[0].values
        if are_values or len(self.predictions) != len(other.predictions):
            return self.has_values_of(other)
        pairs = zip(self.predictions, other.predictions)
        return all(_is_same(a, b, self.run.threshold) for a, b in pairs)

    def has_values_of(self, other: Answer) -> bool:
        for head, a, b in zip(self.run.heads, self.run.outputs, other.run.outputs):
            if a.shape != b.shape or a.dtype.kind != "f":
                is_close = np.array_equal(a, b)
            else:
                largest = np.abs(a[np.isfinite(a)]).max(initial=0)
                is_score = head.operator == "LOGISTIC" and not self.predictions
                tolerance = _CLOSE_PROBABILITIES if is_score else _CLOSE_VALUES * largest
                is_close = np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
            if not is_close:
                return False
        return True

    def __str__(self) -> str:
        found = self.predictions[0] if self.predictions else Prediction()
        if found.boxes is not None:
            counts = Counter(map(name_of, found.boxes)).most_common(_MOST_NAMED)
            listed = ", ".join(f"{count} of {name}" for name, count in counts)
            return f"{listed} (best {found.boxes[0].score:.3g})" if found.boxes else "no boxes"
        if found.segments:
            return ", ".join(f"{x.score:.0%} {name_of(x)}" for x in found.segments[:_MOST_NAMED])
        if found.poses:
            seen = sum(point.score >= self.run.threshold for point in found.poses[0])
            return f"{seen} keypoints"
        if found.classes:
            return f"{name_of(found.classes[0])} ({found.classes[0].score:.3g})"
        numeric = self.run.numeric()[:_MOST_NAMED]
        return ", ".join(f"values from {x.min():.3g} to {x.max():.3g}" for _, x in numeric)


def _is_same(a: Prediction, b: Prediction, threshold: float) -> bool:
    if a.boxes is not None and b.boxes is not None:
        is_partner = box_overlaps(a.boxes, b.boxes) >= LEAST_OVERLAP
        return bool(is_partner.any(0).all() and is_partner.any(1).all())
    if a.mask is not None and b.mask is not None:
        return a.mask.shape == b.mask.shape and np.mean(a.mask == b.mask) >= _LEAST_SAME_PIXELS
    if a.poses is not None and b.poses is not None:
        points = (pair for poses in zip(a.poses, b.poses) for pair in zip(*poses))
        return len(a.poses) == len(b.poses) and all(_is_near(*x, threshold) for x in points)
    return _top_classes(a) == _top_classes(b)


def _top_classes(found: Prediction) -> list[int]:
    rankings = [x.classes for x in found.rankings] if found.rankings else [found.classes]
    return [classes[0].index for classes in rankings if classes]


def box_overlaps(first: Sequence[Box], second: Sequence[Box]) -> np.ndarray:
    """Intersection over union for each pair, and 0 for boxes of different classes."""
    a, b = (
        np.reshape([(x.left, x.top, x.right, x.bottom, x.index) for x in boxes], (-1, 5))
        for boxes in (first, second)
    )
    return overlaps(a[:, :4], b[:, :4]) * (a[:, None, 4] == b[:, 4])


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union for each pair of rows, which have a left, top, right and bottom."""
    a, b = a[:, None], b[None]
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((x[..., 2:4] - x[..., :2]).clip(0).prod(-1) for x in (a, b)) - shared
    # Boxes that lie wholly outside the picture have no area to differ by.
    return np.divide(shared, union, out=np.ones_like(shared), where=union > 0)


def _is_near(a: Keypoint, b: Keypoint, threshold: float) -> bool:
    if min(a.score, b.score) < threshold:
        return max(a.score, b.score) < threshold
    return max(abs(a.x - b.x), abs(a.y - b.y)) <= FARTHEST_KEYPOINT
