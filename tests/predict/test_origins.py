"""Classifiers whose graph shows how they take their pictures."""

import numpy as np
import pytest

from qrt.format import load
from qrt.format.metadata import Preprocessing
from qrt.format.writer.metadata import with_preprocessing
from qrt.predict.loaded import InputOptions, LoadedModel, ModelOptions
from tests.kit import GraphBuilder, constant, tensor


def classifier(shape=(1, 8, 8, 3), widths=(1280, 100, 4), bias=None, name=""):
    """Features, their mean, and two dense layers, of which the last has this bias."""
    graph, (features, hidden, classes) = GraphBuilder(), widths

    def dense(x, given, made, *biases):
        weights = constant(np.ones((made, given), "f4"))
        return graph.operator("FULLY_CONNECTED", [x, weights, *biases], [tensor((1, made))])

    x = dense(tensor(shape), 192, features)
    x = graph.operator("MEAN", [x, constant([0])], [tensor((1, features), name=name)])
    x = dense(x, features, hidden, constant(np.ones(hidden, "f4")))
    x = dense(x, hidden, classes, *[] if bias is None else [constant(np.full(classes, bias, "f4"))])
    return graph.model(graph.operator("SOFTMAX", [x], [tensor((1, classes))], beta=1.0))


def port(model, **options):
    return LoadedModel(model, ModelOptions(jit=False), InputOptions(**options)).ports[0]


@pytest.mark.parametrize(
    ("form", "fit"),
    [
        ({}, "crop"),
        ({"bias": 0}, "crop"),
        ({"bias": 1}, "stretch"),
        ({"widths": (1280, 128, 4)}, "stretch"),
        ({"widths": (8, 8, 1000), "name": "torchvision.models.resnet.ResNet;1"}, "crop"),
        ({"widths": (8, 8, 4), "name": "torchvision.models.resnet.ResNet;1"}, "stretch"),
        ({"widths": (8, 8, 1000), "shape": (1, 3, 8, 8)}, "crop"),
        ({"widths": (8, 8, 1000)}, "stretch"),
        ({"widths": (8, 8, 4), "shape": (1, 3, 8, 8)}, "stretch"),
    ],
)
def test_the_default_way_to_resize(form, fit):
    assert port(classifier(**form)).fit == fit
    assert port(classifier(**form), fit="letterbox").fit == "letterbox"


def test_teachable_machine_has_one_pixel_scale():
    assert [scale.span for scale in port(classifier()).scales] == [(-1, 1)]


def test_a_torchvision_model_that_was_tuned_on_stretched_pictures_keeps_them():
    model = load(classifier(widths=(8, 8, 1000), name="torchvision.models.resnet.ResNet;1"))
    tuned, _ = with_preprocessing(model, {0: Preprocessing((0,), (255,))})
    assert port(tuned).fit == "stretch"
