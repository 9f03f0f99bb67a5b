"""Reductions, pools and softmax."""

import numpy as np
import pytest

from tests.compiler.harness import assert_native
from tests.compiler.networks import Network
from tests.kit import tensor

pytestmark = pytest.mark.usefixtures("isa")
every_type = pytest.mark.parametrize("type", ["uint8", "int8", "int16", "float32"])


@every_type
def test_reductions(type):
    net = Network(type)
    cases = [
        ("MEAN", (2, 9, 8, 5), (1, 2)),
        ("SUM", (17, 65), (1,)),
        ("REDUCE_MAX", (3, 4, 70), (0, 2)),
        ("REDUCE_MIN", (5, 3, 67), (1,)),
        ("MEAN", (1, 1), (0,)),
    ]
    assert_native(
        net.model(*(net.reduce(name, net.input(*shape), *axes) for name, shape, axes in cases))
    )


@every_type
def test_arg_max_takes_the_first_of_equals(type):
    net = Network(type)
    x = net.input(19, 21, 3)
    outputs = [
        net.arg_max(x, axis, name) for axis, name in enumerate(["ARG_MAX", "ARG_MIN", "ARG_MAX"])
    ]
    values = np.random.default_rng(0).integers(-2, 2, (19, 21, 3)).astype(type)
    if type == "float32":
        values[::3, ::2], values[4] = np.nan, np.nan
    assert_native(net.model(*outputs), values)


@every_type
@pytest.mark.parametrize("name", ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_pools(name, type):
    net = Network(type)
    cases = [
        ((2, 7, 9, 5), 3, 2, "SAME"),
        ((1, 4, 6, 66), 2, 2, "VALID"),
        ((1, 7, 7, 20), 7, 1, "VALID"),
    ]
    assert_native(net.model(*(net.pool(name, net.input(*shape), *how) for shape, *how in cases)))


@pytest.mark.parametrize("type", ["uint8", "int8", "float32"])
@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX"])
def test_softmax(name, type):
    net = Network(type)
    options = {"beta": 1.7} if name == "SOFTMAX" else {}
    assert_native(
        net.model(
            *(net.softmax(net.input(*s), name, **options) for s in [(1, 1), (19, 3), (2, 130)])
        )
    )


@pytest.mark.parametrize("type", ["uint8", "int8"])
@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX"])
def test_softmax_with_the_float_table(name, type):
    net = Network(type)
    options = {"beta": 0.7} if name == "SOFTMAX" else {}
    assert_native(net.model(net.softmax(net.input(150, 12), name, **options)), numerics="onert")


@pytest.mark.parametrize("length", [600, 9000])
def test_softmax_of_long_level_rows(length):
    net = Network("int8")
    x = np.zeros((2, length), np.int8)
    x[1, 5] = 127
    assert_native(net.model(net.softmax(net.input(2, length), beta=1.0)), x)


@pytest.mark.parametrize(("type", "zero_point"), [("uint8", 128), ("int8", 0), ("float32", 0)])
def test_l2_normalization(type, zero_point):
    net = Network(type)
    output = tensor((19, 70), type, None if type == "float32" else 1 / 128, zero_point)
    assert_native(net.model(net.graph.operator("L2_NORMALIZATION", [net.input(19, 70)], [output])))
