"""Which changes of a model's answers count."""

import numpy as np
import pytest

from qrt.optimize.quantizing.answers import Findings, Tally, tally_classes
from qrt.predict.predictions import Box, Keypoint, Prediction


def box(score=0.9, index=0, left=0.0):
    return Box(index, None, score, left, 0, left + 0.4, 0.4)


def agreement(name, expected, found):
    findings = Findings(threshold=0.3)
    findings.add(expected, found)
    return findings.tallies[name].agreement


@pytest.mark.parametrize(
    ("expected", "found", "share"),
    [
        ([box()], [box(left=0.05)], 1),
        ([box(0.31)], [box(0.29)], 1),
        ([box(0.29)], [], None),
        ([box()], [box(left=0.2)], 0),
        ([box()], [box(index=1)], 0),
        ([box(), box(left=0.5)], [box()], 0.5),
        ([box()], [box(), box(left=0.5)], 0.5),
    ],
)
def test_boxes(expected, found, share):
    assert agreement("boxes", Prediction(boxes=expected), Prediction(boxes=found)) == share


def test_only_sure_keypoints_count():
    def pose(*xs):
        points = [Keypoint(0, None, score, x, 0) for score, x in zip((0.9, 0.9, 0.1), xs)]
        return Prediction(poses=[points])

    assert agreement("keypoints", pose(0, 0, 0), pose(0.01, 0.5, 0.5)) == 0.5
    assert agreement("keypoints", pose(0, 0, 0), Prediction()) == 0


def test_a_background_does_not_hide_a_lost_subject():
    mask = np.pad(np.ones((2, 2), int), 20)
    assert agreement("pixels", Prediction(mask=mask), Prediction(mask=0 * mask)) == 0


def test_a_near_tie_is_no_clear_change():
    tally, scores = Tally(), np.float32([[9, 8.9, 0, 0]] * 3)
    tally_classes(tally, scores, np.eye(3, 4), least_lead=0)
    assert (tally.total, tally.same, tally.changed) == (3, 1, 1)
