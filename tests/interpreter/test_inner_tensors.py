"""An inner tensor has the value of the run that gave the outputs, and costs nothing unless read."""

from unittest.mock import MagicMock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt import interpreter as ours
from qrt.runtime.instance import Instance
from qrt.runtime.state import State
from tests.interpreter.calls import BATCH, FLAT, FREE, HIDDEN, INPUT, X, ran, ready, resized, run
from tests.kit import (
    PEER,
    GraphBuilder,
    assert_same,
    constant,
    model_of,
    peer_interpreter,
    tensor,
)
from tests.runtime.models import (
    accumulator,
    floats,
    handle,
    recurrent,
)


@pytest.fixture
def runs(monkeypatch):
    """How many tensors each run of a plan returned."""
    counts, link = [], Instance.__init__

    def spy(self, *arguments):
        link(self, *arguments)
        start = self.start
        self.start = lambda: counts.append(len(self.outputs)) or start()

    monkeypatch.setattr(Instance, "__init__", spy)
    return counts


def test_an_inner_tensor_has_the_last_runs_value():
    peer = ready(peer_interpreter(FREE, experimental_preserve_all_tensors=True))
    it = ran(ready(ours.Interpreter(model_content=FREE, numerics=PEER)), X)
    it.tensor(INPUT)()[:] = 0
    it.set_tensor(INPUT, BATCH[:1])
    for index in (HIDDEN, FLAT):
        assert_same(it.get_tensor(index), ran(peer, X).get_tensor(HIDDEN))
    assert_same(ran(it).get_tensor(HIDDEN), ran(peer, BATCH[:1]).get_tensor(HIDDEN))


def test_an_inner_tensor_costs_one_more_run_once_and_nothing_when_unread(runs):
    it = ours.Interpreter(model_content=FREE)
    for _ in range(3):
        ran(ready(resized(it, [1, 6])), X).get_tensor(HIDDEN)
    assert runs == [1, 2, 2, 2]
    ran(ran(it))
    assert runs[-1] == 1


@pytest.mark.parametrize("model, name", [(recurrent, "hidden"), (accumulator, "before")])
@pytest.mark.parametrize("steps", [1, 3])
def test_reading_an_inner_tensor_leaves_the_state_alone(model, name, steps):
    it, x = ready(ours.Interpreter(model_content=model())), floats(0.5, -1)
    executor = qrt.Executor(model(), outputs=[it.get_output_details()[0]["index"], name])
    for _ in range(steps):
        ran(it, x)
        inner = executor.run(x)[name]
    index = next(d["index"] for d in it.get_tensor_details() if d["name"] == name)
    assert_same(it.get_tensor(index), inner)
    assert_same(run(it, x), executor.run(x)[0])


def test_an_inner_tensor_of_random_numbers_is_the_one_that_was_drawn():
    graph = GraphBuilder()
    drawn = graph.operator("RANDOM_UNIFORM", [constant([4])], tensor((4,)))
    model = graph.model(graph.operator("NEG", [drawn], tensor((4,))))
    it = ready(ours.Interpreter(model_content=model))
    assert_array_equal(-run(it), it.get_tensor(drawn))


def test_a_late_read_replays_from_a_checkpoint_and_no_run_takes_a_snapshot(monkeypatch):
    snapshots, snapshot = [], State.snapshot
    monkeypatch.setattr(State, "snapshot", lambda self: snapshots.append(1) or snapshot(self))
    it = ready(ours.Interpreter(model_content=accumulator()))
    (before,) = (x["index"] for x in it.get_tensor_details() if x["name"] == "before")
    for _ in range(200):
        ran(it, floats(1, 1))
    assert len(snapshots) < 5
    assert_array_equal(it.get_tensor(before), floats(200, 201))
    assert_array_equal(ran(it).get_tensor(before), floats(201, 202))


def test_signatures_in_turn_share_a_checkpoint_and_keep_their_own_last_runs(monkeypatch):
    snapshots, snapshot = [], State.snapshot
    monkeypatch.setattr(State, "snapshot", lambda self: snapshots.append(1) or snapshot(self))
    it = ours.Interpreter(model_content=accumulator())
    add, peek = it.get_signature_runner("add"), it.get_signature_runner("peek")
    for step in range(1, 21):
        peek()
        add(x=floats(step, 0))
    assert len(snapshots) == 1

    def read(name, graph):
        (at,) = (x["index"] for x in it.get_tensor_details(graph) if x["name"] == name)
        return it.get_tensor(at, graph).tolist()

    assert read("before", 1) == [[191, 2]]
    assert read("after", 0) == [[211, 2]]
    assert_array_equal(add(x=floats(1, 1))["after"], floats(212, 3))
    assert read("before", 0) == [[211, 2]]


def test_a_stream_of_changing_lengths_takes_no_snapshot_on_each_run(monkeypatch):
    setup, graph = GraphBuilder(), GraphBuilder()
    setup.operator("ASSIGN_VARIABLE", [handle(setup), constant([0.0])], [])
    graph.operator("CALL_ONCE", [], [], init_subgraph_index=1)
    before = graph.operator("READ_VARIABLE", [handle(graph)], tensor((1,)))
    added = graph.operator("SUM", [tensor((2,), signature=(-1,)), constant([0])], tensor(()))
    after = graph.operator("ADD", [before, added], tensor((1,)))
    graph.operator("ASSIGN_VARIABLE", [handle(graph), after], [])
    snapshots, snapshot = [], State.snapshot
    monkeypatch.setattr(State, "snapshot", lambda self: snapshots.append(1) or snapshot(self))
    it = ours.Interpreter(model_content=model_of(graph.build(after), setup.build()))
    for length in range(16, 0, -1):
        it.resize_tensor_input(it.get_input_details()[0]["index"], [length])
        ran(ready(it), np.ones(length, "f"))
    for _ in range(110):  # which earn the last length an exact plan
        ran(it)
    assert len(snapshots) == 1
    assert (it.get_tensor(before), it.get_tensor(after)) == (245, 246)


def test_an_inner_tensor_after_an_interrupted_run(monkeypatch):
    it = ready(ours.Interpreter(model_content=FREE))
    expected = ran(ready(ours.Interpreter(model_content=FREE)), X).get_tensor(HIDDEN)
    ran(it, BATCH[:1]).set_tensor(INPUT, X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            it._session, "lock", MagicMock(**{"__enter__.side_effect": KeyboardInterrupt})
        )
        it.invoke()
    assert_array_equal(ran(it).get_tensor(HIDDEN), expected)
