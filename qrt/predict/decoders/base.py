"""What a decoder is given, and the steps that decoders share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qrt.format.ultralytics import Export
from qrt.io.picture_layout import Placement
from qrt.predict.heads import Head
from qrt.predict.predictions import Box, ClassNames, Keypoint, Labels

DEFAULT_TOP = 5
DEFAULT_THRESHOLD = 0.3
SCORERS = ("SOFTMAX", "LOG_SOFTMAX", "LOGISTIC")

COCO_KEYPOINTS = (
    "nose",
    *(
        f"{side} {part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)


@dataclass(frozen=True)
class Run:
    heads: Sequence[Head]
    outputs: Sequence[np.ndarray]  # real values
    size: tuple[int, int] | None = None  # the height and width of the input, if it is a picture
    channels_first: bool = False  # of that input
    placement: Placement | None = None  # of the picture file, if one was given
    export: Export | None = None
    is_fomo: bool = False  # by its graph
    decoder: str | None = None  # the one that the user chose
    top: int | None = None
    threshold: float = DEFAULT_THRESHOLD
    warnings: list[str] = field(default_factory=list)

    def numeric(self) -> list[tuple[Head, np.ndarray]]:
        pairs = zip(self.heads, self.outputs)
        return [(head, real) for head, real in pairs if real.size and real.dtype.kind in "iuf"]

    def in_picture(self, points: np.ndarray) -> np.ndarray:
        return self.placement.to_picture(points) if self.placement else points

    def box(self, index: int, labels: Labels, score: float, corners: np.ndarray) -> Box:
        """`corners` is [(left, top), (right, bottom)], in fractions of the picture."""
        pixels = None
        if self.placement:
            pixels = tuple(np.round(corners * np.array(self.placement.picture), 1).ravel().tolist())
        left, top, right, bottom = corners.ravel().tolist()
        return Box(index, labels.get(index), float(score), left, top, right, bottom, pixels)

    def pose(self, points: np.ndarray, scores: np.ndarray) -> list[Keypoint]:
        """`points` is [keypoints, (x, y)], in fractions of the input."""
        names = dict(enumerate(COCO_KEYPOINTS)) if len(points) == len(COCO_KEYPOINTS) else {}
        found = enumerate(zip(self.in_picture(points).tolist(), scores.tolist()))
        return [Keypoint(at, names.get(at), score, x, y) for at, ((x, y), score) in found]


def class_names(labels: Labels, count: int | None) -> ClassNames | None:
    return tuple(map(labels.get, range(count))) if count else None
