"""Dynamic-range products on rows that int8 cannot stand for."""

import numpy as np
import pytest

import qrt
from tests.backend_cpu.nn.test_convolution import conv, depthwise, transposed
from tests.backend_cpu.nn.test_matmul import dense, matmul
from tests.compiler.harness import assert_native, assert_native_on
from tests.compiler.networks import Network
from tests.kit import assert_same, random_inputs
from tests.kit.products import KINDS

PER_TENSOR, PER_CHANNEL = KINDS["hybrid"], KINDS["hybrid-per-channel"]
IMAGES = (5, 4, 4, 3)
MODELS = {
    "symmetric": dense(PER_TENSOR, (5, 37), (9, 37), fused_activation_function="RELU6"),
    "asymmetric": dense(PER_TENSOR, (5, 37), (9, 37), asymmetric_quantize_inputs=True),
    "matmul": matmul(PER_TENSOR, (5, 37), (37, 9)),
    "conv": conv(PER_CHANNEL, IMAGES, (4, 3, 3, 3)),
    "depthwise": depthwise(PER_CHANNEL, IMAGES, (1, 3, 3, 3)),
    "transposed": transposed(PER_CHANNEL, IMAGES, (2, 2, 2, 3), (5, 8, 8, 2), stride=(2, 2)),
}


@pytest.mark.parametrize("nan", [np.nan, -np.nan], ids=["positive", "negative"])
@pytest.mark.parametrize("name", MODELS)
def test_a_nan_or_an_infinity_makes_its_own_row_nan(name, nan):
    (x,) = random_inputs(MODELS[name])
    rows = x.reshape(5, -1)
    rows[0, 7], rows[1, -1], rows[2, 0] = nan, np.inf, -np.inf
    rows[3] = 0
    rows[3, 1] = 1e-42  # whose scale has no finite inverse
    numpy, native = (
        qrt.Executor(MODELS[name], numerics="tflite", jit=jit).run(x)[0] for jit in (False, True)
    )
    assert np.isnan(numpy[:3]).all() and np.isfinite(numpy[3:]).all()
    assert_same(native, numpy)


@pytest.mark.parametrize("shape", [(2, 64, 64, 8), (2, 181, 191, 1)], ids=["in pieces", "whole"])
@pytest.mark.parametrize("last", [-9, 9, np.nan])
def test_the_range_of_a_large_image_reaches_its_last_value(shape, last):
    model = conv(PER_CHANNEL, shape, (2, 1, 1, shape[-1]))
    (x,) = random_inputs(model)
    x[0, -1, -1, -1] = last
    assert_native(model, x)


def gated(shape, units):
    net = Network("hybrid")
    x = net.input(*shape)
    hidden = net.dense(x, units, fused_activation_function="RELU_N1_TO_1")
    return net.model(net.elementwise("MUL", net.elementwise("GELU", hidden), net.constant(units)))


@pytest.mark.parametrize(
    ("shape", "units"), [((2, 37, 128), 128), ((131, 300), 48), ((33, 512), 16), ((40, 128), 70)]
)
def test_a_long_epilogue_reaches_every_tile(shape, units):
    assert_native(gated(shape, units))


def test_a_long_epilogue_reaches_every_tile_of_a_changing_number_of_rows():
    rng = np.random.default_rng(0)
    runs = [[rng.standard_normal((1, n, 128), np.float32)] for n in (40, 41, 64, 1, 3, 5, 33)]
    assert_native_on(gated((1, 40, 128), 64), runs)
