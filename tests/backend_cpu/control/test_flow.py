import _thread
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.runtime.executor import plan_for
from tests.kit import assert_matches_peer, constant, litert_only, model_of, tensor
from tests.runtime.models import counted_loop, doubled, floats, grown, one_step

X = floats(1, -2)
PAIR = tensor((1, 2))
NEGATE, SQUARE, ABSOLUTE = (one_step(name, [PAIR], PAIR) for name in ("NEG", "SQUARE", "ABS"))
TRANSPOSE = one_step("TRANSPOSE", [PAIR, constant([1, 0])], tensor((2, 1)))


def if_model(then, otherwise, condition=None):
    inputs = [condition or tensor((), "bool"), PAIR]
    main = one_step("IF", inputs, PAIR, then_subgraph_index=1, else_subgraph_index=2)
    return model_of(main, then, otherwise)


def composite(callee):
    options = {
        "name": "test.step",
        "composite_attributes": b"\0",
        "decomposition_subgraph_index": callee,
    }
    return one_step("STABLEHLO_COMPOSITE", [PAIR], PAIR, **options)


def is_static(model, *inputs):
    return not plan_for(qrt.Executor(model, jit=False), inputs)[0].configured.dynamic


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize("otherwise", [SQUARE, TRANSPOSE], ids=["same shape", "another shape"])
def test_if(condition, otherwise):
    assert_matches_peer(if_model(NEGATE, otherwise), np.array(condition), X)


@pytest.mark.parametrize("count", [0, 1, 12])
@pytest.mark.parametrize("step", [doubled, grown])
def test_while(step, count):
    assert_matches_peer(counted_loop(step), np.array(count, np.int32), X)


def test_stablehlo_while():
    assert_array_equal(
        qrt.Executor(counted_loop(doubled, name="STABLEHLO_WHILE")).run(3, X)[0], 8 * X
    )


@litert_only
@pytest.mark.parametrize("index", [-2, 0, 1, 2, 3])
def test_case(index):
    inputs = [tensor((), "int32"), PAIR]
    main = one_step("STABLEHLO_CASE", inputs, PAIR, branch_subgraph_indices=(1, 2, 3))
    assert_matches_peer(model_of(main, NEGATE, SQUARE, ABSOLUTE), np.array(index, np.int32), X)


@litert_only
def test_composite():
    assert_matches_peer(model_of(composite(1), composite(2), SQUARE))


def test_shapes_are_static_where_that_is_proven():
    assert is_static(if_model(NEGATE, SQUARE), True, X)
    assert is_static(if_model(NEGATE, TRANSPOSE, constant(False)), X)
    assert is_static(counted_loop(doubled), 3, X)
    assert not is_static(if_model(NEGATE, TRANSPOSE), True, X)
    assert not is_static(counted_loop(grown), 3, X)


def test_a_branch_that_cannot_take_the_shapes_only_fails_when_taken():
    misfit = one_step("RESHAPE", [PAIR, constant([3])], tensor((3,)))
    executor = qrt.Executor(if_model(NEGATE, misfit))
    assert_array_equal(executor.run(True, X)[0], -X)
    with pytest.raises(qrt.ModelError, match=r"IF.*RESHAPE"):
        executor.run(False, X)


@pytest.mark.parametrize(
    "model, inputs, message",
    [
        (
            if_model(NEGATE, one_step("NEG", [tensor((1, 2), "int32")], PAIR)),
            (True, X),
            "graph 2 takes",
        ),
        (
            if_model(NEGATE, one_step("CAST", [PAIR], tensor((1, 2), "int8"))),
            (True, X),
            "graph 2 gives",
        ),
        (if_model(NEGATE, NEGATE, tensor((2,), "bool")), ([True, True], X), "must be one value"),
    ],
    ids=["input", "output", "condition"],
)
def test_faulty_calls_are_refused(model, inputs, message):
    with pytest.raises(qrt.ModelError, match=message):
        qrt.Executor(model).run(*inputs)


def test_ctrl_c_stops_an_endless_loop():
    executor = qrt.Executor(counted_loop(doubled))
    executor.run(1, X)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        executor.run(-1, X)
    assert_array_equal(executor.run(2, X)[0], 4 * X)


def test_nesting_runs_up_to_its_limit():
    def nested(depth):
        return model_of(*(composite(level + 1) for level in range(depth)), NEGATE)

    depth = qrt.limits.nesting
    assert_array_equal(qrt.Executor(nested(depth), jit=False).run(X)[0], -X)
    with pytest.raises(qrt.LimitError, match="nesting"):
        qrt.Executor(nested(depth + 1))
