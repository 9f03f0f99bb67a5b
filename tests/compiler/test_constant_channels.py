"""Channels that no result depends on are removed, and the bytes stay NumPy's."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.compiler import schedule
from qrt.planning.constant_channels import (
    seems_to_have_constant_channels,
    without_constant_channels,
)
from tests.compiler.harness import assert_native, kinds_of_steps
from tests.compiler.networks import Network
from tests.compiler.test_random_graphs import grow
from tests.kit import GraphBuilder, assert_same, constant, random_inputs, tensor
from tests.kit.planning import configuration_of


class Pruned(Network):
    """Most filters are zero or tiny, as weight decay leaves them. Their biases are not."""

    def __init__(self, type, seed=0, dead=lambda rng, count: rng.random(count) < 0.8):
        super().__init__(type, seed)
        self.dead = dead

    def weights_and_bias(self, x, shape, axis):
        weights, bias = super().weights_and_bias(x, shape, axis)
        is_dead, quantization = self.dead(self.rng, shape[axis]), weights.quantization
        values = np.moveaxis(weights.data.copy(), axis, 0)
        if quantization.per_tensor or self.choose(True, False):
            values[is_dead] = quantization.zero_point
        else:
            factor = np.where(is_dead, np.float32(1e-5), np.float32(1))
            quantization = replace(quantization, scales=quantization.scales * factor)
            bias = replace(bias, data=(bias.data / factor).clip(-(2**30), 2**30).astype("i4"))
        return replace(weights, data=np.moveaxis(values, 0, axis), quantization=quantization), bias


class Decayed(Network):
    """Floats whose products scale the weights that make, and that read, channels past the 12th."""

    def __init__(self, making, reading, seed=0):
        super().__init__("float32", seed)
        self.making, self.reading = making, reading

    def weights_and_bias(self, x, shape, axis):
        weights, bias = super().weights_and_bias(x, shape, axis)
        if axis:  # depthwise
            return weights, bias
        factors = np.ones((shape[0], shape[-1]), np.float32)
        factors[12:], factors[:, 12:] = self.making, self.reading
        factors = np.expand_dims(factors, tuple(range(1, len(shape) - 1)))
        return replace(weights, data=weights.data * factors), bias


def first_twelve_live(rng, count):
    return np.arange(count) >= 12


def channels_left(model):
    main = without_constant_channels(configuration_of(model), 4).main
    return [main.tensors[call.results[0]].shape[-1] for call in main.calls]


@pytest.fixture
def always_searching():
    with mock.patch.object(schedule, "seems_to_have_constant_channels", return_value=True):
        yield


@pytest.mark.usefixtures("always_searching")
@pytest.mark.parametrize("numerics", ["tflite", "litert"])
@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_they_go_from_every_tensor_between_two_products(type, numerics):
    net = Pruned(type, dead=first_twelve_live)
    x = net.conv(net.input(1, 6, 6, 3), 48, 3, activation="RELU")
    x = net.depthwise(net.pad(x, (0, 0), (1, 1), (1, 1), (0, 0)), padding="VALID")
    x = net.conv(net.elementwise("HARD_SWISH", x), 64)
    x = net.reduce("MEAN", net.pool("MAX_POOL_2D", x, 2, 2), 1, 2)
    model = net.model(net.dense(net.reshape(x, 1, 64), 40))
    assert channels_left(model) == [12] * 8 + [40]
    assert_native(model, numerics=numerics)


@pytest.mark.parametrize(("factor", "left"), [(1e-30, 12), (0, 12), (1e-15, 48)])
def test_float_channels_go_if_their_weights_have_decayed(factor, left):
    net = Decayed(factor, factor)
    x = net.depthwise(net.conv(net.input(1, 6, 6, 3), 48, 3, activation="RELU"))
    x = net.reduce("MEAN", net.elementwise("HARD_SWISH", net.conv(x, 48, 3)), 1, 2)
    model = net.model(net.dense(x, 40))
    assert channels_left(model) == [left] * 5 + [40]
    assert seems_to_have_constant_channels(configuration_of(model), 16) == (left == 12)
    assert_native(model)


def test_an_activation_bounds_a_float_channel():
    net = Decayed(1e25, 1e-25)
    model = net.model(net.conv(net.conv(net.input(1, 2, 2, 3), 48, activation="RELU6"), 8))
    assert channels_left(model) == [12, 8]
    assert_native(model)


def two_dense_layers(making, reading, bias, between=None):
    """The first of 48 channels copies the first input. The others take the second, and a bias."""
    graph = GraphBuilder()
    first, second = np.float32([[1, 0], *[[0, making]] * 47]), np.float32([[1, *[reading] * 47]])
    constants = constant(first), constant(np.float32([0, *[bias] * 47]))
    x = graph.operator(
        "FULLY_CONNECTED", [graph.input(tensor((1, 2))), *constants], tensor((1, 48))
    )
    if between:
        x = graph.operator(between, [x], tensor((1, 48)))
    constants = constant(second), constant(np.float32([1]))
    return graph.model(graph.operator("FULLY_CONNECTED", [x, *constants], tensor((1, 1))))


@pytest.mark.parametrize(
    ("making", "reading", "bias", "between", "x"),
    [
        (1e25, 1e-25, 0, None, 1),
        (1, 1e-30, 0, None, 1e30),
        (0, 1e-30, 1e30, None, 1),
        (0, 1e-30, 1e15, "SQUARE", 1),
    ],
    ids=["by its weights", "by an input", "by its bias", "by a function"],
)
def test_tiny_weights_count_if_their_channel_can_be_huge(making, reading, bias, between, x):
    model = two_dense_layers(making, reading, bias, between)
    (result,) = qrt.Executor(model).run(np.float32([[0, x]]))
    np.testing.assert_allclose(result, [[48]], rtol=1e-5)


def test_float_terms_that_are_each_lost_in_rounding_count_together():
    assert channels_left(two_dense_layers(0, 2.0**-27, 1)) == [48, 1]


@pytest.mark.parametrize(("padding", "is_removed"), [("VALID", True), ("SAME", False)])
def test_padding_makes_a_constant_channel_matter(padding, is_removed):
    net = Pruned("int8", dead=first_twelve_live)
    model = net.model(net.conv(net.conv(net.input(1, 6, 6, 3), 48), 8, 3, padding=padding))
    assert (channels_left(model)[0] == 12) == is_removed


def test_a_sum_that_wraps_is_not_taken_for_saturated():
    net = Network("int8")
    x = net.dense(net.input(4, 8), 48)
    at = net.graph.operators[0].inputs[2]
    net.graph.tensors[at] = replace(net.graph.tensors[at], data=np.full(48, 2**31 - 5, np.int32))
    assert channels_left(net.model(net.dense(x, 8))) == [48, 8]


@pytest.mark.usefixtures("always_searching")
def test_a_tensor_that_is_asked_for_is_whole():
    net = Pruned("int8", dead=first_twelve_live)
    inner = net.conv(net.input(1, 4, 4, 3), 48)
    outputs = [inner, net.conv(net.conv(inner, 48), 8)]
    inputs = random_inputs(model := net.model(outputs[1]))
    ours, plain = (qrt.Executor(model, outputs=outputs, jit=x).run(*inputs) for x in (True, False))
    for got, want in zip(ours, plain, strict=True):
        assert_same(got, want, 0)


@pytest.mark.usefixtures("always_searching")
def test_a_numpy_step_gets_all_the_channels():
    net = Pruned("int8", dead=first_twelve_live)
    x = net.depthwise(net.conv(net.input(1, 12, 12, 3), 48), size=12, padding="VALID")
    model = net.model(net.conv(x, 8))
    assert channels_left(model)[0] == 12 and "NumPy" in kinds_of_steps(model)
    (x,) = random_inputs(model)
    assert_same(qrt.Executor(model).run(x)[0], qrt.Executor(model, jit=False).run(x)[0], 0)


@pytest.mark.usefixtures("always_searching")
@pytest.mark.parametrize("seed", range(9))
def test_random_network(seed):
    net = Pruned(("int8", "uint8")[seed % 2], seed) if seed < 6 else Decayed(1e-30, 1e-30, seed)
    tensors = [net.conv(net.input(1, 7, 6, 3), 64)]
    for _ in range(3):
        tensors.append(grow(net, tensors[-1], tensors))
        tensors.append(net.conv(tensors[-1], 64, net.choose(1, 1, 3), activation="RELU"))
    assert_native(net.model(tensors[-1]), tolerance=1e-4)
