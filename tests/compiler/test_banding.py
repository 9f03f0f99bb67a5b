"""Steps that work row by row run as one, by bands."""

import numpy as np
import pytest

from tests.compiler.harness import assert_native, kinds_of_steps
from tests.compiler.networks import Network
from tests.kit.platforms import needs_jit

pytestmark = needs_jit
ROWS, WIDTH = 75, 700  # The last band steps back, on any instruction set.


def normalized(net, x):
    mean = net.reduce("MEAN", x, 2)
    variance = net.reduce("MEAN", net.elementwise("SQUARED_DIFFERENCE", x, mean), 2)
    centered = net.elementwise("SUB", x, mean)
    return net.elementwise("MUL", centered, net.elementwise("TANH", variance)), mean


@pytest.mark.parametrize("type", ["float32", "int8"])
def test_a_norm_is_one_step_that_keeps_what_others_read(vector_width, type):
    net = Network(type)
    y, mean = normalized(net, net.input(3, 4 * ROWS + 1, WIDTH // 4))
    model = net.model(net.elementwise("MUL", y, net.constant(WIDTH // 4)), mean)
    assert_native(model)
    assert "Bands" in kinds_of_steps(model) and "Reduce" not in kinds_of_steps(model)


def test_a_dynamic_range_product_quantizes_by_bands():
    net = Network("hybrid")
    model = net.model(net.dense(net.input(ROWS, WIDTH), 5, asymmetric_quantize_inputs=True))
    assert_native(model)
    assert "Reduce" not in kinds_of_steps(model)


@pytest.mark.parametrize(
    "mix",
    [
        lambda net, y: net.slice(y, np.s_[:], np.s_[::-1], np.s_[:]),
        lambda net, y: net.slice(y, np.s_[:], np.s_[-1:], np.s_[:]),
        lambda net, y: net.reshape(net.transpose(y, 0, 2, 1), 1, ROWS, WIDTH),
        lambda net, y: net.reduce("MEAN", y, 1),
    ],
    ids=["reversed", "last row", "transposed", "down the columns"],
)
def test_a_step_that_needs_other_rows_waits_for_them(mix):
    net = Network("float32")
    y, _ = normalized(net, net.input(1, ROWS, WIDTH))
    assert_native(net.model(net.elementwise("ADD", y, mix(net, y))))


def test_bands_write_their_part_of_a_concatenation():
    net = Network("float32")
    x = net.input(1, ROWS, WIDTH)
    y, _ = normalized(net, x)
    joined = net.concatenate(2, net.elementwise("TANH", x), y)
    assert_native(net.model(net.softmax(joined, beta=1.0), net.concatenate(1, y, x)))
