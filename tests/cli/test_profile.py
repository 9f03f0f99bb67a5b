import itertools
import json
from pathlib import Path

import pytest

from qrt.jit import targets
from tests.kit import GraphBuilder, constant, random_array, tensor

INT8 = "models/digits_int8.tflite"


def mixed():
    graph = GraphBuilder()
    weights = graph.operator("NEG", [constant(random_array((32, 16)))], tensor((32, 16)))
    x = graph.operator("FULLY_CONNECTED", [tensor((2, 16)), weights, None], tensor((2, 32)))
    x = graph.operator("RELU", [x], tensor((2, 32)))
    x = graph.operator("RESHAPE", [x, constant([64])], tensor((64,)))
    return graph.model(
        *graph.operator(
            "UNIQUE", [x], [tensor((64,)), tensor((64,), "int32")], idx_out_type="INT32"
        )
    )


@pytest.mark.skipif(not targets.available(), reason="needs the JIT")
def test_it_says_how_each_layer_ran(qrt, saved):
    found = qrt("profile", saved(mixed()), "--runs", 3, "--json").json
    ran = [(layer["index"], layer["ran"], layer["fused_into"]) for layer in found["layers"]]
    assert ran == [(1, "native", None), (2, "fused", 1), (3, "free", None), (4, "numpy", None)]
    assert (found["folded"], found["multiply_adds"]) == (1, 2 * 16 * 32)
    assert sum(layer["share"] for layer in found["layers"]) == pytest.approx(1)
    product = found["layers"][0]
    assert product["multiply_adds_per_second"] == pytest.approx(1024 / product["seconds"])


def test_the_trace_has_each_step_in_turn(qrt):
    finished = qrt("profile", INT8, "models/digits_sample.png", "--no-jit", "--trace", "t.json")
    assert finished.out.count("numpy") == 5
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events][::2] == ["0 CONV_2D", "2 RESHAPE", "4 SOFTMAX"]
    assert {event["ph"] for event in events} == {"X"}
    for event, following in itertools.pairwise(events):
        assert event["ts"] + event["dur"] == pytest.approx(following["ts"])


def test_mistakes(qrt):
    assert "would be overwritten" in qrt("profile", INT8, "--trace", INT8).err
    assert "inputs of 2 runs" in qrt("profile", INT8, *["models/digits_sample.png"] * 2).err
