"""What a small file can ask of a run is bounded, and real work is let through."""

import itertools
import types

import numpy as np
import pytest

import qrt
import qrt.compiler.memory.arena
from qrt.backend_cpu.control.flow import FREE_ITERATIONS
from qrt.backend_cpu.layer import Layer
from qrt.interpreter import Interpreter
from qrt.limits import limits
from tests.kit import GraphBuilder, constant, model_of, one_operator, tensor, variable
from tests.runtime.models import classifier, counted_loop, doubled, floats, one_step

PAIR = tensor((1, 2))
X = floats(1, -2)


def refused(limit, model, *inputs):
    for jit in (False, True):
        with pytest.raises(qrt.LimitError, match=f"limits.{limit},"):
            qrt.Executor(model, jit=jit).run(*inputs)


def filled(sizes, count=1):
    graph = GraphBuilder()
    sizes = graph.input(sizes) if sizes.data is None else graph.add(sizes)
    results = [graph.operator("FILL", [sizes, constant(1.0)], PAIR) for _ in range(count)]
    return graph.model(*results)


def enlarged(side, name, *constants, **options):
    """One pixel, resized, and then an operator."""
    graph, image = GraphBuilder(), tensor((1, 1, 1, 1))
    large = graph.operator("RESIZE_NEAREST_NEIGHBOR", [image, constant([side, side])], image)
    options |= {"padding": "SAME", "stride_w": 1, "stride_h": 1}
    return graph.model(graph.operator(name, [large, *constants], image, **options))


def test_a_result_is_judged_before_it_is_made():
    huge = [2**20, 2**20]
    refused("tensor_bytes", filled(constant(huge)))
    refused("tensor_bytes", filled(tensor((2,), "int32")), huge)
    refused("tensor_bytes", one_operator("TILE", [PAIR, constant(huge)], [PAIR]), X)


def test_inputs_and_results_that_depend_on_data_count(monkeypatch):
    monkeypatch.setattr(limits, "tensor_bytes", 400)
    refused(
        "tensor_bytes", one_operator("SHAPE", [PAIR], [tensor((), "int32")]), floats(*[0] * 101)
    )
    outputs = [tensor((), "int8"), tensor((), "int64")]
    unique = one_operator("UNIQUE", [tensor((1,), "int8")], outputs, idx_out_type="INT64")
    refused("tensor_bytes", unique, np.zeros(51, np.int8))


def test_a_loop_cannot_grow_a_tensor_for_ever(monkeypatch):
    monkeypatch.setattr(limits, "tensor_bytes", 1000)
    model = counted_loop(lambda body, x: body.operator("CONCATENATION", [x, x], PAIR))
    refused("tensor_bytes", model, -1, X)


@pytest.mark.parametrize("folded", [True, False])
def test_results_outside_the_arena_count_together(folded, monkeypatch):
    monkeypatch.setattr(limits, "arena_bytes", 10_000)
    sizes, inputs = (constant([1000]), []) if folded else (tensor((1,), "int32"), [[1000]])
    executor = qrt.Executor(filled(sizes, 2))
    for _ in range(3):
        assert executor.run(*inputs)[1].shape == (1000,)
    refused("arena_bytes", filled(sizes, 3), *inputs)


@pytest.mark.parametrize(
    "model",
    [
        enlarged(20_000, "MAX_POOL_2D", filter_width=30, filter_height=30),
        enlarged(4000, "CONV_2D", constant(np.ones((1, 40, 40, 1), "f"))),
        enlarged(4000, "MAX_POOL_2D", filter_width=2**20, filter_height=2**20),
    ],
    ids=["large picture", "convolution", "large window"],
)
def test_a_small_file_cannot_ask_for_minutes(model):
    refused("work", model, np.ones((1, 1, 1, 1), "f"))


def test_a_small_model_may_do_much_work():
    """SRCNN, enlarging fourfold: 73 KB of data and 15 billion multiply-adds."""
    graph, image = GraphBuilder(), tensor((1, 128, 128, 1), "int8", 1)
    x = graph.operator("RESIZE_BILINEAR", [image, constant([512, 512])], image)
    for shape in (64, 9, 9, 1), (32, 5, 5, 64), (1, 5, 5, 32):
        weights = constant(np.ones(shape, np.int8), 1)
        x = graph.operator("CONV_2D", [x, weights], image, padding="SAME", stride_w=1, stride_h=1)
    interpreter = Interpreter(model_content=graph.model(x), jit=False)
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [1, 512, 512, 1]


def test_more_data_earns_more_work(monkeypatch):
    monkeypatch.setattr(limits, "work", 10_000)
    model = one_operator("NEG", [PAIR], [PAIR])
    refused("work", model, np.ones((1, 20_000), "f"))
    assert qrt.Executor(model).run(np.ones((1, 200_000), "f"))[0].min() == -1


def test_calls_count_as_often_as_they_are_made():
    def calling_twice(callee):
        options = {"then_subgraph_index": callee, "else_subgraph_index": callee}
        return one_step("IF", [constant(True), PAIR], PAIR, **options)

    graphs = *map(calling_twice, range(1, 31)), one_step("NEG", [PAIR], PAIR)
    refused("operators", model_of(*graphs), X)


@pytest.fixture
def slow_machine(monkeypatch):
    clock = types.SimpleNamespace(monotonic=itertools.count(step=3).__next__)
    monkeypatch.setattr("qrt.backend_cpu.control.flow.time", clock)
    monkeypatch.setattr("qrt.runtime.instance.time", clock)


def test_an_endless_loop_ends(slow_machine):
    refused("loop_seconds", counted_loop(doubled), -1, X)
    with pytest.raises(qrt.LimitError, match=r"WHILE.*loop_seconds"):
        qrt.Executor(counted_loop(doubled), jit=False).run(-1, X)


@pytest.mark.parametrize("length", [1, 500])
def test_a_loop_over_a_sequence_may_take_any_time(length, slow_machine):
    executor = qrt.Executor(counted_loop(doubled, shape=(length, 2)))
    assert not executor.run(FREE_ITERATIONS + length, np.zeros((length, 2), "f"))[0].any()


@pytest.mark.parametrize(
    "place", [(Layer, "run"), (qrt.compiler.memory.arena, "place"), (np, "zeros")]
)
def test_running_out_of_memory_is_an_error_of_qrt(place, monkeypatch):
    def fail(*arguments, **keywords):
        raise MemoryError

    model, x = classifier(), np.zeros((1, 6), np.int8)
    monkeypatch.setattr(*place, fail)
    with pytest.raises(qrt.LimitError, match="not enough memory"):
        qrt.Executor(model, jit=False).run(x)
    with pytest.raises(qrt.Error, match="not enough memory"):
        interpreter = Interpreter(model_content=model, jit=False)
        interpreter.allocate_tensors()
        interpreter.invoke()


@pytest.mark.parametrize("source", [PAIR, constant(X)])
def test_state_keeps_its_shape(source):
    model = one_operator("NEG", [source], [variable((1,))])
    with pytest.raises(qrt.ModelError, match=r"writes shape \[1, 2\] to state"):
        qrt.Executor(model).run(*[X][: source.data is None])
