import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from tests.kit import GraphBuilder, assert_matches_peer, tensor, variable
from tests.runtime.models import accumulator, classifier, floats, recurrent

X = floats(0.5, -1)
stateful = pytest.mark.parametrize("model", [recurrent, accumulator])


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_variable_tensors_start_as_in_the_peer(type):
    graph = GraphBuilder()
    y = graph.operator("DEQUANTIZE", [variable((2,), type, 0.5, 7)], tensor((2,)))
    assert_matches_peer(graph.model(y))


@stateful
def test_state_carries_over_until_a_reset(model):
    executor = qrt.Executor(model())
    first, second = executor.run(X)[0], executor.run(X)[0]
    assert (first != second).any()
    executor.reset_state()
    assert_array_equal(executor.run(X)[0], first)


@stateful
@pytest.mark.parametrize("runs", [0, 2])
def test_state_goes_through_a_file(model, runs, tmp_path):
    executor = qrt.Executor(model())
    for _ in range(runs):
        executor.run(X)
    state = executor.save_state()
    expected = executor.run(X)[0]
    np.savez(tmp_path / "state.npz", **state)
    for other in (executor, qrt.Executor(model())):
        with np.load(tmp_path / "state.npz") as saved:
            other.load_state(saved)
        assert_array_equal(other.run(X)[0], expected)


@stateful
@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: {},
        lambda state: state | {"other": 1},
        lambda state: {name: array.astype(int) for name, array in state.items()},
        lambda state: {name: array[:, :1] for name, array in state.items()},
    ],
    ids=["missing", "extra", "type", "shape"],
)
def test_a_foreign_state_is_refused_and_nothing_is_lost(model, spoil):
    executor = qrt.Executor(model())
    fresh = executor.save_state()
    executor.run(X)
    present = executor.save_state()
    with pytest.raises(qrt.InputError, match="state"):
        executor.load_state(spoil(fresh))
    np.testing.assert_equal(executor.save_state(), present)


def test_a_model_without_variables_has_an_empty_state():
    assert qrt.Executor(classifier()).save_state() == {}


def test_signatures_share_state():
    add = qrt.Executor(accumulator(), signature="add")
    peek = add.with_signature("peek")
    add.run(x=floats(10, 20))
    assert_array_equal(peek.run()["negated"], [[-11, -22]])


def test_state_counts_against_the_limits(monkeypatch):
    monkeypatch.setenv("QRT_MAX_ARENA_BYTES", "11")
    with pytest.raises(qrt.LimitError, match="state"):
        qrt.Executor(recurrent())


@pytest.mark.parametrize("state", [None, "state.npz", {"ragged": [[1], [2, 3]]}])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(qrt.InputError, match="dict of arrays"):
        qrt.Executor(classifier()).load_state(state)
