"""The products' arithmetic, on inputs where the last bit of a multiplier or a sum shows."""

import numpy as np
import pytest

from tests.kit import assert_matches_peer, constant, one_operator, random_array, tensor
from tests.kit.products import KINDS, assert_refused

X_SCALE, WEIGHT_SCALE = np.float32(0.0163696), np.float32(0.0126979)
PRODUCT = float(X_SCALE) * float(WEIGHT_SCALE)


@pytest.mark.parametrize("type", ["uint8", "int8"])
@pytest.mark.parametrize(
    "name", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"]
)
def test_the_step_falls_at_the_same_sum(name, type):
    """The bias sweeps across a rounding threshold, which a float32 product of scales moves."""
    output_scale = np.float32(PRODUCT * 1e7)
    sums = (100.5 * float(output_scale) / PRODUCT + np.arange(-96, 96)).astype(np.int32)
    count = len(sums)
    shape, options = (count, 1, 1, 1), {"stride_h": 1, "stride_w": 1}
    if name == "DEPTHWISE_CONV_2D":
        shape, options["depth_multiplier"] = shape[::-1], count
    elif name == "FULLY_CONNECTED":
        shape, options = shape[:2], {}
    x, weights = tensor((1, 1, 1, 1), type, X_SCALE), constant(np.zeros(shape, type), WEIGHT_SCALE)
    inputs = [constant([1, 1, 1, count]), weights, x] if name == "TRANSPOSE_CONV" else [x, weights]
    inputs.append(constant(sums, PRODUCT))
    assert_matches_peer(one_operator(name, inputs, [tensor((), type, output_scale)], **options))


@pytest.mark.parametrize("scale", [0.25, 1, 4, 16])
def test_ties(scale):
    x = np.arange(-128, 128, dtype=np.int8).reshape(-1, 1)
    inputs = [tensor(x.shape, "int8", 1), constant(np.int8([[1], [-3]]), 1), None]
    assert_matches_peer(one_operator("FULLY_CONNECTED", inputs, [tensor((), "int8", scale)]), x)


@pytest.mark.parametrize("depth", [258, 259, 3001])
def test_sums_past_float32_are_exact(depth):
    """The bias cancels all of a huge sum but its last bits."""
    x = np.full((1, depth), 255, np.uint8)
    bias = constant(np.int32([7 - depth * 255 * 255]), 1)
    inputs = [tensor(x.shape, "uint8", 1), constant(x, 1), bias]
    assert_matches_peer(one_operator("FULLY_CONNECTED", inputs, [tensor((), "uint8", 1)]), x)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_inputs_round_like_the_peer(asymmetric):
    """Values on a grid make many ties, and an identity matrix shows each quantized value."""
    x = np.round(random_array((500, 16)) * 8) / 8
    x[0], x[1], x[2], x[3:100] = 0, abs(x[1]) + 1, -abs(x[2]) - 1, (x[3:100] * 0.7).clip(-0.3, 0.3)
    inputs = [tensor(x.shape), constant(np.eye(16, dtype=np.int8), 1), None]
    options = {"asymmetric_quantize_inputs": asymmetric}
    assert_matches_peer(one_operator("FULLY_CONNECTED", inputs, [tensor(())], **options), x)


ONES = np.ones((2, 4), np.int8)


@pytest.mark.parametrize(
    ("position", "replacement", "message"),
    [
        (0, tensor((1, 4), "int8"), "one scale and zero point"),
        (1, constant(ONES), "need a scale"),
        (1, constant(ONES.astype(np.float32)), "int8 input with float32 weights"),
        (1, constant(ONES, [1, 2, 3, 4], axis=1), "1 or 2 scales"),
        (1, constant(ONES, [1, 2], [0, 1]), "share one zero point"),
        (2, constant([1, 2, 3], 1), "must have 2 values"),
        (2, constant([1.0, 2.0]), "float32 bias"),
        (3, tensor((), "uint8", 1), "uint8 output"),
    ],
)
def test_refusals(position, replacement, message):
    tensors = list(KINDS["int8"].operands((1, 4), (2, 4)))
    tensors[position] = replacement
    assert_refused(one_operator("FULLY_CONNECTED", tensors[:3], tensors[3:]), message)
