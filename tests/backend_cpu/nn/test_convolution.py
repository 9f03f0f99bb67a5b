import struct
from dataclasses import replace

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
from tests.kit.products import KINDS, assert_refused, kinds

FLOAT = KINDS["float"]
COMMON = "float uint8 int8 int8-per-channel int16 "


def geometry(padding="SAME", stride=(1, 1), dilation=None, activation="NONE"):
    axes = "dhw"[-len(stride) :]
    options = {f"stride_{axis}": step for axis, step in zip(axes, stride)}
    options |= {f"dilation_{axis}_factor": gap for axis, gap in zip(axes, dilation or ())}
    return {"padding": padding, "fused_activation_function": activation, **options}


def conv(kind, x_shape, weights_shape, **options):
    *inputs, y = kind.operands(x_shape, weights_shape)
    return one_operator("CONV_2D", inputs, [y], **geometry(**options), **kind.options())


def depthwise(kind, x_shape, weights_shape, **options):
    *inputs, y = kind.operands(x_shape, weights_shape, -1)
    options = geometry(**options) | {"depth_multiplier": weights_shape[3] // x_shape[3]}
    return one_operator("DEPTHWISE_CONV_2D", filter(None, inputs), [y], **options)


def transposed(kind, x_shape, weights_shape, shape, **options):
    x, weights, bias, y = kind.operands(x_shape, weights_shape)
    inputs = filter(None, [constant(shape), weights, x, bias])
    return one_operator("TRANSPOSE_CONV", inputs, [y], **geometry(**options), **kind.options())


@kinds(COMMON + "int16-bias32 hybrid-per-channel", "int8-int4 int16-int4 hybrid-int4")
def test_conv(kind):
    assert_matches_peer(conv(kind, (2, 7, 8, 5), (6, 3, 2, 5), stride=(2, 1), activation="RELU"))
    assert_matches_peer(conv(kind, (1, 9, 9, 6), (4, 2, 3, 3), padding="VALID", dilation=(3, 2)))


@kinds("float int8-per-channel")
@pytest.mark.parametrize(
    ("x", "weights", "options"),
    [
        ((1, 5, 4, 17), (9, 1, 1, 17), {"activation": "RELU6"}),
        ((1, 5, 4, 3), (2, 1, 1, 3), {"stride": (2, 3)}),
        ((1, 2, 1, 3), (2, 7, 5, 3), {}),
        ((1, 4, 4, 100), (3, 3, 3, 100), {"stride": (2, 2)}),
        ((2, 1, 400, 1), (3, 1, 300, 1), {"padding": "VALID", "stride": (1, 7)}),
        ((1, 3, 3, 2), (2, 2, 2, 2), {"dilation": (9, 9), "activation": "RELU_N1_TO_1"}),
    ],
    ids=["pointwise", "skips", "large-window", "deep", "long", "only-padding"],
)
def test_conv_geometry(kind, x, weights, options):
    assert_matches_peer(conv(kind, x, weights, **options))


@pytest.mark.parametrize("copies", [1, pytest.param(3, marks=litert_only)])
def test_hybrid_conv_with_one_scale_quantizes_symmetrically(copies):
    x, weights, bias, y = KINDS["hybrid"].operands((2, 5, 5, 4), (3, 3, 3, 4))
    weights = constant(weights.data, [weights.quantization.scale] * copies)
    assert_matches_peer(one_operator("CONV_2D", [x, weights, bias], [y], **geometry()))


@kinds("float uint8 int8-per-channel")
def test_conv_with_weights_given_at_run_time(kind):
    x, weights, bias, y = kind.operands((1, 5, 5, 4), (3, 3, 3, 4))
    model = one_operator("CONV_2D", [x, replace(weights, data=None), bias], [y], **geometry())
    assert_matches_peer(model)


@kinds(COMMON + "int16-no-bias hybrid-per-channel", "int8-int4")
def test_depthwise(kind):
    assert_matches_peer(depthwise(kind, (2, 7, 8, 5), (1, 3, 3, 5), stride=(2, 2)))
    assert_matches_peer(
        depthwise(
            kind, (1, 9, 7, 2), (1, 2, 3, 6), padding="VALID", dilation=(2, 2), activation="RELU6"
        )
    )


@kinds(COMMON + "int16-bias32 int16-no-bias", "hybrid-per-channel")
def test_transpose_conv(kind):
    assert_matches_peer(transposed(kind, (2, 4, 3, 5), (3, 3, 4, 5), (2, 7, 6, 3), stride=(2, 2)))
    assert_matches_peer(
        transposed(
            kind,
            (1, 3, 3, 9),
            (4, 2, 3, 9),
            (1, 10, 5, 4),
            padding="VALID",
            stride=(3, 1),
            activation="RELU",
        )
    )


def test_transpose_conv_with_its_shape_given_at_run_time():
    x, weights, bias, y = FLOAT.operands((1, 2, 2, 3), (2, 3, 3, 3))
    inputs = [tensor((4,), "int32"), weights, x, bias]
    model = one_operator("TRANSPOSE_CONV", inputs, [y], **geometry(stride=(2, 2)))
    assert_matches_peer(model, np.int32([1, 3, 4, 2]), random_array(x.shape))


@pytest.mark.parametrize(
    ("padding", "size", "shape"),
    [("SAME", 2, (1, 8, 12, 3)), ("SAME", 3, (1, 8, 12, 3)), ("VALID", 3, (1, 9, 13, 3))],
)
def test_mediapipe_transpose_conv_equals_the_builtin(padding, size, shape):
    x, weights, bias, y = FLOAT.operands((1, 4, 6, 5), (3, size, size, 5))
    options = struct.pack("<3i", 1 if padding == "SAME" else 2, 2, 2)
    model = one_operator(
        "Convolution2DTransposeBias", [x, weights, bias], [y], custom_options=options
    )
    builtin = transposed(FLOAT, x.shape, weights.shape, shape, padding=padding, stride=(2, 2))
    inputs = random_inputs(model)
    assert_same(qrt.Executor(model).run(*inputs)[0], run_peer(builtin, *inputs)[0])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_conv_3d(padding):
    *inputs, y = FLOAT.operands((2, 5, 6, 7, 3), (2, 3, 2, 3, 4), -1)
    options = geometry(padding, (2, 1, 3), (1, 2, 2), "RELU")
    assert_matches_peer(one_operator("CONV_3D", inputs, [y], **options))


@pytest.mark.parametrize(
    ("padding", "shape"), [("SAME", (2, 6, 2, 11, 4)), ("VALID", (2, 6, 6, 12, 4))]
)
def test_conv_3d_transpose(padding, shape):
    x, weights, bias, y = FLOAT.operands((2, 3, 2, 4, 3), (2, 3, 2, 4, 3), 3)
    options = geometry(padding, (2, 1, 3), (1, 2, 2), "RELU6")
    inputs = [constant(shape), weights, x, bias]
    assert_matches_peer(one_operator("CONV_3D_TRANSPOSE", inputs, [y], **options))


@litert_only
@kinds("float int8 hybrid-per-channel")
def test_empty_batch(kind):
    assert_matches_peer(conv(kind, (0, 4, 4, 2), (3, 3, 3, 2)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: conv(FLOAT, (1, 4, 4, 5), (2, 1, 1, 3)), "do not fit an input of 5 channels"),
        (lambda: conv(FLOAT, (1, 4, 4, 6), (3, 1, 1, 3)), "3 filters"),
        (lambda: conv(FLOAT, (4, 4, 3), (2, 1, 1, 3)), "rank 4"),
        (lambda: conv(FLOAT, (1, 4, 4, 3), (2, 1, 1, 3), stride=(0, 1)), "strides"),
        (lambda: conv(FLOAT, (1, 4, 4, 3), (2, 1, 1, 3), dilation=(1, -1)), "dilations"),
        (lambda: conv(FLOAT, (1, 2, 2, 1), (2, 5, 5, 1), padding="VALID"), "too large"),
        (lambda: conv(FLOAT, (1, 2, 2, 1), (2, 5, 5, 1), dilation=(2**30, 1)), "too large"),
        (lambda: conv(KINDS["uint8-to-int16"], (1, 2, 2, 3), (2, 1, 1, 3)), "gives int16"),
        (lambda: depthwise(FLOAT, (1, 4, 4, 3), (2, 1, 1, 3)), r"\[1, height"),
        (lambda: transposed(FLOAT, (1, 2, 2, 3), (2, 1, 1, 3), (1, 9, 2, 2)), "input of size"),
        (lambda: transposed(FLOAT, (1, 2, 2, 3), (2, 1, 1, 3), (1, 2, 2, 5)), "2 channels"),
        (lambda: transposed(FLOAT, (1, 2, 2, 4), (2, 1, 1, 3), (1, 2, 2, 2)), "4 channels"),
    ],
)
def test_refusals(build, message):
    assert_refused(build(), message)


@pytest.mark.parametrize("scale", [3.587e-43, 1e-25])
def test_int16_convolution_to_a_dead_output(scale):
    weights = constant(random_array((4, 1, 1, 3), "int8").clip(-127), [0.01, 0.02, 0.03, 0.04])
    bias = constant(np.int64([0, 5, -7, 900]), np.float32([0.01, 0.02, 0.03, 0.04]) * 1e-4)
    inputs, output = (
        [tensor((1, 5, 5, 3), "int16", 1e-4), weights, bias],
        tensor((), "int16", scale),
    )
    assert_matches_peer(one_operator("CONV_2D", inputs, [output], stride_h=1, stride_w=1))
