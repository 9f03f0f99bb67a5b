import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from tests.kit import GraphBuilder, assert_matches_peer, constant, model_of, tensor
from tests.runtime.models import accumulator, counted_loop, floats, handle

WORDS, NUMBERS = constant(["one", "two", "one"]), constant(np.array([1, 2, 3], np.int64))


def table_model(keys, values, default, queries, *, filled=True):
    def table(graph):
        types = {"key_dtype": keys.type.upper(), "value_dtype": values.type.upper()}
        return graph.operator("HASHTABLE", [], tensor((1,), "resource"), table_id=7, **types)

    setup, main = GraphBuilder("setup"), GraphBuilder()
    if filled:
        setup.operator("HASHTABLE_IMPORT", [table(setup), keys, values], [])
    main.operator("CALL_ONCE", [], [], init_subgraph_index=1)
    shared = table(main)
    found = main.operator("HASHTABLE_FIND", [shared, queries, default], tensor((3,), values.type))
    size = main.operator("HASHTABLE_SIZE", [shared], tensor((1,), "int64"))
    return model_of(main.build(found, size), setup.build())


def stored_and_read(declared):
    graph = GraphBuilder()
    total = handle(graph)
    graph.operator("ASSIGN_VARIABLE", [total, tensor((2,))], [])
    return graph.model(graph.operator("READ_VARIABLE", [total], declared))


def test_variable():
    assert_matches_peer(accumulator())


def test_a_loop_body_updates_a_variable():
    def remember_and_double(body, x):
        total = handle(body)
        body.operator("ASSIGN_VARIABLE", [total, x], [])
        before = body.operator("READ_VARIABLE", [total], tensor((1, 2)))
        body.operator("ASSIGN_VARIABLE", [total, body.operator("NEG", [x], tensor((1, 2)))], [])
        return body.operator("ADD", [before, x], tensor((1, 2)))

    executor = qrt.Executor(counted_loop(remember_and_double))
    assert_array_equal(executor.run(3, floats(1, 2))[0], [[8, 16]])
    assert_array_equal(executor.save_state()["variable/total"], [[-4, -8]])


@pytest.mark.parametrize("declared", [tensor(()), tensor((1,), signature=(-1,))])
def test_a_variable_of_open_shape_follows_its_value(declared):
    executor = qrt.Executor(stored_and_read(declared))
    for value in ([1.0, 2.0], [1.0, 2.0, 3.0]):
        assert executor.run(value)[0].tolist() == value


@pytest.mark.parametrize(
    "declared, message", [(tensor((3,)), "fixes it at"), (tensor((2,), "int32"), "int32")]
)
def test_a_read_must_agree_with_the_value(declared, message):
    with pytest.raises(qrt.ModelError, match=message):
        qrt.Executor(stored_and_read(declared)).run([1.0, 2.0])


def test_a_variable_that_outgrows_its_read_gives_the_first_values():
    setup, main = GraphBuilder("setup"), GraphBuilder()
    setup.operator("ASSIGN_VARIABLE", [handle(setup), constant(floats(1, 2))], [])
    main.operator("CALL_ONCE", [], [], init_subgraph_index=1)
    total = handle(main)
    before = main.operator("READ_VARIABLE", [total], tensor((1, 2)))
    both = main.operator("CONCATENATION", [tensor((1, 2)), before], tensor((2, 2)), axis=0)
    main.operator("ASSIGN_VARIABLE", [total, both], [])
    model = model_of(main.build(both), setup.build())
    assert_matches_peer(model)
    first, second = qrt.Executor(model), qrt.Executor(model)
    first.run(floats(3, 4))
    second.load_state(first.save_state())
    for executor in (first, second):
        assert_array_equal(executor.run(floats(5, 6))[0], [[5, 6], [3, 4]])


def test_a_read_needs_a_value():
    graph = GraphBuilder()
    model = graph.model(graph.operator("READ_VARIABLE", [handle(graph)], tensor((1,))))
    with pytest.raises(qrt.ModelError, match="read before it is assigned"):
        qrt.Executor(model).run()


def test_table_of_strings():
    model = table_model(WORDS, NUMBERS, constant(np.int64(-1)), tensor((3,), "string"))
    assert_matches_peer(model, np.array([b"two", b"six", b"one"]), reference=False)


def test_table_of_numbers():
    model = table_model(NUMBERS, WORDS, constant("?"), tensor((3,), "int64"))
    assert_matches_peer(model, np.array([3, 9, 2], np.int64), reference=False)


@pytest.mark.parametrize(
    "queries, filled, message",
    [(NUMBERS, False, "before it is filled"), (WORDS, True, "other types")],
)
def test_a_table_is_searched_as_it_was_filled(queries, filled, message):
    with pytest.raises(qrt.ModelError, match=message):
        qrt.Executor(table_model(NUMBERS, WORDS, constant("?"), queries, filled=filled)).run()
