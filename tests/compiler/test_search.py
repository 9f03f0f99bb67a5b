"""TOPK_V2, UNIQUE and the binary searches."""

import numpy as np
import pytest

from tests.compiler.harness import assert_native
from tests.kit import GraphBuilder, constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize("type", ["float32", "int8", "uint8", "int32"])
def test_top_k_with_ties_across_runs_and_refills(type):
    rng, graph, outputs, inputs = np.random.default_rng(0), GraphBuilder(), [], []
    for shape, k in [((3, 1), 1), ((2, 16), 16), ((2, 17), 3), ((2, 300), 70), ((131,), 131)]:
        results = [tensor((), type), tensor((), "int32")]
        outputs += graph.operator("TOPK_V2", [tensor(shape, type), constant(k)], results)
        special = (
            [np.nan, 0.0, -0.0, np.inf, -np.inf] if type == "float32" else [np.iinfo(type).min]
        )
        values = np.append(random_array((40,), np.dtype(type), rng), np.array(special * 3, type))
        inputs.append(rng.choice(values, shape))
    inputs[3][0].sort()  # Every element passes the threshold.
    assert_native(graph.model(*outputs), *inputs, tolerance=0)


@pytest.mark.parametrize("k", [-1, 0, 1, 40])
def test_top_k_with_a_computed_k(k):
    x = random_array((3, 40))
    inputs, outputs = [tensor(x.shape), tensor((), "int32")], [tensor(()), tensor((), "int32")]
    assert_native(one_operator("TOPK_V2", inputs, outputs), x, np.int32(k), tolerance=0)


@pytest.mark.parametrize("type", ["float32", "int8", "int64"])
@pytest.mark.parametrize("size", [1, 300])
def test_unique(type, size):
    special = [np.nan, 0.0, -0.0] if type == "float32" else [0, -1]
    values = np.append(random_array((200,), np.dtype(type)), np.array(special * 9, type))
    model = one_operator("UNIQUE", [tensor((size,), type)], [tensor((), type), tensor((), "int32")])
    assert_native(model, np.random.default_rng(0).choice(values, size), tolerance=0)


@pytest.mark.parametrize("boundaries", [[0.0], [-1.0, 0.0, 0.0, 2.0], [-3.0, -2, -1, 0, 1, 2, 3]])
def test_bucketize(boundaries):
    x = np.array([*np.arange(-4, 4, 0.5), np.nan, np.inf, -np.inf], np.float32)
    model = one_operator(
        "BUCKETIZE", [tensor(x.shape)], [tensor((), "int32")], boundaries=boundaries
    )
    assert_native(model, x)


@pytest.mark.parametrize("type", ["float32", "int8"])
def test_hashtable_lookup(type):
    inputs = [tensor((12,), "int32"), constant([-2, 0, 1, 5, 7]), tensor((5, 9), type)]
    model = one_operator("HASHTABLE_LOOKUP", inputs, [tensor((), type), tensor((), "uint8")])
    values = np.arange(1, 46).astype(type).reshape(5, 9)
    assert_native(model, np.arange(-3, 9, dtype=np.int32), values, tolerance=0)
