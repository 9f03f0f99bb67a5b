from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.backend_cpu.custom import user_operators
from qrt.backend_cpu.registry import registrations
from qrt.format import load
from qrt.runtime.executor import plan_for
from tests.kit import GraphBuilder, one_operator, tensor

X = np.array([1, -2, 3], np.float32)


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    while user_operators:
        del registrations()[user_operators.pop()]


def between_builtins(name, **options):
    graph = GraphBuilder()
    x = graph.operator("NEG", [tensor((3,))], tensor((3,)))
    y = graph.operator(name, [x], tensor((3,)), **options)
    return graph.model(graph.operator("NEG", [y], tensor((3,))), x)


@pytest.mark.parametrize("shapes", [None, lambda op: [op.inputs[0].shape]])
def test_a_function_runs_with_its_options(shapes):
    def scale(operator, x):
        x *= operator.options["factor"]  # the arrays are the function's own
        return x

    qrt.register_operator("Scale", scale, shapes=shapes)
    executor = qrt.Executor(between_builtins("Scale", factor=2.5))
    assert_array_equal(list(executor.run(X)), [2.5 * X, -X])
    assert bool(plan_for(executor, [X])[0].configured.dynamic) == (shapes is None)


def test_a_flex_operator_with_outputs_of_any_size():
    qrt.register_operator("FlexUnique", lambda _, x: np.unique(x, return_inverse=True))
    model = one_operator("FlexUnique", [tensor((3,))], [tensor((1,)), tensor((3,), "int32")])
    values, positions = qrt.Executor(model).run([5.0, 4.0, 5.0])
    assert (values.tolist(), positions.tolist(), positions.dtype) == ([4, 5], [1, 0, 1], np.int32)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda _, x: (x, x), "must return 1 arrays, not 2"),
        (lambda _, x: None, "not 0"),
        (lambda _, x: x * 1j, "returned complex64 for an output of float32"),
        (lambda _, x: x[:2], r"returned shapes \[\(2,\)\]"),
    ],
)
def test_wrong_results_are_refused(function, message):
    qrt.register_operator("Wrong", function, shapes=lambda _: [(3,)])
    with pytest.raises(qrt.InputError, match=f"Wrong.*{message}"):
        qrt.Executor(between_builtins("Wrong")).run(X)


def test_a_custom_operator_is_not_taken_for_its_builtin_namesake():
    model = load(one_operator("Custom", [tensor((3,))], tensor((3,))))
    (graph,) = model.graphs
    graph = replace(graph, operators=(replace(graph.operators[0], name="WHILE"),))
    with pytest.raises(qrt.UnsupportedError, match="WHILE"):
        qrt.Executor(replace(model, graphs=(graph,)))


def test_what_is_no_function_or_no_shape_is_refused():
    with pytest.raises(qrt.InputError, match="a function as shapes"):
        qrt.register_operator("Wrong", lambda _, x: x, shapes=[(3,)])
    qrt.register_operator("Wrong", lambda _, x: x, shapes=lambda _: [(-1,)])
    with pytest.raises(qrt.Error, match="negative size"):
        qrt.Executor(between_builtins("Wrong")).run(X)
