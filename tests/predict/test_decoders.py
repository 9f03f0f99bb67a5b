from dataclasses import replace

import numpy as np
import pytest

from qrt import InputError
from qrt.format.ultralytics import Export
from qrt.io.images import Placement
from qrt.predict.decoders import decode
from qrt.predict.decoders.base import Run
from qrt.predict.heads import Head
from qrt.predict.predictions import Class, Keypoint
from tests.kit import tensor

SCORES = np.array([[0.1, 0.7, 0.2]], np.float32)
LOGITS = np.array([[[[1, 0], [0, 1], [0, 1]], [[1, 0], [1, 0], [1, 0]]]], np.float32)
MASK = [[0, 1, 1], [0, 0, 0]]


def predict(*outputs, labels=(), **options):
    labels = dict(enumerate(labels))
    heads = [Head(tensor(x.shape, x.dtype), operator, labels=labels) for operator, x in outputs]
    return decode(Run(heads, [x for _, x in outputs], **options))


@pytest.mark.parametrize(
    ("outputs", "options", "label"),
    [
        ([("SOFTMAX", SCORES)], {}, None),
        ([("SOFTMAX", SCORES[0])], {}, None),
        ([("CONV_2D", SCORES.reshape(1, 1, 1, 3))], {"size": (8, 8)}, None),
        ([("MEAN", np.ones((1, 9))), ("SOFTMAX", SCORES)], {}, None),
        ([("SOFTMAX", np.ones((1, 9))), ("LOGISTIC", SCORES)], {"labels": "abc"}, "b"),
        ([("FULLY_CONNECTED", SCORES)], {"top": 2}, None),
        ([("MEAN", np.ones((1, 9))), ("LOGISTIC", SCORES)], {"top": 2}, None),
        ([("FULLY_CONNECTED", SCORES)], {"decoder": "classes"}, None),
    ],
)
def test_classifiers(outputs, options, label):
    (prediction,) = predict(*outputs, **options)
    assert prediction.classes[0] == Class(1, label, pytest.approx(0.7))


@pytest.mark.parametrize(
    ("operator", "output", "size"),
    [
        ("FULLY_CONNECTED", SCORES, None),  # an autoencoder
        ("SOFTMAX", np.ones((1, 4, 4)), None),  # attention
        ("CONV_2D", np.ones((1, 8, 8, 3)), (8, 8)),  # another picture
        ("ADD", np.ones((1, 50, 64)), (32, 32)),  # a transformer's tokens
        ("SOFTMAX", np.ones((0, 3)), None),
    ],
)
def test_other_outputs_are_left_as_numbers(operator, output, size):
    assert predict((operator, output), size=size) == []


def test_a_decoder_that_does_not_fit_says_so():
    with pytest.raises(InputError, match=r"--decoder yolo cannot read outputs of shape \[1, 3\]"):
        predict(("SOFTMAX", SCORES), decoder="yolo", size=(8, 8))


@pytest.mark.parametrize(
    ("output", "labels", "names"),
    [
        (("ARG_MAX", LOGITS.argmax(-1)), "", [None, None]),
        (("RESIZE_BILINEAR", LOGITS), "ab", ["a", "b"]),
        (("RESIZE_BILINEAR", LOGITS.transpose(0, 3, 1, 2)), "", [None, None]),
        (("LOGISTIC", LOGITS[..., 1:]), "", [None, None]),
        (("LOGISTIC", LOGITS[..., 1:]), "b", [None, "b"]),
        (("LOGISTIC", LOGITS[..., 1:]), "ab", ["a", "b"]),
        (("CONV_2D", 4.2 * LOGITS[..., 1:] - 4), "b", [None, "b"]),
    ],
)
def test_masks(output, labels, names):
    (prediction,) = predict(output, labels=labels, size=(2, 3))
    assert prediction.mask.tolist() == MASK
    assert prediction.segments == [Class(0, names[0], 4 / 6), Class(1, names[1], 2 / 6)]


def test_a_mask_leaves_out_a_letterboxs_bars():
    placement = Placement((20, 20), left=1 / 3, width=2 / 3)
    (prediction,) = predict(("ARG_MAX", LOGITS.argmax(-1)), size=(2, 3), placement=placement)
    assert prediction.mask.tolist() == [[1, 1], [0, 0]]


def test_movenet():
    single = np.zeros((1, 1, 17, 3))
    single[0, 0, 6] = 0.25, 0.5, 0.9
    people = np.zeros((1, 6, 56))
    people[0, 3] = *single.flat, 0.1, 0.2, 0.3, 0.4, 0.8
    for output in (single, people):
        (prediction,) = predict(("ADD", output), size=(8, 8))
        (pose,) = prediction.poses
        assert pose[6] == Keypoint(6, "right shoulder", 0.9, x=0.5, y=0.25)
    (box,) = prediction.boxes
    assert (box.score, box.left, box.top, box.right, box.bottom) == (0.8, 0.2, 0.1, 0.4, 0.3)


# A 200x100 picture in a 32x32 input, which has 21 anchors.
YOLO = {"size": (32, 32), "placement": Placement((200, 100), 0, 0.25, 1, 0.5), "labels": "ab"}
CANDIDATES = np.zeros((21, 6))
CANDIDATES[:5] = [
    [0.26, 0.5, 0.25, 0.25, 0.8, 0],  # suppressed by the next
    [0.25, 0.5, 0.25, 0.25, 0.9, 0.1],
    [0.25, 0.5, 0.25, 0.25, 0, 0.7],  # in the same place, but of another class
    [0.95, 0.3, 0.2, 0.2, 0.6, 0],  # over the picture's edge
    [0.6, 0.6, 0.1, 0.1, 0.2, 0],  # too weak
]
DETECTIONS = np.zeros((300, 6))
DETECTIONS[:3] = [
    [0.125, 0.375, 0.375, 0.625, 0.7, 0.996],  # a quantized class number
    [0.125, 0.375, 0.375, 0.625, 0.9, 0],
    [0.85, 0.2, 1.05, 0.4, 0.6, 0],
]
WITH_OBJECTNESS = np.zeros((63, 7))
WITH_OBJECTNESS[:21] = np.insert(CANDIDATES * [1, 1, 1, 1, 2, 2], 4, 0.5, axis=1)
PIXELS = [32, 32, 32, 32, 1, 1]
BOXES = [("a", 0.9, 25, 25, 75, 75), ("b", 0.7, 25, 25, 75, 75), ("a", 0.6, 170, 0, 200, 30)]


def boxes_of(prediction):
    return [(box.label, round(box.score, 3), *box.pixels) for box in prediction.boxes]


@pytest.mark.parametrize(
    "output",
    [CANDIDATES.T, (CANDIDATES * PIXELS).T, WITH_OBJECTNESS, DETECTIONS, DETECTIONS * PIXELS],
    ids=["raw", "raw in pixels", "objectness", "suppressed", "suppressed in pixels"],
)
def test_each_yolo_head_gives_boxes_in_the_picture(output):
    (prediction,) = predict(("CONCATENATION", output[None]), **YOLO)
    assert boxes_of(prediction) == BOXES


def test_a_transposed_head_of_two_classes_is_not_taken_for_detections():
    (prediction,) = predict(("TRANSPOSE", CANDIDATES[None]), export=Export({}), **YOLO)
    assert boxes_of(prediction) == BOXES


def test_yolo_poses_follow_their_boxes():
    output = np.hstack([CANDIDATES, np.zeros((21, 6))])
    output[1, 6:] = 0.5, 0.25, 0.8, 0.25, 0.75, 0.4
    export = Export({}, "pose", (2, 3))
    (prediction,) = predict(("CONCATENATION", output.T[None]), export=export, **YOLO)
    assert boxes_of(prediction) == BOXES
    assert [(point.x, point.y) for point in prediction.poses[0]] == [(0.5, 0), (0.25, 1)]
    rotated = replace(export, task="obb")
    assert predict(("CONCATENATION", output.T[None]), export=rotated, **YOLO) == []


def test_a_yolov5_head_with_a_fourth_grid_is_known_by_its_labels():
    output = np.vstack([WITH_OBJECTNESS, np.zeros((3, 7))])
    (prediction,) = predict(("CONCATENATION", output[None]), export=Export({}), **YOLO)
    assert boxes_of(prediction) == BOXES
