from dataclasses import replace

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native
from tests.compiler.networks import Network
from tests.kit import GraphBuilder, constant, one_operator, tensor

pytestmark = pytest.mark.usefixtures("isa")

BROADCASTS = [
    ((1,), (1,)),
    ((65,), ()),
    ((5, 7, 3), (3,)),
    ((9, 1), (1, 17)),
    ((3, 2, 70), (3, 1, 1)),
]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e-30, 88.5, -88.5, 104, -104, 3e38, -3e38]


@pytest.mark.parametrize("type", ["uint8", "int8", "int16", "float32"])
def test_broadcasting(type):
    net = Network(type)
    names = ["ADD", "SUB", "MUL", "PRELU", "MAXIMUM"]
    pairs = zip(names, BROADCASTS)
    assert_native(
        net.model(*(net.elementwise(name, net.input(*a), net.input(*b)) for name, (a, b) in pairs))
    )


@pytest.mark.parametrize("type", ["uint8", "int8"])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "PRELU"])
def test_every_pair_of_bytes(name, type):
    """Random scales, and equal ones, which give exact ties that no straight line fits."""
    net = Network(type)
    outputs = [net.elementwise(name, net.input(256, 1), net.input(256)) for _ in range(4)]
    a, b = net.graph.inputs[:2]
    for at, scale in ((a, 0.25), (b, 0.25), (outputs[0], 0.5)):
        net.graph.tensors[at] = tensor(net.shape(at), type, scale, 100, name=f"t{at}")
    values = np.arange(256).astype(type)
    assert_native(net.model(*outputs), *[values.reshape(256, 1), values] * 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("EXP", "LOG", "TANH", "LOGISTIC", "ELU", "SQRT", "RSQRT")),
        *((name, {}) for name in ("HARD_SWISH", "RELU6", "ROUND", "FLOOR", "ABS", "NEG", "GELU")),
        ("GELU", {"approximate": True}),
        ("LEAKY_RELU", {"alpha": 0.2}),
    ],
)
def test_float_functions_are_close_everywhere(name, options):
    sweep = np.geomspace(1e-6, 80, 2000)
    x = np.float32([*sweep, *-sweep, *np.arange(-3, 3, 0.5), *SPECIAL])
    model = one_operator(name, [tensor(x.shape)], [tensor(x.shape)], **options)
    got, want = (qrt.Executor(model, jit=jit).run(x)[0] for jit in (True, False))
    # Of an infinity, these make NaN or a limit, depending on the order of their products.
    compared = np.abs(x) < 1e30 if name in ("GELU", "HARD_SWISH") else ...
    floor = 5e-7 if name == "GELU" else 1e-37
    np.testing.assert_allclose(got[compared], want[compared], rtol=1e-6, atol=floor)


@pytest.mark.parametrize("exponent", [0, 2, 3, -1, 6, 0.5, 1.5, -2.3])
def test_constant_powers(exponent):
    x = np.float32([*np.linspace(-9, 9, 37), np.inf, -np.inf, np.nan])
    model = one_operator("POW", [tensor(x.shape), constant(float(exponent))], [tensor(x.shape)])
    assert_native(model, x)


@pytest.mark.parametrize("numerics", ["tflite", "litert"])
def test_conversions_of_floats(numerics):
    x = np.float32(
        [*np.arange(-300, 300) / 2, 0.49999997, -0.49999997, 2**31, -(2**31), 4e4, *SPECIAL]
    )
    graph = GraphBuilder()
    source = graph.input(tensor(x.shape))
    types = ["uint8", "int8", "int16"]
    outputs = [graph.operator("QUANTIZE", [source], [tensor(x.shape, t, 1.0, 5)]) for t in types]
    outputs += [graph.operator("DEQUANTIZE", [y], [tensor(x.shape)]) for y in outputs]
    outputs += [
        graph.operator("CAST", [source], [tensor(x.shape, t)])
        for t in [*types, "int32", "int64", "bool"]
    ]
    assert_native(graph.model(*outputs), x, numerics=numerics, tolerance=0)


@pytest.mark.parametrize("type", ["int32", "int64"])
def test_integer_division_by_a_constant(type):
    limits = np.iinfo(type)
    x = np.array([*range(-20, 20), limits.min, limits.max], type)
    graph = GraphBuilder()
    inputs = [graph.input(tensor(x.shape, type)), graph.add(constant(np.array(7, type)))]
    names = ["DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL"]
    assert_native(
        graph.model(*(graph.operator(name, inputs, [tensor(x.shape, type)]) for name in names)), x
    )


@pytest.mark.parametrize("type", ["int8", "float32"])
def test_comparison_and_selection(type):
    net = Network(type)
    a, b = net.input(5, 13), net.input(13)
    less = net.graph.operator("LESS", [a, b], [tensor((5, 13), "bool")])
    opposite = net.graph.operator("LOGICAL_NOT", [less], [tensor((5, 13), "bool")])
    other = net.graph.input(replace(net.graph.tensors[a], name="other"))
    assert_native(net.model(less, net.moved("SELECT_V2", [opposite, a, other], (5, 13), like=1)))


@pytest.mark.parametrize("type", ["uint8", "int8", "int16"])
def test_tables(type):
    net = Network(type)
    x = net.input(3, 87)
    chain = net.elementwise("TANH", net.elementwise("LEAKY_RELU", x, alpha=0.3))
    swish = net.elementwise("MUL", x, net.elementwise("LOGISTIC", x))
    real = net.graph.operator("DEQUANTIZE", [chain], [tensor((3, 87))])
    assert_native(net.model(chain, swish, net.graph.operator("SQUARE", [real], [tensor((3, 87))])))


@pytest.mark.parametrize("name", ["HARD_SWISH", "GELU", "SIN"])
def test_floats_between_int16_tensors_are_exact(name):
    net, shape = Network("int16"), (2**16,)
    real = net.graph.operator("DEQUANTIZE", [net.input(*shape)], [tensor(shape)])
    curved = net.graph.operator(name, [real], [tensor(shape)])
    assert_native(
        net.model(net.computed("QUANTIZE", [curved], shape)), np.arange(2**16).astype("i2")
    )


def test_a_sum_without_an_activation_changes_only_its_infinities():
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, 1, -0.0, 1e-42, -3e38, 2.5, 0]), 99)
    model = one_operator("ADD", [tensor(x.shape)] * 2, [tensor(x.shape)])
    assert_native(model, x, x, tolerance=0)
