import numpy as np
import pytest

from qrt.predict.predictions import Class, Head, Predictor
from tests.kit import tensor

SCORES = np.array([[0.1, 0.7, 0.2]], np.float32)
LOGITS = np.array([[[[1, 0], [0, 1], [0, 1]], [[1, 0], [1, 0], [1, 0]]]], np.float32)
MASK = [[0, 1, 1], [0, 0, 0]]


def predict(*outputs, labels=(), picture=None):
    heads = [Head(tensor(array.shape, array.dtype), operator, 0) for operator, array in outputs]
    predictor = Predictor(heads, dict(enumerate(labels)), top=1, threshold=0.5)
    return predictor([array for _, array in outputs], picture)[0]


@pytest.mark.parametrize(
    ("outputs", "options", "label"),
    [
        ([("SOFTMAX", SCORES)], {}, None),
        ([("SOFTMAX", SCORES[0])], {}, None),
        ([("CONV_2D", SCORES.reshape(1, 1, 1, 3))], {"picture": (8, 8)}, None),
        ([("MEAN", np.ones((1, 9))), ("SOFTMAX", SCORES)], {}, None),
        ([("SOFTMAX", np.ones((1, 9))), ("LOGISTIC", SCORES)], {"labels": "abc"}, "b"),
    ],
)
def test_classifiers(outputs, options, label):
    (prediction,) = predict(*outputs, **options)
    assert prediction.classes == [Class(1, label, pytest.approx(0.7))]


@pytest.mark.parametrize(
    ("operator", "output", "picture"),
    [
        ("FULLY_CONNECTED", SCORES, None),  # an autoencoder
        ("SOFTMAX", np.ones((1, 4, 4)), None),  # attention
        ("CONCATENATION", np.ones((1, 1, 17, 3)), (8, 8)),  # key points
        ("CONV_2D", np.ones((1, 8, 8, 3)), (8, 8)),  # another picture
        ("SOFTMAX", np.ones((0, 3)), None),
    ],
)
def test_other_outputs_are_left_as_numbers(operator, output, picture):
    assert predict((operator, output), picture=picture) == []


@pytest.mark.parametrize(
    "output",
    [
        ("ARG_MAX", LOGITS.argmax(-1)),
        ("RESIZE_BILINEAR", LOGITS),
        ("RESIZE_BILINEAR", LOGITS.transpose(0, 3, 1, 2)),
        ("LOGISTIC", LOGITS[..., 1:]),
    ],
)
def test_masks(output):
    (prediction,) = predict(output, picture=(2, 3))
    assert prediction.mask.tolist() == MASK
    assert prediction.segments == [Class(0, None, 4 / 6), Class(1, None, 2 / 6)]
