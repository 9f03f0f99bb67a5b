"""How many of a model's answers stay the same: its top classes, boxes, keypoints or masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.optimize.quantizing.deviation import Deviation
from qrt.predict.agreement import FARTHEST_KEYPOINT, LEAST_OVERLAP, box_overlaps
from qrt.predict.predictions import Box, Keypoint, Prediction

# A change of the top class is clear if the float model had the new class behind by this share of
# the top one's lead over the mean. Any rounding may break a closer tie.
_CLEAR_LEAD = 0.25


@dataclass
class Tally:
    total: int = 0
    same: int = 0
    changed: int = 0  # clearly: a near tie that went the other way is neither this nor the same

    def add(self, is_same: np.ndarray, is_clear: np.ndarray | bool = True) -> None:
        self.total += is_same.size
        self.same += int(np.count_nonzero(is_same))
        self.changed += int(np.count_nonzero(~is_same & is_clear))

    @property
    def agreement(self) -> float | None:
        return self.same / self.total if self.total else None

    def has_changed(self, share: float) -> bool:
        """By more than `share`. One change among several answers may be chance."""
        return self.changed > share * self.total and self.changed >= min(2, self.total)


def tally_classes(tally: Tally, scores: np.ndarray, found: np.ndarray, least_lead: float) -> None:
    """Scores lie along the last axis. A lead below `least_lead` is a tie in any case."""
    if found.shape != scores.shape:
        tally.add(np.zeros(scores.shape[:-1], bool))
        return
    chosen, top = found.argmax(-1), scores.max(-1)
    with np.errstate(all="ignore"):  # scores may be infinite
        lead = top - np.take_along_axis(scores, chosen[..., None], -1)[..., 0]
        is_clear = lead > np.maximum(_CLEAR_LEAD * (top - scores.mean(-1)), least_lead)
    tally.add(np.asarray(chosen == scores.argmax(-1)), is_clear)


class Findings:
    """What two models find in the same pictures.

    The predictions must be decoded at a lower threshold than this one, so that a score that only
    slips across it still has its partner.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self.tallies = {"boxes": Tally(), "keypoints": Tally(), "pixels": Tally()}
        self._overlaps: list[float] = []
        self.deviation = Deviation()  # of the scores and edges of the float model's boxes

    @property
    def overlap(self) -> float | None:
        """The mean intersection over union of the boxes that have a partner."""
        return float(np.mean(self._overlaps)) if self._overlaps else None

    def add(self, expected: Prediction, found: Prediction) -> None:
        self._add_boxes(expected.boxes or [], found.boxes or [])
        self._add_poses(expected.poses or [], found.poses or [], expected.boxes)
        if expected.mask is not None and found.mask is not None:
            self._add_mask(expected.mask, found.mask)

    def _add_boxes(self, expected: Sequence[Box], found: Sequence[Box]) -> None:
        """Those that were lost count, and those that were made up."""
        overlaps = box_overlaps(expected, found)
        kept = overlaps.max(1, initial=0)[self._are_sure(expected)]
        made_up = overlaps.max(0, initial=0)[self._are_sure(found)] < LEAST_OVERLAP
        self.tallies["boxes"].add(np.append(kept >= LEAST_OVERLAP, ~made_up[made_up]))
        self._overlaps += kept[kept >= LEAST_OVERLAP].tolist()
        for box, row in zip(expected, overlaps):
            if box.score >= self._threshold:
                has_partner = row.max(initial=0) >= LEAST_OVERLAP
                partner = _values(found[row.argmax()]) if has_partner else np.zeros(5)
                self.deviation.add(_values(box), partner)

    def _add_poses(
        self,
        expected: Sequence[Sequence[Keypoint]],
        found: Sequence[Sequence[Keypoint]],
        boxes: Sequence[Box] | None,
    ) -> None:
        for number, pose in enumerate(expected):
            if boxes and boxes[number].score < self._threshold:
                continue
            points = np.array([[(point.x, point.y) for point in one] for one in (pose, *found)])
            distances = np.linalg.norm(points[1:] - points[0], axis=-1).min(0, initial=np.inf)
            self.tallies["keypoints"].add(distances[self._are_sure(pose)] <= FARTHEST_KEYPOINT)

    def _add_mask(self, expected: np.ndarray, found: np.ndarray) -> None:
        """The background does not count, or a small subject could vanish unnoticed."""
        classes, counts = np.unique(expected, return_counts=True)
        background = classes[counts.argmax()]
        is_subject = (expected != background) | (found != background)
        self.tallies["pixels"].add((expected == found)[is_subject])

    def _are_sure(self, items: Sequence[Box] | Sequence[Keypoint]) -> np.ndarray:
        return np.array([item.score >= self._threshold for item in items], bool)


def _values(box: Box) -> np.ndarray:
    return np.array([box.score, box.left, box.top, box.right, box.bottom])
