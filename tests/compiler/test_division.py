import itertools

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native
from tests.kit import GraphBuilder, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize("type", ["uint8", "int8", "int32", "int64"])
def test_integers_at_their_limits(type):
    limits = np.iinfo(type)
    edges = [n for n in (limits.min, -7, -2, -1, 0, 1, 3, 6, limits.max) if n >= limits.min]
    a, b = np.array([pair for pair in itertools.product(edges, edges) if pair[1]], type).T
    graph = GraphBuilder()
    x, y = (graph.input(tensor(a.shape, type)) for _ in range(2))
    names = ["FLOOR_DIV", "FLOOR_MOD", "RIGHT_SHIFT", "STABLEHLO_SHIFT_LEFT"]
    names += ["DIV"] * (limits.bits > 8)
    assert_native(graph.model(*(graph.operator(n, [x, y], tensor((), type)) for n in names)), a, b)


@pytest.mark.parametrize("scale", [1e-3, 0.07, 30.0])
@pytest.mark.parametrize(("type", "zero_point"), [("uint8", 101), ("int8", -128), ("int16", 0)])
def test_quantized_division(type, zero_point, scale):
    """Of every pair of bytes, or of a sample of int16."""
    values = (
        random_array((256,), np.dtype(type)) if type == "int16" else np.arange(256).astype(type)
    )
    values[:3] = np.array([0, 1, -1]).astype(type) if type == "int16" else values[:3]
    a, b = values[:, None], values[values != zero_point]
    inputs = [
        tensor(a.shape, type, 0.02, 3 * (type != "int16")),
        tensor(b.shape, type, 0.05, zero_point),
    ]
    assert_native(one_operator("DIV", inputs, [tensor((), type, scale, zero_point)]), a, b)


@pytest.mark.parametrize("x", [tensor((19,), "int32"), tensor((19,), "int8", 0.1, 0)])
def test_a_zero_divisor_fails_that_run_alone(x):
    executor, ones = qrt.Executor(one_operator("DIV", [x, x], [x])), np.ones(19, x.dtype)
    with pytest.raises(qrt.InputError, match=r"DIV.*divisor is zero"):
        executor.run(ones, np.arange(18, -1, -1).astype(x.dtype))
    assert executor.run(ones, ones)[0].all()
