"""What becomes one step. That fused steps are right is for the other tests."""

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native, steps_of
from tests.compiler.networks import Network
from tests.kit import random_inputs, tensor

pytestmark = pytest.mark.usefixtures("isa")


def operators_by_step(model):
    assert_native(model)
    return [step.operators for step in steps_of(qrt.Executor(model), random_inputs(model))]


@pytest.mark.parametrize("type", ["int8", "float32"])
def test_an_inverted_residual_is_three_steps(type):
    net = Network(type)
    x = net.input(1, 9, 9, 8)
    expanded = net.pad(
        net.elementwise("HARD_SWISH", net.conv(x, 24)), (0, 0), (1, 1), (1, 1), (0, 0)
    )
    projected = net.conv(net.depthwise(expanded, padding="VALID"), 8)
    assert operators_by_step(net.model(net.elementwise("ADD", x, projected))) == [
        (0, 1),
        (3,),
        (4, 5),
    ]


def test_a_chain_through_floats_is_one_table():
    net = Network("int8")
    real = net.graph.operator("DEQUANTIZE", [net.input(70)], [tensor((70,))])
    wave = net.graph.operator("SIN", [real], [tensor((70,))])
    assert len(operators_by_step(net.model(net.computed("QUANTIZE", [wave], (70,))))) == 1


def test_products_write_into_a_concatenation_and_through_a_transpose():
    net = Network("float32")
    x = net.input(2, 3, 5, 6)
    joined = net.concatenate(3, net.conv(x, 7), net.conv(x, 20))
    swapped = net.transpose(net.matmul(x, net.input(2, 3, 6, 4)), 0, 2, 1, 3)
    assert operators_by_step(net.model(joined, swapped)) == [(0,), (1,), (3,)]


def test_a_tensor_that_is_an_output_is_not_fused_away():
    net = Network("int8")
    inner = net.dense(net.input(3, 9), 5)
    assert operators_by_step(net.model(inner, net.elementwise("TANH", inner))) == [(0,), (1,)]


def test_numpy_and_native_steps_share_tensors_of_either_sign():
    qrt.register_operator("Reverse", lambda _, x: x[::-1], shapes=lambda use: [(3, 5)])
    for type in ("uint8", "int8"):
        net = Network(type)
        hidden = net.dense(net.input(3, 9), 5)
        turned = net.moved("Reverse", [hidden], (3, 5))
        model = net.model(net.elementwise("ADD", net.dense(turned, 5), hidden))
        inputs = random_inputs(model)
        native, plain = (qrt.Executor(model, jit=jit) for jit in (True, False))
        np.testing.assert_array_equal(native.run(*inputs)[0], plain.run(*inputs)[0])
        assert [step.native for step in steps_of(native, inputs)] == [True, False, True]


def test_a_rule_that_declines_leaves_no_trace():
    net = Network("int8")
    x = net.input(1, 4, 4, 3700)
    padded, framed = net.pad(x, (0, 0), (1, 1), (1, 1), (0, 0)), net.depthwise(x, 5)
    too_deep = net.conv(padded, 2, 3, padding="VALID")
    model = net.model(too_deep, net.elementwise("ADD", x, framed))
    inputs = random_inputs(model)
    native, plain = (qrt.Executor(model, jit=jit) for jit in (True, False))
    np.testing.assert_array_equal(native.run(*inputs)[1], plain.run(*inputs)[1])
    assert [step.operators for step in steps_of(native, inputs) if not step.native] == [(2,)]


@pytest.mark.parametrize("type", ["int8", "float32"])
def test_elementwise_operators_between_two_transposes_fuse(type):
    net = Network(type)
    channels_first = net.transpose(net.conv(net.input(1, 5, 7, 3), 20), 0, 3, 1, 2)
    scaled = net.elementwise("MUL", net.elementwise("TANH", channels_first), net.constant(20, 1, 1))
    assert operators_by_step(net.model(net.transpose(scaled, 0, 2, 3, 1)))[0] == (0, 2, 3)


@pytest.mark.parametrize(("width", "channels"), [(13, 32), (7, 48), (14, 20)])
@pytest.mark.parametrize(("type", "function"), [("int8", "ADD"), ("float32", "GELU")])
def test_a_long_epilogue_loops_over_its_tile_and_into_a_frame(type, function, width, channels):
    net = Network(type)
    x = net.input(1, 4, width, channels)
    operands = [net.conv(x, channels), x][: 2 if function == "ADD" else 1]
    strided = net.depthwise(net.elementwise(function, *operands), stride=2)
    assert (0, 1) in operators_by_step(net.model(strided))


@pytest.mark.parametrize("shape", [(2, 6, 5, 3), (1, 1, 300, 1), (1, 4, 4, 70)])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_border_is_drawn_however_its_edges_differ_in_length(shape, stride):
    net = Network("int8")
    assert_native(net.model(net.depthwise(net.input(*shape), stride=stride)))
