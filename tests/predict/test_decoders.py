import numpy as np
import pytest

from qrt import InputError
from qrt.format import load
from qrt.io.picture_layout import Placement
from qrt.predict.decoders import decode
from qrt.predict.decoders.base import Run
from qrt.predict.heads import SSD_OPERATOR, Head, producer
from qrt.predict.predictions import Class, Keypoint
from tests.kit import GraphBuilder, constant, tensor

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


@pytest.mark.parametrize(
    ("operator", "score", "labels", "expected"),
    [
        ("LOGISTIC", 0.2, "ab", [("a", 0.8), ("b", 0.2)]),
        ("FULLY_CONNECTED", np.log(1.5), "ab", [("b", 0.6), ("a", 0.4)]),
        ("LOGISTIC", 0.2, "b", [("b", 0.2)]),
    ],
)
def test_one_score(operator, score, labels, expected):
    (prediction,) = predict((operator, np.array([[score]])), labels=labels)
    assert [(x.label, round(x.score, 6)) for x in prediction.classes] == expected


@pytest.mark.parametrize("labels", ["abcd", "a"])
@pytest.mark.parametrize("output", [("SOFTMAX", SCORES), ("RESIZE_BILINEAR", LOGITS)])
def test_labels_of_another_count_are_refused(output, labels):
    with pytest.raises(InputError, match=f"has {len(labels)} names"):
        predict(output, labels=labels, size=(2, 3))


def test_a_mask_of_classes_is_held_to_the_scores_that_it_chose_from():
    builder = GraphBuilder()
    scores, axis = builder.input(tensor(LOGITS.shape)), constant(np.int32(3))
    mask = builder.operator("ARG_MAX", [scores, axis], [tensor((1, 2, 3), "int32")])
    graph = load(builder.model(mask)).graphs[0]
    head = Head(graph.tensors[graph.outputs[0]], *producer(graph, graph.outputs[0]), {0: "a"})
    with pytest.raises(InputError, match="has 2 classes"):
        decode(Run([head], [LOGITS.argmax(-1)], size=(2, 3)))


def ssd_label(labels):
    outputs = [np.ones((1, 1, 4)), np.ones((1, 1)), np.ones((1, 1)), np.ones(1)]
    heads = [Head(tensor(x.shape), SSD_OPERATOR, at, 2, labels) for at, x in enumerate(outputs)]
    return decode(Run(heads, outputs))[0].boxes[0].label


def test_a_label_map_may_keep_class_0_for_the_background():
    for labels in {0: "a", 1: "b"}, {1: "a", 2: "b"}, {0: "???", 1: "a", 2: "b"}:
        assert ssd_label(labels) == "b"
    for labels in {0: "a", 1: "b", 2: "c"}, {0: "b"}:
        with pytest.raises(InputError, match="has 2 classes"):
            ssd_label(labels)
