"""A run waits for a compile only if no plan serves it."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.compiler import pipeline
from qrt.format import load
from qrt.runtime import background, jit
from qrt.runtime.instance import Instance
from qrt.runtime.replanning import RUNS_BEFORE_AN_EXACT_PLAN
from qrt.runtime.session import Options, Session
from tests.kit import one_operator, tensor
from tests.kit.platforms import needs_jit, needs_posix
from tests.runtime.models import counted_loop, grown

pytestmark = needs_jit

NEGATE = one_operator("NEG", [tensor((2, 3))], [tensor((2, 3))])


@pytest.fixture
def compiles(monkeypatch):
    """The shapes of each native compile, and whether it was in the background."""
    log, compile = [], pipeline.compile_configured

    def logged(configurations, target, store=None):
        if target:
            is_behind = threading.current_thread() is not threading.main_thread()
            log.append((configurations[0].request.shapes, is_behind))
        return compile(configurations, target, store)

    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)
    monkeypatch.setattr(pipeline, "compile_configured", logged)
    return log


@pytest.fixture
def ran(monkeypatch):
    """The request of each plan that runs."""
    log, compute = [], Instance.compute
    monkeypatch.setattr(
        Instance, "compute", lambda x, inputs: log.append(x.request) or compute(x, inputs)
    )
    return log


def run(executor, *lengths):
    for length in lengths:
        x = np.arange(2 * length, dtype="f").reshape(2, length)
        assert_array_equal(executor.run(x)[0], -x)


def finish_compiling():
    for thread in background.running():
        thread.join()


def test_a_usual_shape_gets_its_plan_while_the_bucket_serves(compiles, ran):
    executor = qrt.Executor(NEGATE)
    run(executor, 1, 2, *[5] * RUNS_BEFORE_AN_EXACT_PLAN)
    assert [is_behind for _, is_behind in compiles] == [False] * 3
    with jit.compiling:  # as if the compile took for ever
        run(executor, *[5] * 10, 4, 5)
        qrt.Executor(NEGATE, jit=False).run(np.ones((2, 3), "f"))
    assert ran[-2].is_bucket
    finish_compiling()
    run(executor, *[5] * (RUNS_BEFORE_AN_EXACT_PLAN + 1))
    assert compiles[3:] == [(((2, 5),), True)] and ran[-1].shapes == ((2, 5),)


def test_a_compile_that_fails_is_not_tried_on_each_run(compiles, ran, monkeypatch):
    executor = qrt.Executor(NEGATE)
    run(executor, 1, 2, 5)
    monkeypatch.setattr(qrt.limits, "arena_bytes", 0)
    monkeypatch.setattr(qrt.limits, "tensor_bytes", 0)
    for _ in range(3):
        run(executor, *[5] * RUNS_BEFORE_AN_EXACT_PLAN)
        finish_compiling()
    with jit.compiling:
        run(executor, 5, 5)
        assert ran[-1].is_bucket and not background.running()


def test_a_bucket_that_guesses_capacities_is_not_replaced(compiles):
    executor = qrt.Executor(counted_loop(grown, shape=(2, 2)))
    for rows in 1, 2, 3:
        executor.run(np.int32(100), np.ones((rows, 2), "f"))
    compiles.clear()
    for _ in range(2 * RUNS_BEFORE_AN_EXACT_PLAN):
        assert len(executor.run(np.int32(100), np.ones((3, 2), "f"))[0]) == 103
        finish_compiling()
    assert not compiles


def test_a_graph_that_numpy_calls_is_compiled_only_for_shapes_that_repeat(compiles, ran):
    session = Session(load(NEGATE), Options())
    for length in *range(1, 30), *[5] * 10:
        assert_array_equal(session.call(0, [np.ones((1, length), "f")])[0], -np.ones((1, length)))
        finish_compiling()
    assert compiles == [(((1, 5),), True)]


ENDS_DURING_A_COMPILE = """if True:
    import sys, threading, numpy as np, qrt
    from qrt.compiler import pipeline

    executor, started = qrt.Executor(sys.argv[1]), threading.Event()
    for length in 1, 2, 5:
        executor.run(np.ones((2, length), "f"))

    def endless(*arguments):
        started.set()
        while True:
            pass

    pipeline.compile_configured = endless
    while not started.is_set():
        executor.run(np.ones((2, 5), "f"))
"""


def test_a_process_ends_without_finishing_a_compile(tmp_path):
    (tmp_path / "model.tflite").write_bytes(NEGATE)
    command = [sys.executable, "-c", ENDS_DURING_A_COMPILE, tmp_path / "model.tflite"]
    environment = os.environ | {"QRT_MAX_CACHE_BYTES": "0"}
    child = subprocess.run(command, env=environment, capture_output=True, timeout=120)
    assert (child.returncode, child.stderr) == (0, b"")


STARTS_TOGETHER = """if True:
    import sys, numpy as np, qrt
    from qrt.runtime import jit

    jit.on_compile.append(lambda: print("compiled"))
    executor = qrt.Executor(sys.argv[1], threads=1)
    print("ready", flush=True)
    input()
    executor.run(np.ones((2, 3), "f"))
"""


@needs_posix
def test_processes_that_start_together_compile_once(tmp_path):
    (tmp_path / "model.tflite").write_bytes(NEGATE)
    command = [sys.executable, "-c", STARTS_TOGETHER, tmp_path / "model.tflite"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"QRT_CACHE_DIR": str(tmp_path / "cache")}
    children = [subprocess.Popen(command, env=environment, **options) for _ in range(3)]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
    for child in children:
        print(file=child.stdin, flush=True)
    assert sorted(child.communicate()[0] for child in children) == ["", "", "compiled\n"]
    assert [child.returncode for child in children] == [0] * 3
    assert not list(tmp_path.glob("cache/*.lock"))
