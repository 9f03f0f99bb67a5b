"""Non-maximum suppression and detection post-processing."""

import numpy as np
import pytest

from tests.backend_cpu.nn.test_detection import detector, suppression
from tests.compiler.harness import assert_native
from tests.kit import random_inputs

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize("sigma", [(), (0.0,), (0.4,)], ids=["V4", "V5", "soft"])
@pytest.mark.parametrize(("count", "limit"), [(1, 3), (200, 17), (70, 90)])
def test_suppression_with_tied_scores_and_odd_boxes(count, limit, sigma):
    rng = np.random.default_rng(count)
    boxes = rng.random((count, 4), np.float32)  # Most have their corners the wrong way round.
    scores = rng.integers(2, 12, count).astype(np.float32) / 10
    boxes[5::11, 1], boxes[7::13, 2], boxes[9::17], scores[3::19] = np.nan, np.inf, 0.5, np.nan
    assert_native(suppression(count, limit, 0.35, 0.25, *sigma), boxes, scores, tolerance=0)


@pytest.mark.parametrize("type", ["float32", "uint8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_classes_per_detection": 3, "max_detections": 9},
        {"use_regular_nms": True, "detections_per_class": 4, "max_detections": 17},
        {"use_regular_nms": True, "max_detections": 400, "nms_score_threshold": 0.8},
        {"nms_score_threshold": 2.0},
    ],
    ids=["fast", "three classes", "by class", "fewer than asked", "none"],
)
def test_postprocess_with_tied_scores(type, options):
    model = detector(type, 150, **options)
    encodings, scores = random_inputs(model)
    if type == "float32":
        scores = np.round(scores * 2) / 8
        scores[0, ::7, 2] = np.nan
    else:
        scores = scores & 0xF0
    assert_native(model, encodings, scores, tolerance=0)
