"""A damaged model runs, or raises a qrt.Error."""

import collections
import os

import numpy as np
import pytest

from qrt.limits import limits
from tests.kit import GraphBuilder, constant, random_inputs, tensor
from tests.kit.products import KINDS
from tests.runtime.models import accumulator, classifier, counted_loop, grown, recurrent

mutate = pytest.importorskip("tools.mutate", reason="needs Unix", exc_type=ImportError)


def vision():
    graph, window = GraphBuilder(), {"padding": "SAME", "stride_w": 2, "stride_h": 1}
    *inputs, y = KINDS["int8-per-channel"].operands((1, 5, 6, 2), (3, 2, 2, 2))
    x = graph.operator("CONV_2D", inputs, y, **window)
    x = graph.operator("AVERAGE_POOL_2D", [x], y, filter_width=2, filter_height=3, **window)
    x = graph.operator("RESIZE_BILINEAR", [x, constant([4, 7])], y)
    x = graph.operator("PAD", [x, constant([[0, 0], [1, 2], [0, 1], [0, 0]])], y)
    x = graph.operator("GATHER", [x, constant([2, 0])], y, axis=1)
    x = graph.operator("MEAN", [x, constant([1, 2])], y)
    return graph.model(graph.operator("SOFTMAX", [x], tensor((), "int8", 2**-8, -128), beta=1.0))


@pytest.mark.parametrize(
    "model",
    [vision(), classifier(), recurrent(), accumulator(), counted_loop(grown)],
    ids=["vision", "classifier", "recurrent", "accumulator", "loop"],
)
def test_mutants(model, monkeypatch):
    for limit, value in ("tensor_bytes", 2**16), ("loop_seconds", 0):
        monkeypatch.setattr(limits, limit, value)
    monkeypatch.setattr("qrt.backend_cpu.control.flow.FREE_ITERATIONS", 10)
    assert mutate.outcome(model, None, jit=True) == "ran"
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for number in range(300):
        inputs = random_inputs(model) if number % 2 else None
        outcomes[mutate.outcome(mutate.mutated(model, rng), inputs, jit=number % 3 == 0)] += 1
    assert outcomes["ran"] and outcomes["ModelError"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "report"),
    [(lambda *_: [][0], "IndexError"), (lambda *_: os._exit(3), "crashed with exit code 3")],
)
def test_a_fault_is_a_finding(fault, report, monkeypatch):
    monkeypatch.setattr(mutate, "outcome", fault)
    result, problem = mutate.isolated(classifier(), None, False)
    assert result == "failed" and report in problem
