import platform
from dataclasses import replace

import pytest

import qrt
from tests.kit import assert_matches_peer, constant, one_operator, random_array, tensor
from tests.kit.products import KINDS, assert_refused

X = tensor((1, 4, 4, 3), "int8", 0.37)
WINDOW = {"padding": "SAME", "stride_w": 1, "stride_h": 1}
x86_only = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86's shifts")


def weights(*shape):
    return constant(random_array(shape, "int8").clip(-127), 0.11)


@x86_only
@pytest.mark.parametrize("scale", [3e-11, 1.5e-11, 1e-12, 1e-20])
@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("MUL", [X, X], {}),
        ("RELU", [X], {}),
        ("CONV_2D", [X, weights(4, 3, 3, 3), constant([0, 1, 2, 3], 0.37 * 0.11)], WINDOW),
        ("BATCH_MATMUL", [X, weights(3, 5)], {}),
    ],
)
def test_factors_past_int32_wrap_as_in_the_peer(name, inputs, options, scale):
    assert_matches_peer(one_operator(name, inputs, [tensor((), "int8", scale)], **options))


@x86_only
@pytest.mark.parametrize("scale", [2.0**-power for power in range(40, 80, 8)])
def test_wide_rounding_wraps_its_shift_too(scale):
    *inputs, y = KINDS["int16"].operands((1, 4, 4, 3), (4, 3, 3, 3))
    y = tensor((), y.type, scale)
    assert_matches_peer(one_operator("CONV_2D", inputs, [y], **WINDOW))


def test_a_product_of_many_factors_refuses_them():
    product = [replace(X, shape=(3, 1)), constant([1])]
    assert_refused(one_operator("REDUCE_PROD", product, [tensor((), "int8", 1e-12)]), "too small")


def test_float64_rounding_refuses_them():
    model = one_operator("FULLY_CONNECTED", [X, weights(5, 3), None], [tensor((), "int8", 1e-12)])
    with pytest.raises(qrt.ModelError, match="output scale must be in"):
        qrt.Executor(model, numerics="litert").run(random_array(X.shape, "int8"))


def test_a_constant_activation_needs_a_scale():
    inputs = [constant(random_array((2, 3), "int8"), 0.0), weights(3, 5)]
    assert_refused(one_operator("BATCH_MATMUL", inputs, [X]), "needs a positive scale")
