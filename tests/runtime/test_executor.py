import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.format import load
from qrt.runtime.executor import plan_for
from qrt.runtime.recent import PLANS_KEPT
from tests.kit import (
    GraphBuilder,
    assert_same,
    constant,
    model_of,
    one_operator,
    random_array,
    run_peer,
    tensor,
)
from tests.runtime.models import accumulator, classifier, difference_and_product, floats, one_step

A, B = random_array((2, 3), seed=1), random_array((2, 3), seed=2)
X = random_array((1, 6), "int8")


def echo(described):
    """An Executor that returns its input as it was converted."""
    graph = GraphBuilder()
    return qrt.Executor(graph.model(graph.input(described)))


def test_model_is_a_path_bytes_or_already_loaded(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(difference_and_product())
    for model in (path, str(path), path.read_bytes(), load(path)):
        assert_same(qrt.Executor(model).run(A, B)[0], A - B)


def test_inputs_and_outputs_are_described():
    executor = qrt.Executor(classifier())
    (x,), (scores,) = executor.inputs, executor.outputs
    assert (x.name, x.shape, x.dtype, scores.name) == ("x", (1, 6), np.int8, "scores")
    assert (x.quantization.scale, x.quantization.zero_point) == (0.5, -3)


def test_inputs_by_position_or_name():
    run = qrt.Executor(difference_and_product()).run
    for outputs in (run(A, B), run(b=B, a=A), run(A, b=B), run({"b": B, "a": A})):
        assert_same(outputs[0], A - B)


def test_outputs_by_position_or_name():
    outputs = qrt.Executor(difference_and_product()).run(A, B)
    difference, product = outputs
    assert len(outputs) == 2 and list(dict(outputs)) == ["difference", "product"]
    assert outputs["product"] is outputs[-1] is outputs.real(1) is product
    assert_same(difference, A - B)
    with pytest.raises(qrt.InputError, match=r"no output 'sum'.*'difference', 'product'"):
        outputs["sum"]


def test_the_caller_owns_the_outputs():
    executor = qrt.Executor(difference_and_product())
    first = executor.run(A, B)[0]
    executor.run(B, A)[0].fill(0)
    assert_same(first, A - B)


def test_a_signature_names_the_tensors():
    outputs = qrt.Executor(classifier(), signature="serve").run(features=X)
    assert_same(outputs["classes"], qrt.Executor(classifier()).run(X)[0])
    assert_same(outputs.real("classes"), (outputs[0] - np.float32(1)) * 3)


@pytest.mark.parametrize(
    "described, given, stored",
    [
        (tensor((3,), "int8", 0.5, -3), [0.25, -0.25, 1.2], [-2, -4, -1]),
        (tensor((3,), "int8", 0.5, -3), [99, -99, np.inf], [127, -128, 127]),
        (tensor((2,), "uint8", 0.5, 128), np.array([1, -1e300]), [130, 0]),
        (tensor((2, 2), "int8", [1, 0.5], axis=0), [[2.0, 3.0], [2.0, 3.0]], [[2, 3], [4, 6]]),
        (tensor((2,)), np.array([1.5, 2]), [1.5, 2]),
        (tensor((2,)), [1, 2], [1, 2]),
        (tensor((2,)), np.array([1, 2], ">f4"), [1, 2]),
        (tensor((2,)), np.arange(4, dtype=np.float32)[::-2], [3, 1]),
        (tensor((2,), "int32"), np.array([1, -2], np.int64), [1, -2]),
        (tensor((), "int32"), np.int32(5), 5),
        (tensor((2,), "string"), np.array(["é", b"a\0"], object), ["é".encode(), b"a\0"]),
        (tensor((1,), "string"), np.array(["text"]), [b"text"]),
    ],
)
def test_inputs_are_converted(described, given, stored):
    executor = echo(described)
    for _ in range(2):
        assert_same(executor.run(given)[0], np.array(stored, described.dtype))


@pytest.mark.parametrize(
    "described, given, message",
    [
        (tensor((2,), "int8", 0.5), np.zeros(2, np.uint8), "must be int8, or floats.* not uint8"),
        (tensor((2,), "int8", 0.5), [np.nan, 1], "NaN"),
        (tensor((2,)), np.zeros(2, np.uint8), "must be float32, not uint8"),
        (tensor((2,)), np.zeros(2, complex), "not complex128"),
        (tensor((2,), "int32"), [0.5, 1], "must be int32, not float64"),
        (tensor((2,), "int32"), [2**31, 1], "do not fit int32"),
        (tensor((1, 2)), np.zeros(2, np.float32), r"shape \[1, 2\], not \[2\]: add a batch axis"),
        (tensor((2, 2)), [[1.0], [1.0, 2.0]], "not an array"),
        (tensor((1,), "string"), [1], "str or bytes"),
        (tensor(()), None, "not object"),
    ],
)
def test_inputs_that_would_change_meaning_are_refused(described, given, message):
    with pytest.raises(qrt.InputError, match=message):
        echo(described).run(given)


def test_wrong_inputs_are_refused_after_a_good_run():
    run = qrt.Executor(difference_and_product()).run
    run(A, B)
    for call in (lambda: run(A), lambda: run(A, B, A), lambda: run(A, B, a=A), lambda: run(A, c=B)):
        with pytest.raises(qrt.InputError, match=r"takes 'a' \(float32\[2, 3\]\), 'b'"):
            call()
    with pytest.raises(qrt.InputError, match=r"'b' is built for shape \[2, 3\].*\[2, 2\]"):
        run(A, B[:, :2])
    assert_same(run(A, B)[0], A - B)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"numerics": "exact"}, "choose from"),
        ({"signature": "train"}, r"has \['serve'\]"),
        ({"outputs": ["nothing"]}, "no tensor 'nothing'"),
        ({"outputs": [99]}, "no tensor 99"),
        ({"outputs": "hidden"}, "must be a list"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qrt.InputError, match=message):
        qrt.Executor(classifier(), **options)


def test_all_unsupported_operators_are_named_at_once():
    graph = GraphBuilder()
    x = graph.operator("Strange", [tensor((1,)), tensor((1,), "int8")], tensor((1,), "string"))
    y = graph.operator("STABLEHLO_COMPOSITE", [x], tensor((1,)), decomposition_subgraph_index=1)
    inner = one_step("TANH", [tensor((1,), "string")], tensor((1,)))
    unused = one_step("NeverCalled", [tensor((1,))], tensor((1,)))
    message = r"operators: Strange\(float32, int8\), TANH\(string\)\. .*register_operator"
    with pytest.raises(qrt.UnsupportedError, match=message):
        qrt.Executor(model_of(graph.build(y), inner, unused))


def test_inner_tensors():
    outputs = qrt.Executor(classifier(), outputs=["hidden", 0, "scores"]).run(X)
    assert outputs.keys() == ["hidden", "x", "scores"]
    assert_same(outputs["x"], X)
    assert_same(outputs["scores"], qrt.Executor(classifier()).run(X)[0])
    assert np.abs(2 * outputs.real("hidden") - outputs.real("scores")).max() <= 1.5


def test_loading_needs_no_valid_shapes():
    weights = constant(random_array((2, 5)))
    placeholder = tensor((1, 1), signature=(-1, -1))
    model = one_operator("FULLY_CONNECTED", [placeholder, weights, None], tensor((1, 1)))
    x = random_array((3, 5))
    assert_same(qrt.Executor(model).run(x)[0], run_peer(model, x)[0])


def test_a_few_recent_plans_are_kept():
    executor = qrt.Executor(difference_and_product((1,)), jit=False)

    def plan(size):
        return plan_for(executor, [np.ones(size, np.float32)] * 2)[0]

    favourite, first = plan(1), weakref.ref(plan(2))
    for size in range(3, 3 + PLANS_KEPT):
        assert plan(size) is not favourite and plan(1) is favourite
    gc.collect()
    assert first() is None


def test_threads_share_an_executor():
    executor = qrt.Executor(difference_and_product())
    inputs = [random_array((2 + seed % 2, 3), seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(inputs, pool.map(executor.run, inputs, inputs)):
            assert_same(outputs["product"], x * x)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_fork_while_another_thread_is_in_a_run():
    executor = qrt.Executor(difference_and_product(), threads=2)
    executor.run(A, B)
    inside, leave = threading.Event(), threading.Event()

    def stay_inside():
        with executor._session.lock:
            inside.set()
            leave.wait()

    threading.Thread(target=stay_inside).start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(executor.run(B, A)[0], B - A)
    )
    child.start()
    leave.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_pickle_holds_the_model_the_choices_and_the_state(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(accumulator())
    add = qrt.Executor(path, signature="add", outputs=["before"])
    add.run(floats(10, 10))
    pickled = pickle.dumps((add, add.with_signature("peek")))
    del add
    path.unlink()
    add, peek = pickle.loads(pickled)
    copy.deepcopy(add).run(floats(500, 500))
    assert_array_equal(add.run(floats(1, 1))[0], [[11, 12]])
    assert_array_equal(peek.run()[0], [[-12, -13]])


def test_import_is_light_and_success_is_silent(tmp_path):
    (tmp_path / "model.tflite").write_bytes(classifier())
    script = """if True:
        import sys, qrt, qrt.interpreter
        assert not {"llvmlite", "PIL", "rich", "scipy"} & sys.modules.keys()
        qrt.Executor(sys.argv[1]).run([[0.5] * 6])
    """
    command = [sys.executable, "-W", "error", "-c", script, tmp_path / "model.tflite"]
    child = subprocess.run(command, capture_output=True)
    assert (child.returncode, child.stdout, child.stderr) == (0, b"", b"")


def test_chosen_outputs_may_come_from_any_iterable():
    executor = qrt.Executor(classifier(), outputs=iter([0]))
    assert pickle.loads(pickle.dumps(executor)).outputs[0].name == executor.outputs[0].name


@pytest.mark.parametrize("outputs", [np.int64(0), [[0]], [0.0]])
def test_outputs_that_name_no_tensors_are_refused(outputs):
    with pytest.raises(qrt.InputError, match=r"must be a list|has no tensor"):
        qrt.Executor(classifier(), outputs=outputs)


@pytest.mark.parametrize("setting", ["pass", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_collector_as_it_was(setting):
    script = f"""if True:
        import gc
        {setting}
        def state():
            return gc.isenabled(), gc.get_freeze_count() > 0
        before = state()
        import qrt
        qrt.cker
        assert state() == before
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_programs_frozen_objects_are_counted_once():
    script = """if True:
        import gc
        from unittest import mock
        gc.freeze()
        with mock.patch("gc.get_freeze_count", wraps=gc.get_freeze_count) as counted:
            import qrt
            qrt.cker, qrt.Executor
        assert counted.call_count == 1
    """
    subprocess.run([sys.executable, "-c", script], check=True)
