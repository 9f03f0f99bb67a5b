"""Convolutions and matrix products, at sizes around their tiles and registers."""

from dataclasses import replace

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native
from tests.compiler.networks import Network
from tests.kit import constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("isa")
every_type = pytest.mark.parametrize("type", ["uint8", "int8", "int16", "float32", "hybrid"])


def each_of(type, make, cases):
    """One model with a branch for each case, since compiling costs more than running."""
    net = Network(type)
    return net.model(*(make(net, *case) for case in cases))


@every_type
def test_fully_connected(type):
    sizes = [
        (1, 1, 1),
        (1, 3, 15),
        (5, 4, 16),
        (7, 5, 17),
        (1, 65, 129),
        (13, 31, 65),
        (29, 530, 8),
    ]
    assert_native(each_of(type, lambda net, m, k, n: net.dense(net.input(m, k), n), sizes))


@pytest.mark.parametrize("zero_point", [0, 131, 255])
def test_one_row_of_odd_length_times_weights_with_a_zero_point(zero_point):
    weights = constant(random_array((19, 33), "uint8"), 1, zero_point)
    inputs = [tensor((1, 33), "uint8", 1, 128), weights]
    assert_native(one_operator("FULLY_CONNECTED", inputs, [tensor((1, 19), "uint8", 2000, 128)]))


@pytest.mark.parametrize("type", ["uint8", "int8", "int16", "float32"])
def test_rows_of_every_length_that_a_load_divides_differently(type):
    """Arm takes up to four dot products from one load, and two pixels at once with i8mm."""
    sizes = [(3, 2, 5), (2, 10, 16), (5, 20, 9), (1, 28, 20), (4, 33, 16), (9, 48, 12), (3, 71, 33)]
    assert_native(each_of(type, lambda net, m, k, n: net.dense(net.input(m, k), n), sizes))


@pytest.mark.parametrize("apart", [1, 2, 3, 4])
@pytest.mark.parametrize(("type", "zero_point"), [("int8", 0), ("uint8", 128), ("uint8", 77)])
def test_two_products_of_the_lowest_bytes(type, zero_point, apart):
    """Their sum overflows 16 bits, in which Neon adds up some pairs of products."""
    lowest = np.iinfo(type).min
    data = random_array((8, 12), type).clip(lowest + 1)
    data[0, [4, 4 + apart]] = data[5, [1, 1 + apart]] = lowest
    data[7, 0] = np.iinfo(type).max
    inputs = [tensor((3, 12), type, 1, lowest + 100), constant(data, 1, zero_point)]
    model = one_operator("FULLY_CONNECTED", inputs, [tensor((3, 8), type, 1500, lowest + 128)])
    assert_native(model, np.full((3, 12), lowest, type))


@pytest.mark.parametrize("last", [0.5, 1 + 2**-20, 1e6], ids=["all fit", "too fine", "too large"])
def test_float_weights_are_narrowed_only_if_that_is_exact(last):
    data = random_array((20, 9)).astype(np.float16).astype(np.float32)
    data[-1, -1] = last
    model = one_operator("FULLY_CONNECTED", [tensor((1, 9)), constant(data)], [tensor((1, 20))])
    (result,) = qrt.Executor(model).run(np.eye(9, dtype=np.float32)[-1:])
    np.testing.assert_array_equal(result[0], data[:, -1])


@every_type
def test_convolution(type):
    cases = [
        ((1, 9, 11, 3), 8, {"size": 3, "stride": 2, "activation": "RELU6"}),
        ((2, 5, 7, 17), 33, {"size": (1, 3), "dilation": 2}),
        ((1, 8, 6, 1), 5, {"size": (4, 6), "padding": "VALID", "activation": "RELU"}),
        ((2, 6, 6, 12), 18, {"size": 3, "groups": 3}),
        ((2, 5, 16, 3), 2, {"size": 3}),
        ((1, 7, 7, 16), 24, {"stride": 2}),
        ((1, 3, 4, 40), 20, {}),  # With 8 lanes or 16, two pixels share the last register.
    ]
    assert_native(
        each_of(type, lambda net, shape, n, how: net.conv(net.input(*shape), n, **how), cases)
    )


@every_type
def test_depthwise_convolution(type):
    cases = [
        ((1, 1, 1, 2), {}),
        ((2, 7, 9, 7), {"stride": 2, "activation": "RELU6"}),
        ((1, 5, 3, 65), {"size": 5}),
        ((1, 9, 8, 24), {"dilation": 2, "padding": "VALID"}),
        ((1, 6, 10, 3), {"size": (2, 4), "stride": (1, 3), "multiplier": 3}),
        ((1, 4, 4, 1), {"multiplier": 8}),
        ((1, 35, 2, 5), {"size": (4, 2)}),  # two tall tiles, of which the second steps back
        ((1, 2, 3, 520), {}),  # in stripes of channels
    ]
    assert_native(
        each_of(type, lambda net, shape, how: net.depthwise(net.input(*shape), **how), cases)
    )


@pytest.mark.parametrize("type", ["uint8", "int8"])
def test_depthwise_windows_that_fill_part_of_a_dot_product(type):
    sizes = [[(2, width)] for width in (1, 2, 3, 4, 6, 7)]
    assert_native(
        each_of(type, lambda net, size: net.depthwise(net.input(1, 5, 8, 6), size), sizes)
    )


@pytest.mark.parametrize(("type", "zero_point"), [("int8", 0), ("uint8", 0), ("uint8", 255)])
def test_depthwise_weights_of_which_a_few_do_not_fit_a_byte_product(type, zero_point):
    limits = np.iinfo(type)
    data = random_array((1, 3, 3, 24), type).clip(zero_point - 127, zero_point + 127)
    data[0, 0, :2, 3] = data[0, 2, 1:, 20] = limits.max if zero_point == limits.min else limits.min
    x = random_array((1, 6, 5, 24), type)
    x[:, :3] = limits.min
    inputs = [tensor(x.shape, type, 1, limits.min + 100), constant(data, 1, zero_point)]
    outputs = [tensor(x.shape, type, 1500, limits.min + 128)]
    options = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    assert_native(one_operator("DEPTHWISE_CONV_2D", inputs, outputs, **options), x)


@every_type
def test_transposed_convolution(type):
    cases = [(5, 3, 2, "SAME"), (17, 1, 2, "VALID"), (3, 4, 1, "SAME")]
    assert_native(
        each_of(type, lambda net, *how: net.transpose_conv(net.input(2, 3, 4, 6), *how), cases)
    )


@pytest.mark.parametrize("type", ["int8", "float32"])
def test_batch_matmul(type):
    cases = [
        ((2, 3, 7, 5), (3, 5, 17), False, False),
        ((2, 33, 18), (2, 19, 33), True, True),
        ((1, 1), (4, 1, 70), False, False),
    ]
    make = lambda net, a, b, *adj: net.matmul(net.input(*a), net.input(*b), *adj)  # noqa: E731
    assert_native(each_of(type, make, cases))


@pytest.mark.parametrize("numerics", ["tflite", "litert"])
@pytest.mark.parametrize("activation", ["NONE", "RELU"])
@pytest.mark.parametrize(
    "factors",
    [
        2.0 ** -np.arange(1, 9),  # every other sum is a tie
        [0.3, 0.7, 1.0, 1.5, 6.1, 0.5, 0.999999, 2e-10],
        [1e-3, 2.0**-31, 2.0**-32, 1e-12, 3e-5, 2.0**-24, 0.01, 0.2],
        [2.0**20, 1e8, 3.0, 2.0**-30, 0.25, 1.0, 0.1, 77.0],
    ],
)
@pytest.mark.parametrize("largest_bias", [3, 2**31 - 1])
def test_rounding(factors, activation, numerics, largest_bias):
    x = np.arange(-128, 128).astype(np.int8).reshape(256, 1)
    weights = constant(np.ones((8, 1), np.int8), factors)
    bias = constant(np.int32([0, 1, -1, largest_bias, 2, -largest_bias, 0, 0]), factors)
    inputs, output = [tensor((256, 1), "int8", 1), weights, bias], tensor((256, 8), "int8", 1, 3)
    model = one_operator("FULLY_CONNECTED", inputs, [output], fused_activation_function=activation)
    assert_native(model, x, numerics=numerics)


@pytest.mark.parametrize("type", ["uint8", "int8", "int16"])
def test_sums_of_extremes_do_not_saturate(type):
    net = Network(type)
    x, y = net.input(2, 1, 1, 1100), net.input(1, 4, 4, 9)
    outputs = net.conv(x, 2), net.depthwise(y)
    tensors, limits = net.graph.tensors, np.iinfo(type)
    for operator in net.graph.operators:
        weights, output = tensors[operator.inputs[1]], tensors[operator.outputs[0]]
        ends = np.iinfo(weights.dtype)
        data = np.where(
            np.indices(weights.shape)[0 if weights.shape[0] > 1 else 3] % 2, ends.min, ends.max
        )
        quantization = replace(
            weights.quantization, zero_points=0 * weights.quantization.zero_points
        )
        tensors[operator.inputs[1]] = replace(
            weights, data=data.astype(weights.dtype), quantization=quantization
        )
        wide = replace(output.quantization, scales=output.quantization.scales * weights.size**0.5)
        tensors[operator.outputs[0]] = replace(output, quantization=wide)
    first = np.array([limits.min, limits.max], type).repeat(1100).reshape(2, 1, 1, 1100)
    assert_native(net.model(*outputs), first, np.full((1, 4, 4, 9), limits.max, type))
