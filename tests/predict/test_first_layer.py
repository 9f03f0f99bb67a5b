"""What a model alone tells of the scale of its pictures."""

import numpy as np
import pytest

from qrt.io.pixel_scales import names_of
from qrt.predict.loaded import LoadedModel, ModelOptions
from tests.kit import GraphBuilder, constant, tensor

SHAPE = 1, 4, 4, 3
DIVIDED = "-1..1 and 0..1 and imagenet"
CONVOLUTION = {"stride_h": 1, "stride_w": 1, "padding": "VALID"}


def scales(graph, output):
    model = LoadedModel(graph.model(output), ModelOptions(jit=False))
    return names_of(model.ports[0].scales)


def convolution(graph, x, norm=1, bias=0, filters=8):
    """Its filters find edges, so their biases say nothing of the mean."""
    weights = np.random.default_rng(0).normal(size=(filters, 2, 2, 3))
    weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
    weights *= norm / np.sqrt(np.square(weights).sum(axis=(1, 2, 3), keepdims=True))
    operands = [x, constant(weights.astype("f4")), constant(np.full(filters, bias, "f4"))]
    return graph.operator("CONV_2D", operands, [tensor((1, 3, 3, filters))], **CONVOLUTION)


def calibrated(low, high, type="int8", shape=SHAPE):
    """As a converter quantizes a tensor in which it has seen these values."""
    if type == "int16":
        return tensor(shape, type, max(-low, high) / 32767, 0)
    step = (high - low) / 255
    return tensor(shape, type, step, np.iinfo(type).min + round(-low / step))


@pytest.mark.parametrize(
    ("quantized", "expected"),
    [
        (calibrated(0, 255), "0..255"),
        (calibrated(0, 245), "0..255"),
        (calibrated(0, 1, "uint8"), "0..1"),
        (calibrated(-1, 1), "-1..1"),
        (calibrated(-2.118, 2.64), "imagenet"),
        (calibrated(-2.04, 1.65), "imagenet"),
        (calibrated(-2.64, 2.64), "imagenet"),
        (calibrated(-123.68, 151.06), "caffe"),
        (calibrated(-128, 127), "--mean 128 --std 1"),
        (calibrated(-0.5, 0.5, "uint8"), "--mean 128 --std 255"),
        (calibrated(0, 0.75), "0..1 and --mean 0 --std 340"),
        (calibrated(0, 255, "int16"), "0..255"),
        (calibrated(0, 1, "int16"), "-1..1 and 0..1"),
    ],
)
@pytest.mark.parametrize("is_float", [False, True])
def test_a_range_names_the_scale_that_it_was_calibrated_on(quantized, expected, is_float):
    graph = GraphBuilder()
    x = graph.operator("QUANTIZE", [tensor(SHAPE)], [quantized]) if is_float else quantized
    real = graph.operator("DEQUANTIZE", [x], [tensor(SHAPE)])
    assert scales(graph, convolution(graph, real)) == expected


@pytest.mark.parametrize(
    ("norm", "bias", "filters", "expected"),
    [
        (0.02, 0.5, 8, "0..255"),
        (0.002, 0, 8, "0..255"),
        (1, 100, 8, "0..255"),
        (0.02, 0.5, 64, "0..255 and caffe"),
        (2, 1, 8, DIVIDED),
        (1, 0.5, 64, f"{DIVIDED} and caffe"),
        (0.5, 0.01, 8, f"{DIVIDED} and 0..255"),
    ],
)
def test_weights_tell_whether_pixels_are_divided(norm, bias, filters, expected):
    graph = GraphBuilder()
    assert scales(graph, convolution(graph, tensor(SHAPE), norm, bias, filters)) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("MUL", 1 / 255)], "0..255"),
        ([("DIV", 127.5), ("SUB", 1.0)], "0..255"),
        ([("SUB", 127.0), ("MUL", 1 / 128)], "0..255"),
        ([("SUB", [123.68, 116.78, 103.94])], "0..255"),
        ([("MUL", 2.0), ("ADD", -1.0)], "0..1"),
        ([("SUB", [0.485, 0.456, 0.406]), ("DIV", [0.229, 0.224, 0.225])], "0..1"),
        ([("MUL", 0.5), ("ADD", 0.5)], "-1..1"),
        ([("MUL", 1.0)], f"{DIVIDED} and 0..255"),
    ],
)
def test_rescaling_in_the_graph_shows_what_it_starts_from(steps, expected):
    graph, x = GraphBuilder(), tensor(SHAPE)
    for name, value in steps:
        x = graph.operator(name, [x, constant(value)], [tensor(SHAPE)])
    assert scales(graph, convolution(graph, x)) == expected


def test_channels_first_makes_imagenets_scale_the_likeliest():
    graph = GraphBuilder()
    operands = [tensor((1, 3, 4, 4)), constant([0, 2, 3, 1])]
    x = graph.operator("TRANSPOSE", operands, [tensor(SHAPE)])
    assert scales(graph, convolution(graph, x, 2, 1)) == "imagenet and -1..1 and 0..1"
