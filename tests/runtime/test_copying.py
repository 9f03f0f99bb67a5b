"""The native builtins, against their definitions in Python."""

import inspect
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.runtime import copying
from qrt.runtime.executor import plan_for
from tests.compiler.networks import Network
from tests.kit import random_array, random_inputs
from tests.runtime.models import classifier

pytest.importorskip("llvmlite")

X = random_array((3, 4))
LARGE = random_array((300, 400))


VALUES = [
    *(X, LARGE, X[:1, :1], X[:0], np.array(7), X > 0, X.astype(np.complex64)),
    *(X.T, X[::-1], X[:, ::2], X[:, :1], LARGE.T, np.broadcast_to(X[0], (5, 4))),
    pickle.loads(pickle.dumps(X)),  # whose dtype is equal, but another object
    np.frombuffer(b"\0" + X.tobytes(), "f", offset=1),
    *(np.array([b"a", b"bc"], object), X[0][:, None], X[:1, ::2][:, :1], X.T[:, :1]),
    *(X.astype(">f"), X.astype("g"), X.astype("m8[s]"), X.astype("M8[s]"), np.zeros((0, 3)).T),
    *(np.array([b"a", b"bc"]), np.array(["a", "bc"]), np.ones(2, "i1,O"), np.ones((1,) * 32)),
]


@pytest.fixture(scope="module")
def fill():
    qrt.Executor(classifier()).run(random_array((1, 6), "int8"))
    assert inspect.isbuiltin(copying.fill) and inspect.isbuiltin(copying.copy)
    return copying.fill


@pytest.mark.parametrize("value", VALUES)
def test_a_copy_is_dense_and_the_callers_own(fill, value):
    result = copying.copy(value)
    assert (result.dtype, result.shape) == (value.dtype, value.shape)
    assert result.flags.c_contiguous and result.flags.owndata and result.flags.writeable
    assert_array_equal(result, value)


def test_anything_else_copies_itself(fill):
    assert copying.copy({1: 2}) == {1: 2}
    with pytest.raises(AttributeError):
        copying.copy(None)


@pytest.mark.parametrize("value", VALUES)
def test_fill_writes_its_target_and_nothing_else(fill, value):
    memory = np.zeros(value.size + 2, value.dtype)
    (zero,) = memory[:1].tolist()
    assert fill((memory[1:-1].reshape(value.shape),), (value,)) is True
    assert memory.tolist() == [zero, *value.ravel().tolist(), zero]


def test_fill_leaves_the_gaps_between_a_targets_rows(fill):
    for rows in (1, 3):
        memory = np.zeros((3, 8), "f")
        assert fill((memory[:rows, :4],), (X[:rows],))
        assert_array_equal(memory, np.pad(X[:rows], [(0, 3 - rows), (0, 4)]))


@pytest.mark.parametrize(
    "value",
    [
        *(X[:2], X[:, :3], X[None], X[0], X.T.copy(), X.view("i"), X.astype("d"), X.astype(">f")),
        *(X.astype(object), np.ma.array(X), X.tolist(), X[0, 0], X.data, None, object()),
    ],
)
def test_fill_stops_at_anything_else(fill, value):
    for function in (fill, copying.fill_in_python):
        targets = tuple(np.zeros_like(X) for _ in range(3))
        assert function(targets, (X, value, X)) is False
        assert_array_equal(targets, [X, 0 * X, 0 * X])


def test_fill_takes_a_value_for_each_target(fill):
    for function in (fill, copying.fill_in_python):
        assert function((), ())
        assert not function((), (X,)) and not function((X.copy(),), ())


@pytest.mark.parametrize("target", [None, 1.5, bytearray(48), np.ma.zeros((3, 4), "f")])
def test_fill_stops_at_a_target_that_is_no_plain_array(fill, target):
    assert fill((target,), (X,)) is copying.fill_in_python((target,), (X,)) is False


@pytest.mark.parametrize("count", [0, 3])
def test_arguments_are_counted(fill, count):
    for function in (fill, copying.copy):
        with pytest.raises(TypeError):
            function(*[(X,)] * count)


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_a_value_may_overlap_its_target(fill, shift):
    memory = np.arange(300)
    assert fill((memory[1:-1],), (memory[1 + shift : 299 + shift],))
    assert memory[1:-1].tolist() == list(range(1 + shift, 299 + shift))


def test_fill_raises_what_numpy_does(fill):
    with pytest.raises(ValueError, match="read-only"):
        fill((np.frombuffer(bytes(16), "f"),), (X[0],))


@pytest.mark.parametrize("value", [X, X.T])
def test_no_reference_is_kept(fill, value):
    target = copying.copy(value)
    counts = sys.getrefcount(value), sys.getrefcount(target)
    assert fill((target,), (value,)) and not fill((target,), (value.T,))
    dropped = weakref.ref(copying.copy(value))
    assert dropped() is None
    assert (sys.getrefcount(value), sys.getrefcount(target)) == counts


def test_objects_are_copied_with_their_references(fill):
    value = np.array([item := object()])
    count = sys.getrefcount(item)
    arrays = copying.copy(value), np.empty(1, object)
    assert fill(arrays[1:], (value,)) and sys.getrefcount(item) == count + 2


def test_other_threads_run_during_a_run():
    """Threads switch only where one lets go of the GIL, which nothing here does but the run."""
    net = Network("int8")
    model = net.model(net.conv(net.input(1, 24, 24, 8), 48))
    executor, (x,) = qrt.Executor(model, threads=1), random_inputs(model)
    plan, _ = plan_for(executor, [x])
    may_go, has_run, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: has_run.append(may_go.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        may_go.set()
        assert any(plan.start() == 0 and has_run for _ in range(1_000_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_process_ends_cleanly_while_daemon_threads_are_in_runs(tmp_path):
    (tmp_path / "model.tflite").write_bytes(classifier())
    script = """if True:
        import sys, threading, numpy, qrt
        def serve(started):
            executor, x = qrt.Executor(sys.argv[1]), numpy.zeros((1, 6), "int8")
            while executor.run(x):
                started.set()
        for started in threading.Event(), threading.Event():
            threading.Thread(target=serve, args=[started], daemon=True).start()
            started.wait()
    """
    command = [sys.executable, "-c", script, tmp_path / "model.tflite"]
    child = subprocess.run(command, capture_output=True, timeout=120)
    assert (child.returncode, child.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="uses the C library's __cxa_atexit")
def test_the_drivers_code_outlasts_the_interpreter(tmp_path):
    """A long run in a daemon thread returns to it then. Here, a C exit handler reads it."""
    (tmp_path / "model.tflite").write_bytes(classifier())
    script = """if True:
        import ctypes, sys, numpy, qrt
        qrt.Executor(sys.argv[1]).run(numpy.zeros((1, 6), "int8"))
        (driver,) = qrt.runtime.driver._drivers.values()
        c = ctypes.CDLL(None)
        c.__cxa_atexit(c.strlen, ctypes.c_void_p(driver._executable.address), None)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.tflite"], check=True)
