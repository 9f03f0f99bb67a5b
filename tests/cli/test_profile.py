import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from qrt.diagnose.rates import Rates
from tests.compiler.networks import Network
from tests.compiler.test_control import loop_model
from tests.kit import GraphBuilder, constant, model_of, random_array, tensor
from tests.kit.platforms import needs_jit

INT8 = "models/digits_int8.tflite"


def mixed():
    graph = GraphBuilder()
    weights = graph.operator("NEG", [constant(random_array((32, 16)))], tensor((32, 16)))
    x = graph.operator("FULLY_CONNECTED", [tensor((2, 16)), weights, None], tensor((2, 32)))
    x = graph.operator("RELU", [x], tensor((2, 32)))
    x = graph.operator("RESHAPE", [x, constant([64])], tensor((64,)))
    return graph.model(graph.operator("CAST", [x], tensor((64,), "float64")))


@pytest.fixture
def profiled(qrt, saved, monkeypatch):
    """On a machine that multiplies 100 floats or 400 bytes, or reads 10 bytes, in a second."""
    monkeypatch.setattr(Rates, "arithmetic", lambda self, dtype: 400 / dtype.itemsize)
    monkeypatch.setattr(Rates, "memory", lambda self, working_set: 10)
    return lambda model: qrt("profile", saved(model), "--runs", 3, "--json").json


def dense(graph, x, size):
    rows = graph.tensors[x].shape[0]
    weights = constant(random_array((size, size)) / np.float32(size))
    return graph.operator("FULLY_CONNECTED", [x, weights, None], tensor((rows, size)))


@needs_jit
def test_it_says_how_each_layer_ran(qrt, saved):
    found = qrt("profile", saved(mixed()), "--runs", 3, "--json").json
    ran = [(layer["index"], layer["ran"], layer["fused_into"]) for layer in found["layers"]]
    assert ran == [(1, "native", None), (2, "fused", 1), (3, "free", None), (4, "numpy", None)]
    assert (found["folded"], found["multiply_adds"]) == (1, 2 * 16 * 32)
    assert sum(layer["share"] for layer in found["layers"]) == pytest.approx(1)
    product = found["layers"][0]
    assert product["multiply_adds_per_second"] == pytest.approx(1024 / product["seconds"])


@needs_jit
def test_the_floor_is_the_larger_of_arithmetic_and_traffic(profiled):
    graph = GraphBuilder()
    table, ids = constant(random_array((500, 128))), tensor((256,), "int32")
    wide = dense(graph, graph.operator("ABS", [tensor((256, 128))], tensor((256, 128))), 128)
    rows = graph.operator("GATHER", [table, ids], tensor((256, 128)))
    found = profiled(graph.model(graph.operator("RELU", [wide], tensor((256, 128))), rows))
    activation = 4 * 256 * 128
    floors = [(x["traffic_bytes"], x["floor_seconds"], x["bound"]) for x in found["layers"]]
    assert floors == [
        (2 * activation, 2 * activation / 10, "memory"),
        (2 * activation + 4 * 128 * 128, 256 * 128 * 128 / 100, "arithmetic"),  # with the RELU
        (2 * activation + 4 * 256, pytest.approx((2 * activation + 4 * 256) / 10), "memory"),
        (None, None, None),
    ]
    assert found["floor_seconds"] == pytest.approx(sum(floor or 0 for _, floor, _ in floors))


@needs_jit
def test_fused_attention_has_both_products_and_no_scores_in_its_floor(profiled):
    net = Network("float32")
    scores = net.matmul(net.input(2, 400, 8), net.input(2, 8, 400))
    masked = net.elementwise("ADD", net.reshape(scores, 1, 2, 400, 400), net.input(400))
    probabilities = net.reshape(net.softmax(masked, beta=1.0), 2, 400, 400)
    first, *others = profiled(net.model(net.matmul(probabilities, net.input(2, 400, 8))))["layers"]
    assert [layer["fused_into"] for layer in others] == [None, 0, 0, None, 0]
    assert first["traffic_bytes"] == 4 * (4 * 2 * 400 * 8 + 400)
    assert first["floor_seconds"] == 2 * (2 * 400 * 400 * 8) / 100


@needs_jit
def test_a_composite_is_one_layer_with_all_its_work(profiled):
    body, main = GraphBuilder(), GraphBuilder()
    result = dense(body, dense(body, body.input(tensor((3, 8))), 8), 8)
    options = {"name": "two", "composite_attributes": b"\0", "decomposition_subgraph_index": 1}
    y = main.operator("STABLEHLO_COMPOSITE", [tensor((3, 8))], tensor((3, 8)), **options)
    found = profiled(model_of(main.build(y), body.build(result)))
    (layer,) = found["layers"]
    assert (layer["operator"], layer["ran"], found["folded"]) == (
        "STABLEHLO_COMPOSITE",
        "native",
        0,
    )
    assert layer["multiply_adds"] == 2 * 3 * 8 * 8


@needs_jit
def test_a_loop_counts_each_iteration(profiled):
    found = profiled(loop_model(lambda body, i, x: [dense(body, x, 8)], tensor((3, 8)), end=7))
    (layer,) = found["layers"]
    assert (layer["operator"], layer["multiply_adds"]) == ("WHILE", 7 * 3 * 8 * 8)


@needs_jit
def test_rates_are_measured_for_what_the_model_needs(qrt):
    found = qrt("profile", INT8, "--runs", 1, "--json").json
    assert list(found["peak_multiply_adds_per_second"]) == ["int8"]
    assert list(found["peak_bytes_per_second"]) == ["16384"]
    convolution, rate = found["layers"][1], found["peak_multiply_adds_per_second"]["int8"]
    assert convolution["floor_seconds"] >= convolution["multiply_adds"] / rate > 0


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
