import numpy as np
import pytest

import qrt
from qrt.runtime.executor import plan_for
from tests.kit import PEER, assert_same, constant, one_operator, random_array, run_peer, tensor
from tests.runtime.models import accumulator, classifier, difference_and_product, recurrent


@pytest.mark.parametrize(
    "options, planned_batch",
    [
        ({}, 1),
        ({"built_in_batch": False}, 1),
        ({"free": True}, 1),
        ({"free": True, "built_in_batch": False}, 5),
    ],
)
def test_a_batch_equals_single_runs(options, planned_batch):
    model, batch = classifier(**options), random_array((5, 6), "int8")
    singles = np.concatenate([run_peer(model, sample[None])[0] for sample in batch])
    executor = qrt.Executor(model, numerics=PEER)
    assert_same(executor.run(batch)[0], singles)
    assert plan_for(executor, [batch])[1][0].shape == (planned_batch, 6)


@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_results_without_a_batch_axis_gain_one(axes):
    model = one_operator("SUM", [tensor((1, 3)), constant(axes)], tensor(()))
    batch = random_array((4, 3))
    assert_same(qrt.Executor(model).run(batch)[0], batch[:, None].sum(tuple(np.add(axes, 1))))


def test_an_input_of_one_sample_goes_with_each():
    a, b = random_array((4, 3)), random_array((1, 3), seed=1)
    assert_same(qrt.Executor(difference_and_product((1, 3))).run(a, b)[0], a - b)


def test_a_lone_dimension_is_a_length():
    model = one_operator("SUM", [tensor((1,)), constant([0])], tensor(()))
    assert qrt.Executor(model).run([1.0, 2.0, 3.0])[0].tolist() == 6


@pytest.mark.parametrize("free", [False, True])
def test_a_sample_of_another_size_is_not_passed_off_as_several(free):
    executor = qrt.Executor(classifier(free=free, built_in_batch=False))
    with pytest.raises(qrt.InputError, match=r"cannot take \[1, 12\].*one result per sample"):
        executor.run(random_array((1, 12), "int8"))


def test_a_fixed_dimension_may_change_where_the_graph_allows_it():
    a, b = random_array((1, 7)), random_array((1, 7), seed=1)
    assert_same(qrt.Executor(difference_and_product((1, 3))).run(a, b)[0], a - b)


def test_batches_of_unlike_sizes_are_refused():
    with pytest.raises(qrt.InputError, match=r"cannot take \[4, 3\].*cannot take \[2, 3\]"):
        qrt.Executor(difference_and_product((1, 3))).run(np.ones((4, 3)), np.ones((2, 3)))


def test_results_of_unlike_shapes_are_refused():
    model = one_operator("WHERE", [tensor((1, 2), "bool")], tensor((1, 2), "int64"))
    with pytest.raises(qrt.InputError, match="run each alone"):
        qrt.Executor(model).run([[True, True], [True, False]])


@pytest.mark.parametrize("model", [recurrent, accumulator])
def test_a_stateful_model_refuses_a_batch(model):
    with pytest.raises(qrt.InputError, match="keeps state for one sample, so a batch of 3"):
        qrt.Executor(model()).run(np.ones((3, 2)))
