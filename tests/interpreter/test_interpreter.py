"""The same calls on qrt and on the peer give the same values or the same type of error."""

import importlib
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt import interpreter as ours
from qrt.runtime.jit import jit_target
from tests.compiler.harness import recorded_plans
from tests.interpreter.calls import (
    BATCH,
    FREE,
    HIDDEN,
    INPUT,
    SCORES,
    WEIGHTS,
    X,
    ran,
    ready,
    resized,
    run,
)
from tests.kit import (
    PEER,
    GraphBuilder,
    assert_same,
    blockwise,
    constant,
    litert_only,
    needs_peer,
    one_operator,
    peer_interpreter,
    random_array,
    sparse,
    tensor,
)
from tests.runtime.models import (
    accumulator,
    classifier,
    counted_loop,
    counting_on,
    difference_and_product,
    floats,
    grown,
    recurrent,
)

ONLY_IN_LITERT = () if PEER == "litert" else ("block_size", "operand_types", "result_types")


def peer_module():
    return importlib.import_module(type(peer_interpreter(FREE)).__module__)


def plain(value):
    """Something that equals only the same values of the same types."""
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items() if key not in ONLY_IN_LITERT]
    if isinstance(value, (list, tuple)):
        return type(value), [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), value


def assert_refused_like_peer(calls, theirs, mine):
    with pytest.raises((ValueError, RuntimeError, TypeError)) as expected:
        calls(theirs)
    with pytest.raises(expected.type) as raised:
        calls(mine)
    assert isinstance(raised.value, qrt.Error)


def interpreters(model):
    return peer_interpreter(model), ours.Interpreter(model_content=model, numerics=PEER)


def check(model, calls):
    theirs, mine = interpreters(model)
    assert plain(calls(mine)) == plain(calls(theirs))


def check_refused(model, calls):
    assert_refused_like_peer(calls, *interpreters(model))


def through_views(it):
    view, result = ready(it).tensor(INPUT), it.tensor(SCORES)
    view()[0] = X[0]
    it.invoke()
    return view().copy(), result().copy()


def holding_a_view(call):
    def calls(it):
        held = ready(it).tensor(INPUT)()[0, 1:]
        return call(it), held.copy()

    return calls


def changing_the_callers_arrays(it):
    x = X.copy()
    ready(it).set_tensor(INPUT, x)
    x.fill(0)
    run(it).fill(0)
    return it.get_tensor(SCORES)


def runner_details(it):
    runner = it.get_signature_runner()
    return runner(features=BATCH), runner.get_input_details(), runner.get_output_details()


CALLS = {
    "details": lambda it: (it.get_input_details(), it.get_output_details()),
    "all details": lambda it: (it.get_tensor_details(), it._get_ops_details()),
    "signatures": lambda it: (it.get_signature_list(), it._get_full_signature_list()),
    "run": lambda it: run(ready(it), X),
    "run twice": lambda it: (run(ready(it), X), run(it, BATCH[:1]), run(it)),
    "copies": changing_the_callers_arrays,
    "views": through_views,
    "set with a view held": holding_a_view(lambda it: it.set_tensor(INPUT, X)),
    "get before invoke": lambda it: ready(it).get_tensor(SCORES).shape,
    "get weights": lambda it: it.get_tensor(WEIGHTS),
    "get by a numpy index": lambda it: ran(ready(it), X).get_tensor(np.int32(SCORES)),
    "set a list of arrays": lambda it: run(ready(it), list(X)),
    "set a strided array": lambda it: run(ready(it), X[:, ::-1]),
    "resize": lambda it: run(ready(resized(it, [4, 6], strict=True)), BATCH),
    "resize back": lambda it: run(ready(resized(ready(resized(it, [4, 6])), [1, 6])), X),
    "resize to the same": lambda it: run(resized(ready(it), [1, 6]), X),
    "resize and look": lambda it: resized(ready(it), [4, 6]).get_tensor_details(),
    "resize, allocate and look": lambda it: ready(resized(it, [4, 6])).get_tensor_details(),
    "resize an output": lambda it: it.resize_tensor_input(SCORES, [4, 4]),
    "runner": runner_details,
}
MISTAKES = {
    "invoke with a view held": holding_a_view(lambda it: it.invoke()),
    "allocate with a view held": holding_a_view(lambda it: it.allocate_tensors()),
    "invoke unallocated": lambda it: it.invoke(),
    "set unallocated": lambda it: it.set_tensor(INPUT, X),
    "get unallocated": lambda it: it.get_tensor(SCORES),
    "get -1": lambda it: ready(it).get_tensor(-1),
    "get 999": lambda it: ready(it).get_tensor(999),
    "set floats": lambda it: run(ready(it), X.astype(np.float32)),
    "set a list": lambda it: run(ready(it), X.tolist()),
    "set without the batch axis": lambda it: run(ready(it), X[0]),
    "set another shape": lambda it: run(ready(it), BATCH),
    "set 999": lambda it: ready(it).set_tensor(999, X),
    "set by name": lambda it: ready(it).set_tensor("x", X),
    "resize a fixed dimension": lambda it: resized(it, [1, 12], strict=True),
    "resize the rank": lambda it: resized(it, [6], strict=True),
    "resize and invoke": lambda it: resized(ready(it), [4, 6]).invoke(),
    "resize with None": lambda it: resized(it, [None, 6]),
    "runner by a wrong key": lambda it: it.get_signature_runner("train"),
    "runner without inputs": lambda it: it.get_signature_runner()(),
    "runner with a wrong name": lambda it: it.get_signature_runner()(x=X),
    "runner with a wrong type": lambda it: it.get_signature_runner()(features=X.astype(int)),
    "pickle": pickle.dumps,
}


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    check(FREE, CALLS[name])


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name):
    check_refused(FREE, MISTAKES[name])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"model_content": b""},
        {"model_content": b"some text, and not a model"},
        {"model_path": "missing.tflite"},
        {"model_path": "model.tflite", "model_content": FREE},
        {"model_content": FREE, "num_threads": 0},
        {"model_content": FREE, "num_threads": 1.5},
        {"model_content": FREE, "experimental_op_resolver_type": 2},
    ],
)
def test_wrong_arguments_of_the_constructor(arguments):
    assert_refused_like_peer(lambda module: module.Interpreter(**arguments), peer_module(), ours)


def test_an_empty_list_of_delegates_is_none():
    it = ours.Interpreter(model_content=FREE, num_threads=2, experimental_delegates=[])
    assert_same(run(ready(it), X), qrt.Executor(FREE).run(X)[0])


@needs_peer
def test_the_peers_public_surface_is_all_here():
    peer = peer_module()
    public = {
        name: value
        for name, value in vars(peer).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == peer.__name__
    }
    assert public.keys() >= {"Interpreter", "SignatureRunner", "load_delegate"}
    for name, theirs in public.items():
        pairs = [(theirs, getattr(ours, name))] + [
            (member, getattr(getattr(ours, name), attribute))
            for attribute, member in inspect.getmembers(theirs, inspect.isfunction)
            if not attribute.startswith("_")
        ]
        for pair in pairs:
            wanted, found = (list(inspect.signature(function).parameters) for function in pair)
            assert found[: len(wanted)] == wanted
    assert {m.name: m.value for m in ours.OpResolverType} == {
        m.name: m.value for m in peer.OpResolverType
    }


@pytest.mark.parametrize(
    "stored",
    [
        constant(random_array((2, 4), "int8"), [0.5, 2], axis=0),
        sparse(constant(np.eye(4, dtype=np.float32)), (1, 2)),
        constant(["text"]),
        pytest.param(blockwise(np.ones((2, 32), np.int8), [1, 2], 32), marks=litert_only),
    ],
    ids=["per channel", "sparse", "string", "blockwise"],
)
def test_details_of_other_tensors(stored):
    check(one_operator("SHAPE", [stored], tensor((2,), "int32")), CALLS["all details"])


def test_scalars_and_strings():
    check(one_operator("NEG", [tensor(())], tensor(())), lambda it: run(ready(it), np.float32(2)))
    words = one_operator("GATHER", [tensor((2,), "string"), constant([1])], tensor((1,), "string"))
    check(words, lambda it: run(ready(it), np.array(["a", "é"])))


def test_details_follow_a_shape_that_a_run_settles():
    def calls(it):
        return run(ready(it), np.int32(3), floats(1, 2)), it.get_output_details()[0]["shape"]

    check(counted_loop(grown), calls)


def test_shapes_that_do_not_fit_fail_at_allocation():
    check_refused(difference_and_product(), lambda it: ready(resized(it, [2, 2])))


def test_an_unknown_operator_fails_at_allocation():
    model = one_operator("Unknown", [tensor((1,))], tensor((1,)))
    check(model, CALLS["details"])
    check_refused(model, ready)


def test_signatures_share_their_variables():
    def calls(it):
        add, peek = it.get_signature_runner("add"), it.get_signature_runner("peek")
        return add(x=floats(1, 1)), peek(), it.reset_all_variables(), add(x=floats(5, 5)), peek()

    check(accumulator(), calls)
    check_refused(accumulator(), lambda it: it.get_signature_runner())


def test_recurrent_state():
    def history(it):
        state = next(d["index"] for d in it.get_tensor_details() if d["name"] == "state")
        x, seen = floats(0.5, -1), []
        for between in (
            it.allocate_tensors,
            it.allocate_tensors,
            it.reset_all_variables,
            lambda: it.set_tensor(state, floats(1, 0, -1)),
        ):
            between()
            seen += [run(it, x), it.get_tensor(state)]
        return seen

    mine = ours.Interpreter(model_content=recurrent())
    assert_same(history(mine), history(peer_interpreter(recurrent())))


def test_delegates_are_refused():
    for caught in (ValueError, OSError, qrt.UnsupportedError):
        with pytest.raises(caught, match="cannot use a delegate such as libedgetpu"):
            ours.load_delegate("libedgetpu.so.1")
    with pytest.raises(qrt.UnsupportedError, match="experimental_delegates"):
        ours.Interpreter(model_content=FREE, experimental_delegates=[object()])
    with pytest.raises(ValueError, match="register_operator"):
        ours.InterpreterWithCustomOps(["AddCustomOps"], model_content=FREE)


def test_a_graph_built_for_one_sample_takes_a_batch():
    it = ready(resized(ours.Interpreter(model_content=classifier()), [4, 6]))
    assert it.get_output_details()[0]["shape"].tolist() == [4, 4]
    assert_same(run(it, BATCH), qrt.Executor(FREE).run(BATCH)[0])


def test_install_answers_to_both_peers_names():
    script = """if True:
        import qrt.interpreter
        from importlib.util import find_spec
        qrt.interpreter.install()
        qrt.interpreter.install()
        import tflite_runtime.interpreter as first
        from ai_edge_litert import interpreter as second
        from ai_edge_litert.interpreter import Interpreter
        assert first is second is qrt.interpreter and Interpreter is first.Interpreter
        assert find_spec("tflite_runtime") and find_spec("ai_edge_litert")
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_weights_can_be_set():
    its = [ready(ours.Interpreter(model_content=FREE, numerics=PEER or "tflite")) for _ in range(2)]
    (weights,) = (x["index"] for x in its[0].get_tensor_details() if x["name"] == "weights")
    original = ran(its[0], X).get_tensor(HIDDEN)
    its[0].set_tensor(weights, np.zeros((4, 6), np.int8))
    assert_array_equal(ran(its[0]).get_tensor(HIDDEN), np.full((1, 4), 5))  # its zero point
    assert not its[0].get_tensor(weights).any()
    assert_array_equal(ran(its[1], X).get_tensor(HIDDEN), original)


def test_setting_weights_leaves_the_last_run_as_it_was():
    it, untouched = (ran(ready(ours.Interpreter(model_content=FREE)), X) for _ in range(2))
    it.set_tensor(WEIGHTS, np.zeros((4, 6), np.int8))
    assert_array_equal(it.get_tensor(HIDDEN), untouched.get_tensor(HIDDEN))
    assert_array_equal(ran(it).get_tensor(HIDDEN), np.full((1, 4), 5))


@pytest.mark.parametrize("batches", [[], [4], [2, 3, 4]], ids=["first", "exact", "in a bucket"])
def test_weights_that_are_set_hold_for_the_next_shape(batches):
    it = ours.Interpreter(model_content=FREE)
    for batch in batches:
        ran(ready(resized(it, [batch, 6])), BATCH[:batch])
    it.set_tensor(WEIGHTS, np.zeros((4, 6), np.int8))
    ran(ready(resized(it, [1, 6])), X)
    assert_array_equal(it.get_tensor(HIDDEN), np.full((1, 4), 5))


@needs_peer
def test_resizing_the_state_batches_a_recurrent_operator():
    results, x = [], random_array((3, 2))
    for it in ours.Interpreter(model_content=recurrent()), peer_interpreter(recurrent()):
        (state,) = (x["index"] for x in it.get_tensor_details() if x["name"] == "state")
        it.resize_tensor_input(it.get_input_details()[0]["index"], [3, 2])
        it.resize_tensor_input(state, [3, 3])
        ran(ran(ready(it), x), x)
        results.append(it.get_tensor(it.get_output_details()[0]["index"]))
    assert_same(*results, 1e-5)


def test_details_follow_each_new_shape_without_a_new_plan():
    it = ours.Interpreter(model_content=one_operator("NEG", [tensor((4,))], [tensor((4,))]))
    with recorded_plans() as plans:
        for length in 30, 31, 32, 5, 17, 9:
            it.resize_tensor_input(0, [length])
            assert ready(it).get_output_details()[0]["shape"].tolist() == [length]
            assert_array_equal(ran(it, np.ones(length, "f")).get_tensor(1), -np.ones(length))
    assert len(plans) <= 6 - 3 * bool(jit_target())


def test_resized_inputs_keep_their_values_whichever_plan_takes_them():
    """Calls in a random order, since inputs move between their own memory and a bucket's."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    inner = graph.operator("NEG", [tensor((2, 3))], tensor((2, 3)))
    joined = graph.operator("CONCATENATION", [inner, tensor((2, 3))], tensor((2, 6)), axis=1)
    it = ready(ours.Interpreter(model_content=graph.model(joined)))
    values = {detail["index"]: np.zeros((2, 3), "f") for detail in it.get_input_details()}
    last_run = None
    for call in rng.choice(
        ["resize", "set", "view", "invoke", "read"], 600, p=[0.3, 0.25, 0.05, 0.3, 0.1]
    ):
        at = int(rng.choice(list(values)))
        if call == "resize":
            values[at] = np.empty((2, rng.integers(3, 7)), "f")
            it.resize_tensor_input(at, values[at].shape)
            it.allocate_tensors()
            last_run = None
        if call in ("resize", "set", "view"):
            values[at] = rng.random(values[at].shape, "f")
            if call == "view":
                it.tensor(at)().reshape(-1)[:] = values[at].ravel()
            else:
                it.set_tensor(at, values[at])
        elif call == "invoke":
            it.invoke()
            last_run = list(values.values())
        elif last_run:
            assert_array_equal(it.get_tensor(inner), -last_run[0])
        if last_run:
            assert_array_equal(it.get_tensor(joined), np.hstack([-last_run[0], last_run[1]]))
        assert_array_equal(it.get_tensor(at), values[at])


def test_a_run_that_outgrows_its_plan_changes_the_state_once():
    it, executor = ready(ours.Interpreter(model_content=counting_on())), qrt.Executor(counting_on())
    for step, total in (3, 3), (5000, 5003), (2, 5005):
        assert_array_equal(run(it, np.int32(step)), np.arange(total))
        assert_array_equal(executor.run(step)[0], np.arange(total))


def test_a_result_that_outgrows_its_plan():
    graph = GraphBuilder()
    bounds = [constant(0), tensor((), "int32"), constant(1)]
    model = graph.model(graph.operator("RANGE", bounds, tensor((1,), "int32")))
    check(model, lambda it: [run(ready(it), np.int32(end)) for end in (3, 5000, 1, 7)])
