"""MoveNet: 17 keypoints for one person, or keypoints and a box for each of six."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.graph import Shape
from qrt.io.picture_layout import Normalization
from qrt.predict.decoders.base import Run
from qrt.predict.predictions import Prediction

NORMALIZATION = Normalization((0,), (1,), "MoveNet's convention")

_SINGLE = (1, 17, 3)  # (y, x, score) for each keypoint
_MULTIPLE = (6, 56)  # the same, and then top, left, bottom, right and the person's score


def has_shapes(shapes: Sequence[Shape]) -> bool:
    return len(shapes) == 1 and shapes[0][1:] in (_SINGLE, _MULTIPLE)


def decode(run: Run) -> list[Prediction] | None:
    if not (run.size or run.decoder) or not has_shapes([real.shape for real in run.outputs]):
        return None
    return [_people(run, sample) for sample in run.outputs[0]]


def _people(run: Run, sample: np.ndarray) -> Prediction:
    boxes = None
    if sample.shape == _MULTIPLE:
        sample = sample[np.argsort(-sample[:, -1], kind="stable")]
        sample = sample[sample[:, -1] >= run.threshold]
        corners = run.in_picture(sample[:, -5:-1].reshape(-1, 2, 2)[..., ::-1])
        boxes = [run.box(0, {0: "person"}, row[-1], each) for row, each in zip(sample, corners)]
        sample = sample[:, :-5].reshape(-1, *_SINGLE[1:])
    return Prediction(boxes=boxes, poses=[run.pose(x[:, [1, 0]], x[:, 2]) for x in sample])
