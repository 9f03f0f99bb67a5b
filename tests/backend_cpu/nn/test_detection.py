import numpy as np
import pytest

import qrt
from tests.kit import (
    assert_matches_peer,
    assert_same,
    constant,
    litert_only,
    one_operator,
    random_array,
    random_inputs,
    run_peer,
    tensor,
)

OPTIONS = {
    "max_detections": 20,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "num_classes": 5,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def suppression(count, limit, *settings):
    inputs = [tensor((count, 4)), tensor((count,)), constant(limit), *map(constant, settings)]
    indices = tensor((), "int32")
    if len(settings) == 2:
        return one_operator("NON_MAX_SUPPRESSION_V4", inputs, [indices, indices])
    return one_operator("NON_MAX_SUPPRESSION_V5", inputs, [indices, tensor(()), indices])


def detector(type, count, columns=6, **options):
    anchors = np.random.default_rng(0).integers(30, 256, (count, 4), np.uint8)
    inputs = [
        tensor((1, count, 5)),
        tensor((1, count, columns)),
        constant(anchors / np.float32(256)),
    ]
    if type == "uint8":
        inputs = [
            tensor((1, count, 5), type, 0.02, 128),
            tensor((1, count, columns), type, 1 / 256),
            constant(anchors, 1 / 256),
        ]
    return one_operator(
        "TFLite_Detection_PostProcess", inputs, [tensor(())] * 4, **OPTIONS | options
    )


def assert_detects_like_peer(model, *inputs):
    """The peer leaves the rows past the last detection as it found them."""
    inputs = inputs or random_inputs(model)
    *got, count = qrt.Executor(model).run(*inputs)
    *expected, expected_count = run_peer(model, *inputs)
    assert_same(count, expected_count)
    rows = np.count_nonzero(got[0].any(-1))
    assert rows >= count[0]
    for mine, theirs in zip(got, expected):
        theirs[:, rows:] = 0
        assert_same(mine, theirs)


@pytest.mark.parametrize("settings", [(0.3, -9.0), (0.0, 0.0), (0.5, 0.2, 0.0), (0.9, 0.1, 0.3)])
@pytest.mark.parametrize(("count", "limit"), [(1, 0), (5, 9), (200, 30)])
@pytest.mark.parametrize("tied", [False, True])
def test_non_max_suppression(settings, count, limit, tied):
    boxes, scores = random_array((count, 4)), random_array((count,), seed=1)
    assert_matches_peer(
        suppression(count, limit, *settings), boxes, scores.round() if tied else scores
    )


def test_a_box_without_area_is_chosen_once():
    """The peers choose it over and over."""
    boxes, scores = np.float32([[0, 0, 1, 1], [0, 0, 0, 1]]), np.float32([0.5, 0.9])
    indices, count = qrt.Executor(suppression(2, 3, 0.5, 0.0)).run(boxes, scores)
    assert (indices.tolist(), count) == ([1, 0, 0], 2)


@pytest.mark.parametrize("type", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("count", "columns", "options"),
    [
        (10, 5, {}),
        (10, 6, {"nms_score_threshold": 99.0}),
        (300, 6, {"max_classes_per_detection": 3}),
        (300, 41, {"num_classes": 40}),
        (3000, 6, {"nms_score_threshold": -20.0, "max_detections": 100}),
        (3000, 6, {"nms_iou_threshold": 0.01, "max_detections": 100}),
    ],
)
def test_detection(type, count, columns, options):
    assert_detects_like_peer(detector(type, count, columns, **options))


def test_detection_with_many_ties():
    model = detector("uint8", 2000, max_classes_per_detection=4)
    encodings, scores = random_inputs(model)
    assert_detects_like_peer(model, encodings, scores & 0xC0)


# tflite-runtime 2.14 orders tied scores of different classes in another way.
@pytest.mark.parametrize("type", ["float32", pytest.param("uint8", marks=litert_only)])
@pytest.mark.parametrize("options", [{}, {"detections_per_class": 3}])
def test_detection_by_class(type, options):
    assert_detects_like_peer(detector(type, 700, use_regular_nms=True, **options))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (suppression(3, -1, 0.5, 0.0), "negative size"),
        (suppression(3, 2, 0.5, 0.0, -1.0), "sigma"),
        (detector("uint8", 3, num_classes=2), "not those of 2 classes"),
        (detector("uint8", 3, max_detections="all"), "max_detections must be a number"),
        (detector("uint8", 3, nms_iou_threshold=0.0), "nms_iou_threshold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, message):
    with pytest.raises(qrt.Error, match=message):
        qrt.Executor(model).run(*random_inputs(model))
