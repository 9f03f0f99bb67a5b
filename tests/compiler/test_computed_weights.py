"""Weights and biases that are inputs are packed during the run, by the same Op that folds."""

from dataclasses import replace

import pytest

from tests.compiler.harness import assert_native, assert_native_on, kinds_of_steps
from tests.compiler.networks import Network
from tests.kit import random_array, random_inputs, tensor

pytestmark = pytest.mark.usefixtures("isa")

LAYERS = {
    "dense": lambda net: net.dense(net.input(5, 70), 37),
    "conv": lambda net: net.conv(net.input(1, 6, 7, 5), 150, 3, 2),
    "narrow": lambda net: net.conv(net.input(1, 9, 9, 3), 4, 3),
    "grouped": lambda net: net.conv(net.input(1, 5, 5, 8), 12, 2, groups=2),
    "winograd": lambda net: net.conv(net.input(1, 12, 16, 16), 32, 3),
    "depthwise": lambda net: net.depthwise(net.input(1, 7, 6, 20), 3, stride=2),
    "transposed": lambda net: net.transpose_conv(net.input(1, 3, 4, 6), 18, 3, 2),
}


def with_inputs_for(layer, type, computed):
    """The model and its inputs, where the weights (0), the bias (1) or both are inputs too."""
    net, values = Network(type), []
    constants = net.weights_and_bias

    def some_computed(*arguments):
        operands = list(constants(*arguments))
        for at in computed:
            values.append(operands[at].data)
            operands[at] = replace(operands[at], data=None)
        return operands

    net.weights_and_bias = some_computed
    model = net.model(LAYERS[layer](net))
    return model, [random_inputs(model)[0], *values]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("type", ["float32", "int8"])
def test_computed_weights_and_bias(layer, type):
    model, inputs = with_inputs_for(layer, type, (0, 1))
    assert_native(model, *inputs, tolerance=1e-4)


@pytest.mark.parametrize(
    ("type", "computed"), [("uint8", (0, 1)), ("hybrid", (0, 1)), ("int16", (0, 1)), ("int8", (1,))]
)
def test_other_arithmetic(type, computed):
    model, inputs = with_inputs_for("dense", type, computed)
    assert_native(model, *inputs, tolerance=1e-4)
    assert ("Pack" in kinds_of_steps(model, *inputs)) == (0 in computed)


def test_rows_that_leave_a_whole_register_of_a_tile_unused():
    """With poison in those lanes, LLVM never finishes compiling this."""
    net = Network("int8")
    x = net.input(3, 5, 7, 8)
    weights, bias = net.weights_and_bias(x, (1, 1, 3, 8), 3)
    window = {"padding": "VALID", "stride_h": 2, "stride_w": 2}
    inputs = [x, weights, replace(bias, data=None)]
    assert_native(net.model(net.computed("DEPTHWISE_CONV_2D", inputs, (3, 3, 3, 8), **window)))


@pytest.mark.parametrize("type", ["int8", "float32"])
@pytest.mark.parametrize(("repeated", "live_axis"), [((1, 7), 0), ((5, 1), 0), ((1, 7), 1)])
def test_constant_weights_that_are_broadcast_to_a_changing_shape(type, repeated, live_axis):
    net = Network(type)
    x = net.input(2, 5, 7)
    shape = net.graph.operator("SHAPE", [x], tensor((3,), "int32"))
    weights = net.moved("BROADCAST_TO", [net.constant(*repeated), shape], (2, 5, 7))
    sizes = [(n, 5, 7) if live_axis == 0 else (2, n, 7) for n in (3, 4, 6, 5)]
    runs = [[random_array(size, type)] for size in sizes]
    assert_native_on(net.model(net.matmul(x, weights, adj_y=True)), runs)
