"""A run on the last run's shapes takes few Python calls, and skips no check for that."""

import sys

import numpy as np
import pytest

import qrt
from qrt.interpreter import Interpreter
from tests.kit import assert_same, random_array
from tests.runtime.models import accumulator, classifier, difference_and_product, floats

pytest.importorskip("llvmlite")

A, B = random_array((2, 3), seed=1), random_array((2, 3), seed=2)


def python_calls(function):
    """Within its third call."""
    function(), function()
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(before)
    return events.count("call") - 1


def test_the_executor_takes_three_calls():
    run = qrt.Executor(difference_and_product()).run
    assert python_calls(lambda: run(A, B)) == 3
    assert python_calls(lambda: run(b=B, a=A)) == 4


@pytest.mark.parametrize(
    "model, x, calls",
    [(classifier, random_array((1, 6), "int8"), 8), (accumulator, floats(1, 2), 9)],
)
def test_the_drop_in_takes_two_or_three_calls_for_each_method(model, x, calls):
    it = Interpreter(model_content=model())
    it.allocate_tensors()
    source, result = it.get_input_details()[0]["index"], it.get_output_details()[0]["index"]
    assert (
        python_calls(lambda: (it.set_tensor(source, x), it.invoke(), it.get_tensor(result)))
        == calls
    )


@pytest.mark.parametrize(
    "b",
    [B.astype("d"), B.astype(">f"), B.tolist(), np.ma.array(B), B.T.copy().T, B[::-1][::-1]],
    ids=["float64", "big-endian", "list", "subclass", "Fortran order", "view"],
)
def test_other_forms_of_an_input_between_plain_ones(b):
    run = qrt.Executor(difference_and_product()).run
    for _ in range(2):
        assert_same(run(B, A)[0], B - A)
        assert_same(run(A, b)[0], A - B)


def test_a_refused_call_changes_no_state():
    run = qrt.Executor(accumulator()).run
    run(floats(1, 1))
    for inputs in [], [floats(1, 1)] * 2, [floats(1, 1)[0]], [floats(1, 1).view("i")]:
        with pytest.raises(qrt.InputError):
            run(*inputs)
    assert_same(run(floats(1, 1))[0], floats(3, 4))


def test_both_apis_follow_shapes_that_come_back():
    """They pass through exact plans and a bucket's, and sometimes run twice."""
    model = classifier(free=True, built_in_batch=False)
    it, run, numpy = (
        Interpreter(model_content=model),
        qrt.Executor(model).run,
        qrt.Executor(model, jit=False),
    )
    source, result = it.get_input_details()[0]["index"], it.get_output_details()[0]["index"]
    for seed, rows in enumerate(np.random.default_rng(0).integers(1, 6, 80).tolist()):
        x = random_array((rows, 6), "int8", seed=seed)
        it.resize_tensor_input(source, x.shape)
        it.allocate_tensors()
        if seed % 3:
            it.set_tensor(source, x)
        else:
            it.tensor(source)()[...] = x
        it.invoke()
        assert_same(it.get_tensor(source), x)
        assert_same(it.get_tensor(result), numpy.run(x)[0])
        assert_same(run(x)[0], numpy.run(x)[0])
