"""Sines, complex numbers, and the rarer elementwise functions."""

import numpy as np
import pytest

from tests.compiler.harness import assert_native
from tests.kit import GraphBuilder, constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize("name", ["SIN", "COS"])
def test_sines_of_any_float_are_rounded_as_in_numpy(name):
    any_bits = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    near_zeros = np.arange(-500, 500) * (np.pi / 2)
    x = np.concatenate([any_bits, near_zeros, [np.inf, 0]], dtype=np.float32)
    assert_native(one_operator(name, [tensor(x.shape)], [tensor(())]), x, tolerance=0)


@pytest.mark.parametrize("name", ["POW", "ATAN2", "FLOOR_MOD"])
def test_binary_functions_with_special_values(name):
    special = [0, -0.0, 1, -1, 2, -3, 0.5, -0.5, 1e-40, 3e38, -3e38, np.inf, -np.inf, np.nan]
    x = np.append(special, random_array((40,)) * 5).astype(np.float32)
    model = one_operator(name, [tensor((x.size, 1)), tensor(x.shape)], [tensor(())])
    assert_native(model, x[:, None], x, tolerance=0)


@pytest.mark.parametrize("shape", [(1,), (3, 19)])
def test_complex_numbers(shape):
    graph, complex = GraphBuilder(), tensor((), "complex64")
    z = graph.input(tensor(shape, "complex64"))
    product = graph.operator("MUL", [z, graph.operator("CAST", [tensor(shape)], complex)], complex)
    squared = graph.operator("MUL", [product, z], complex)
    padded = graph.operator("PAD", [squared, constant([[1, 2]] * len(shape))], complex)
    parts = [
        graph.operator(name, [squared], tensor(())) for name in ("REAL", "IMAG", "COMPLEX_ABS")
    ]
    assert_native(graph.model(padded, *parts, graph.operator("CAST", [z], tensor((), "int32"))))


def test_float_functions_that_are_exact():
    graph = GraphBuilder()
    x, y = graph.input(tensor((37,))), tensor(())
    outputs = [
        graph.operator("SIGN", [x], y),
        graph.operator("FLOOR_DIV", [x, tensor((37,))], y),
        graph.operator("FAKE_QUANT", [x], y, min=-0.7, max=1.3, num_bits=4),
    ]
    a, b = random_array((2, 37))
    a[:3], b[2:4] = (0, np.nan, np.inf), 0
    assert_native(graph.model(*outputs), a, b, tolerance=0)


def test_int16_functions_that_pass_through_floats():
    graph = GraphBuilder()
    a, b = (graph.input(tensor((5, 37), "int16", scale)) for scale in (1e-4, 3e-5))
    squares = graph.operator("SQUARED_DIFFERENCE", [a, b], tensor((), "int16", 3e-4))
    assert_native(graph.model(squares, graph.operator("LESS", [a, b], tensor((), "bool"))))


def test_l2_pool():
    options = {"filter_height": 3, "filter_width": 2, "stride_h": 2, "stride_w": 1}
    x = tensor((2, 7, 5, 19))
    assert_native(one_operator("L2_POOL_2D", [x], [x], padding="SAME", **options))
