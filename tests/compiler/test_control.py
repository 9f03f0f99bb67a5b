"""Loops, branches and state as native steps."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from tests.backend_cpu.control.test_flow import NEGATE, SQUARE, TRANSPOSE, composite, if_model
from tests.compiler.harness import assert_native, assert_native_on, kinds_of_steps
from tests.kit import GraphBuilder, constant, model_of, random_array, tensor
from tests.runtime.models import accumulator, counted_loop, doubled, floats, grown, handle

pytest.importorskip("llvmlite")

X, INDEX = floats(1, -2), tensor((), "int32")


def counts(*numbers):
    return [[np.int32(number), X] for number in numbers]


def loop_model(step, *variables, end=5):
    """Counts i up to `end`, and applies `step(body, i, *variables)`."""

    def start():
        graph = GraphBuilder()
        return graph, [graph.input(x) for x in (INDEX, *variables)]

    condition, (i, *_) = start()
    going = condition.operator("LESS", [i, constant(end)], tensor((), "bool"))
    body, (i, *own) = start()
    following = body.operator("ADD", [i, constant(1)], INDEX), *step(body, i, *own)
    main = GraphBuilder()
    operands, options = (
        [constant(0), *variables],
        {"cond_subgraph_index": 1, "body_subgraph_index": 2},
    )
    _, *results = main.operator("WHILE", operands, [INDEX, *variables], **options)
    return model_of(main.build(*results), condition.build(going), body.build(*following))


def test_loops_and_branches_are_one_plan():
    assert assert_native_on(counted_loop(doubled), counts(3, 0, 1)) == 1
    assert assert_native_on(counted_loop(grown), counts(3, 0, 40)) == 1
    for otherwise in SQUARE, TRANSPOSE:
        runs = [[np.array(flag), X] for flag in (True, False, True)]
        assert assert_native_on(if_model(NEGATE, otherwise), runs) == 1


def test_a_loop_that_outgrows_its_room_is_planned_again():
    assert assert_native_on(counted_loop(grown), counts(3, 200, 70)) == 2


def test_variables_that_swap_keep_their_values():
    def step(body, i, a, b, c):
        return b, body.operator("ADD", [a, b], tensor((40,))), a

    assert_native(loop_model(step, *[tensor((40,))] * 3))


def test_a_nested_loop_starts_anew_in_each_outer_iteration():
    def graph_of(*operands):
        graph = GraphBuilder()
        return graph, *map(graph.input, operands)

    def looping(graph, x, body):
        options = {"cond_subgraph_index": 1, "body_subgraph_index": body}
        return graph.operator("WHILE", [constant(0), x], [INDEX, tensor((1, 2))], **options)[1]

    condition, i, _ = graph_of(INDEX, tensor((1, 2)))
    graphs = [condition.build(condition.operator("LESS", [i, constant(3)], tensor((), "bool")))]
    for step in (lambda graph, x: looping(graph, x, 3)), doubled:
        body, i, x = graph_of(INDEX, tensor((1, 2)))
        graphs.append(body.build(body.operator("ADD", [i, constant(1)], INDEX), step(body, x)))
    main, x = graph_of(tensor((1, 2)))
    model = model_of(main.build(looping(main, x, 2)), *graphs)
    assert_native(model, X)
    assert_array_equal(qrt.Executor(model).run(X)[0], X * 2**9)


def test_invariant_work_runs_before_the_loop():
    def step(body, i, x, weights):
        squared = body.operator("MUL", [weights, weights], tensor((24, 24)))
        return body.operator("FULLY_CONNECTED", [x, squared, None], tensor((1, 24))), weights

    model = loop_model(step, tensor((1, 24)), tensor((24, 24)), end=2)
    assert_native(model, tolerance=1e-4)
    kinds = kinds_of_steps(model)
    assert kinds.index("Pack") < kinds.index("Jump") < kinds.index("Matmul")


def row_of(body, table, i):
    begin = body.operator("PACK", [i, constant(0)], tensor((2,), "int32"), values_count=2)
    return body.operator("SLICE", [table, begin, constant([1, 8])], tensor((1, 8)))


def test_work_on_a_row_that_the_counter_picks_stays_in_the_loop():
    def step(body, i, total, last, table):
        row = row_of(body, table, i)
        squared = body.operator("MUL", [row, row], tensor((1, 8)))
        return body.operator("ADD", [total, squared], tensor((1, 8))), row, table

    model = loop_model(step, tensor((1, 8)), tensor((1, 8)), tensor((5, 8)))
    zeros, table = np.zeros((1, 8), "f"), random_array((5, 8))
    total, last, _ = qrt.Executor(model).run(zeros, zeros, table)
    np.testing.assert_allclose(total[0], (table**2).sum(0), rtol=1e-5)
    assert_array_equal(last[0], table[4])


def test_a_variable_that_starts_empty_keeps_its_memory_through_the_loop():
    def step(body, i, rows, x):
        x = body.operator("SOFTMAX", [x], tensor((200, 8)), beta=1.0)
        first = body.operator("SLICE", [x, constant([0, 0]), constant([1, 8])], tensor((1, 8)))
        return body.operator("CONCATENATION", [rows, first], tensor((1, 8)), axis=0), x

    model = loop_model(step, tensor((0, 8)), tensor((200, 8)))
    assert assert_native_on(model, [[np.zeros((0, 8), "f"), random_array((200, 8))]]) == 1


def bytes_written_in_loops(model):
    plan, _ = qrt.runtime.executor.plan_for(qrt.Executor(model), [np.zeros((500, 8), "f")])
    (first, last), buffers = plan.manifest.loops[0].rows, plan.linked.image.buffers
    inside = (step for step in plan.manifest.steps if first <= step.row <= last)
    return {(at, int(buffers[at]["nbytes"])) for step in inside for at in step.writes}


def test_a_row_stored_by_slices_and_a_concatenation_is_an_update_in_place():
    def step(body, i, rows):
        def pair(first, second):
            return body.operator(
                "PACK", [first, constant(second)], tensor((2,), "int32"), values_count=2
            )

        row = body.operator("SLICE", [rows, pair(i, 0), constant([1, 8])], tensor((1, 8)))
        after = body.operator("ADD", [i, constant(1)], INDEX)
        parts = [
            body.operator("SLICE", [rows, constant([0, 0]), pair(i, -1)], tensor((1, 8))),
            body.operator("EXP", [row], tensor((1, 8))),
            body.operator("SLICE", [rows, pair(after, 0), constant([-1, -1])], tensor((1, 8))),
        ]
        return [body.operator("CONCATENATION", parts, tensor((500, 8)), axis=0)]

    model = loop_model(step, tensor((500, 8)), end=500)
    assert_native(model)
    assert len([at for at, nbytes in bytes_written_in_loops(model) if nbytes > 1000]) == 1


def cache_model(*, reads_old_value=False):
    """Writes a row into "cache", and sums the new cache, or the old."""
    graph = GraphBuilder()
    cache, row = (
        graph.input(tensor((6, 40), name="cache")),
        graph.input(tensor((1, 40), name="row")),
    )
    start = graph.input(tensor((2,), "int32", name="start"))
    new = graph.operator("DYNAMIC_UPDATE_SLICE", [cache, row, start], tensor((6, 40), name="new"))
    summed = graph.operator(
        "SUM", [cache if reads_old_value else new, constant([0])], tensor((40,), name="sum")
    )
    return model_of(graph.build(new, summed), signatures={"step": 0})


@pytest.mark.parametrize("start", [[0, 0], [5, 0], [9, 3], [-(2**31), 2**31 - 1]])
def test_an_update_stays_inside(start):
    assert_native(cache_model(), random_array((6, 40)), random_array((1, 40)), np.int32(start))


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("reads_old_value", [False, True])
def test_feedback_is_what_handing_the_output_back_would_give(jit, reads_old_value):
    model, cache = cache_model(reads_old_value=reads_old_value), np.zeros((6, 40), "f")
    plain, fed = (
        qrt.Executor(model, jit=False),
        qrt.Executor(model, jit=jit, feedback={"new": "cache"}),
    )
    assert [x.name for x in (*fed.inputs, *fed.outputs)] == ["row", "start", "sum"]
    for position in range(4):
        inputs = random_array((1, 40), seed=position), np.int32([position, 0])
        cache, expected = plain.run(cache, *inputs)
        np.testing.assert_allclose(fed.run(*inputs)[0], expected, atol=1e-5)
        fed = pickle.loads(pickle.dumps(fed))
    assert_array_equal(
        fed.with_signature("step", feedback={"new": "cache"}).save_state()["feedback/cache"], cache
    )
    fed.reset_state()
    assert not fed.save_state()["feedback/cache"].any()


def test_a_fed_back_cache_is_copied_only_if_its_old_value_is_needed():
    inputs, feedback = (np.zeros((1, 40), "f"), np.int32([0, 0])), {"new": "cache"}
    assert "Copy" not in kinds_of_steps(cache_model(), *inputs, feedback=feedback)
    assert "Copy" in kinds_of_steps(cache_model(reads_old_value=True), *inputs, feedback=feedback)


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        ({"new": "kache"}, "no such input"),
        ({"new": "start"}, "one type"),
        (["new"], "must be a dict"),
    ],
)
def test_wrong_feedback_is_refused(feedback, message):
    with pytest.raises(qrt.InputError, match=message):
        qrt.Executor(cache_model(), feedback=feedback)


def test_a_streaming_model_is_native_and_sets_itself_up_once():
    assert_native(accumulator(), X)
    assert set(kinds_of_steps(accumulator())) <= {"Map", "Copy"}


def test_a_run_that_a_guard_stops_changes_the_state_only_once():
    setup, graph = GraphBuilder(), GraphBuilder()
    setup.operator("ASSIGN_VARIABLE", [handle(setup), constant([0])], [])
    graph.operator("CALL_ONCE", [], [], init_subgraph_index=1)
    total = handle(graph)
    runs = graph.operator("READ_VARIABLE", [total], tensor((1,), "int32"))
    graph.operator(
        "ASSIGN_VARIABLE",
        [total, graph.operator("ADD", [runs, constant([1])], tensor((1,), "int32"))],
        [],
    )
    numbers = graph.operator("RANGE", [constant(0), INDEX, constant(1)], tensor((1,), "int32"))
    executor = qrt.Executor(model_of(graph.build(numbers), setup.build()))
    assert [executor.run(count)[0].size for count in (3, 9000, 4)] == [3, 9000, 4]
    assert executor.save_state()["variable/total"].tolist() == [3]


def test_a_composite_is_inlined_and_fuses():
    assert kinds_of_steps(model_of(composite(1), composite(2), SQUARE)) == ["Map"]


def test_a_bad_index_in_a_loop_names_its_operators():
    def step(body, i, x, table):
        return body.operator("GATHER", [table, i], tensor((2,))), table

    model = loop_model(step, tensor((2,)), tensor((3, 2)))
    with pytest.raises(
        qrt.InputError, match=r"WHILE.*GATHER.*index 3 is outside an axis of size 3"
    ):
        qrt.Executor(model).run(np.zeros(2, "f"), np.zeros((3, 2), "f"))
