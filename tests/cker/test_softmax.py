import functools

import numpy as np
import pytest

import qrt
from qrt.cker import SoftmaxParams, log_softmax, log_softmax_backward, softmax, softmax_backward
from tests.kit import assert_same, random_array
from tests.kit.gradients import numeric_gradient
from tests.kit.onednn import TRAINING, Primitive

both = pytest.mark.parametrize(
    ("forward", "backward"), [(softmax, softmax_backward), (log_softmax, log_softmax_backward)]
)
axes = pytest.mark.parametrize("axis", [0, 1, 2])
betas = pytest.mark.parametrize("beta", [1.0, 0.3, 0.0, 1e-12, -2.0, 1e9])


@both
@axes
def test_matches_onednn(forward, backward, axis):
    name, params = forward.__name__.replace("_", ""), SoftmaxParams(axis=axis)
    src, diff_dst = 3 * random_array((2, 3, 17, 5))
    dst, diff_src = np.empty_like(src), np.empty_like(src)
    primitive = Primitive(f"{name}_forward", TRAINING, src, axis)
    primitive.run(src=src, dst=dst)
    gradient = Primitive(f"{name}_backward", src, src, axis, forward=primitive)
    gradient.run(dst=dst, diff_dst=diff_dst, diff_src=diff_src)
    assert_same(forward(params, src), dst)
    assert_same(backward(params, dst, diff_dst), diff_src)


@both
@axes
@pytest.mark.parametrize("beta", [1.0, -0.7])
def test_backward_matches_finite_differences(forward, backward, axis, beta):
    params = SoftmaxParams(beta=beta, axis=axis - 3)
    src, diff_dst = random_array((2, 2, 3, 4), "float64")
    expected = numeric_gradient(functools.partial(forward, params), src, diff_dst)
    assert_same(backward(params, forward(params, src), diff_dst), expected, 1e-7)


@pytest.mark.parametrize("beta", [1.0, -1.0])
def test_large_logits_are_stable(beta):
    src, params = beta * np.float32([3e4, -3e4, 2e4]), SoftmaxParams(beta=beta)
    assert log_softmax(params, src).tolist() == [0, -6e4, -1e4]
    assert softmax(params, src).tolist() == [1, 0, 0]


def assert_rounds(function, x, beta, axis, scale, zero_point, method):
    """The quantized result is the real one, all but rounded to nearest."""
    real, limits = SoftmaxParams(beta=beta, axis=axis), np.iinfo(x.dtype)
    got = function(real.quantized(0.06, scale, zero_point, x.dtype, method), x)
    want = np.clip(function(real, 0.06 * x) / scale + zero_point, limits.min, limits.max)
    assert got.dtype == x.dtype
    assert np.abs(got - want).max() < 0.52


@axes
@betas
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("method", ["fixed_point", "table", "uint8_tables"])
def test_quantized_softmax(axis, beta, dtype, method):
    x = random_array((5, 12, 7), dtype)
    assert_rounds(softmax, x, beta, axis, 1 / 256, np.iinfo(dtype).min, method)


@axes
@pytest.mark.parametrize("beta", [1.0, 0.3, 0.0, 1e-12, -2.0, 50.0])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("method", ["fixed_point", "table"])
def test_quantized_log_softmax(axis, beta, dtype, method):
    x = random_array((5, 12, 7), dtype)
    assert_rounds(log_softmax, x, beta, axis, 1 / 16, np.iinfo(dtype).max, method)


@pytest.mark.parametrize("method", ["table", "uint8_tables"])
def test_tables_follow_any_output_quantization(method):
    assert_rounds(softmax, random_array((9, 4), "uint8"), 1.0, -1, 1 / 100, 20, method)


@pytest.mark.parametrize("length", [511, 512, 1001, 4096, 70_000])
def test_fixed_point_is_right_on_long_level_rows(length):
    """The reference aborts from 512 on, and its sum would overflow at 4096."""
    x = np.full(length, 7, np.uint8)
    assert_rounds(softmax, x, 1.0, 0, 1 / 256, 0, "fixed_point")
    assert_rounds(log_softmax, x, 1.0, 0, 1 / 16, 255, "fixed_point")


BYTE_TABLES = SoftmaxParams().quantized(0.1, 1 / 256, 0, "uint8", "uint8_tables")
HUNDREDTHS = SoftmaxParams().quantized(0.1, 0.01, 0, "int8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: softmax(SoftmaxParams(axis=2), np.ones((2, 3))), r"src has shape \(2, 3\)"),
        (lambda: softmax(SoftmaxParams(), np.ones(3, int)), "src must hold floats"),
        (lambda: softmax(BYTE_TABLES, np.ones(3)), "uint8 or int8"),
        (lambda: log_softmax(BYTE_TABLES, np.ones(3, "uint8")), "no uint8_tables"),
        (lambda: softmax_backward(SoftmaxParams(), np.ones(3), np.ones(2)), r"diff_dst.*\(3,\)"),
        (lambda: softmax(HUNDREDTHS, np.ones(3, "int8")), "1/256 and zero point -128.*table"),
        (lambda: log_softmax(HUNDREDTHS, np.ones(3, "int8")), "1/16 and zero point 127.*table"),
        (lambda: SoftmaxParams(beta=None), "beta must be a number"),
        (lambda: SoftmaxParams().quantized(0, 1, 0, "int8"), "positive"),
        (lambda: SoftmaxParams().quantized(1, 1, 0, "float32"), "dtype"),
        (lambda: SoftmaxParams().quantized(1, 1, 0, "int8", "guess"), "unknown method"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(qrt.Error, match=message):
        call()
