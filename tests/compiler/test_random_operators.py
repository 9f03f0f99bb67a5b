import numpy as np
import pytest

from tests.compiler.harness import assert_native
from tests.kit import GraphBuilder, constant, one_operator, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize("name", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
def test_streams_give_the_same_bytes(name):
    graph = GraphBuilder()
    outputs = [
        graph.operator(name, [constant(shape)], tensor(()), seed=seed, seed2=-seed % 3)
        for shape, seed in [([1], 1), ([3, 11], -5), ([4001], 2**31 - 1)]
    ]
    assert_native(graph.model(*outputs), tolerance=0)


@pytest.mark.parametrize(("classes", "type"), [(1, "int32"), (37, "int64")])
def test_multinomial(classes, type):
    logits = np.random.default_rng(0).normal(0, 2, (4, classes)).astype(np.float32)
    logits[1, ::2], logits[2, 1::3], logits[3] = np.nan, np.inf, -np.inf
    inputs = [tensor(logits.shape), constant(201)]
    assert_native(one_operator("MULTINOMIAL", inputs, [tensor((), type)], seed=3), logits)
