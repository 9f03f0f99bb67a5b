"""Whether two runs found the same, which decides if an unknown pixel scale matters."""

import numpy as np
import pytest

from qrt.predict.agreement import Answer
from qrt.predict.decoders.base import Run
from qrt.predict.predictions import Box, Keypoint, Prediction


def boxes(*found):
    """Each is a class, and the left edge of a box that is 0.3 wide."""
    return Prediction(boxes=[Box(index, None, 0.9, x, 0, x + 0.3, 1) for index, x in found])


def pose(score, x):
    return Prediction(poses=[[Keypoint(0, None, score, x, 0.5)]])


def mask(marked_pixels):
    return Prediction(mask=(np.arange(100) < marked_pixels).reshape(10, 10))


CASES = {
    "no boxes": (boxes(), boxes(), True),
    "boxes in another order": (boxes((0, 0), (1, 0.6)), boxes((1, 0.65), (0, 0)), True),
    "a box that has moved": (boxes((0, 0)), boxes((0, 0.15)), False),
    "a box of another class": (boxes((0, 0)), boxes((1, 0)), False),
    "one more box": (boxes((0, 0)), boxes((0, 0), (0, 0.6)), False),
    "a near keypoint": (pose(0.9, 0.5), pose(0.6, 0.53), True),
    "a far keypoint": (pose(0.9, 0.5), pose(0.9, 0.6), False),
    "a keypoint that neither sees": (pose(0.1, 0), pose(0.2, 1), True),
    "a keypoint that one sees": (pose(0.9, 0.5), pose(0.1, 0.5), False),
    "nearly the same mask": (mask(50), mask(53), True),
    "another mask": (mask(50), mask(60), False),
}


@pytest.mark.parametrize("name", CASES)
def test_agreement(name):
    *predictions, agree = CASES[name]
    first, second = (Answer(Run([], []), [prediction]) for prediction in predictions)
    assert first.agrees_with(second) == second.agrees_with(first) == agree
