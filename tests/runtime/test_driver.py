"""Threads, forks and long runs."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.bundle import keys, table
from qrt.compiler import emit, libllvm
from qrt.host import usable_cores
from qrt.runtime import driver, linker
from qrt.runtime.executor import plan_for
from tests.compiler.harness import eager_threads
from tests.compiler.networks import Network
from tests.kit import random_inputs

pytest.importorskip("llvmlite")


@pytest.fixture(scope="module")
def case():
    net = Network("int8")
    model = net.model(net.conv(net.depthwise(net.conv(net.input(1, 24, 24, 8), 48), stride=2), 16))
    (x,) = random_inputs(model)
    return model, x, qrt.Executor(model, jit=False).run(x)[0]


def agrees(case, threads, runs=50):
    model, x, expected = case
    executor = qrt.Executor(model, threads=threads)
    return all(np.array_equal(executor.run(x)[0], expected) for _ in range(runs))


def test_executors_compete_for_more_workers_than_there_are_cores(case):
    with eager_threads(), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda threads: agrees(case, threads), [2, 8, 5, 8]))


def test_idle_workers_park(case):
    with eager_threads():
        assert agrees(case, 4)
    assert {"qrt-1", "qrt-2", "qrt-3"} <= {thread.name for thread in threading.enumerate()}
    (shared,) = driver._drivers.values()
    serving, deadline = shared._serving, time.time() + 60
    while serving and time.time() < deadline:
        time.sleep(0.01)
    assert not serving


@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs Linux and 2 cores")
def test_a_worker_is_woken_off_one_core_and_follows_a_confined_process():
    cores, seen = os.sched_getaffinity(0), queue.Queue()
    worker = driver._Worker(99, lambda part: seen.put(os.sched_getaffinity(0)))
    try:
        for allowed in cores, {min(cores)}, {max(cores)}, cores:
            os.sched_setaffinity(0, allowed)
            worker.wake()
            own = seen.get(timeout=60)
            assert own <= allowed == os.sched_getaffinity(0)
            assert len(own) == max(len(allowed) - 1, 1)
    finally:
        os.sched_setaffinity(0, cores)


def test_a_worker_stays_for_a_run_that_began_as_it_left():
    shared, running = mock.MagicMock(_board={}, _serving={1}, _awake=2), [1234, 0]
    shared._serve.side_effect = lambda *_: shared._board.update({0: running.pop(0)})
    driver.Driver._work(shared, 1)
    assert (running, shared._serving, shared._awake) == ([], set(), 1)


def test_a_run_without_its_workers_gives_the_same(case, monkeypatch):
    monkeypatch.setattr(linker, "Trials", lambda shared, alone: mock.Mock(run=alone))
    monkeypatch.setattr(driver.Driver, "run_on_threads", mock.Mock(side_effect=AssertionError))
    with eager_threads():
        assert agrees(case, 3, runs=2)


def test_the_parts_of_workers_that_never_come_are_taken_over(case, monkeypatch):
    monkeypatch.setattr(driver.Driver, "_wake", lambda self, threads: None)
    with eager_threads():
        assert agrees(case, 8, runs=2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own(case):
    model, x, expected = case
    with eager_threads():
        executor = qrt.Executor(model, threads=2)
        executor.run(x)
    if (child := os.fork()) == 0:
        try:
            is_right = np.array_equal(executor.run(x)[0], expected)
            os._exit(0 if is_right and threading.active_count() == 2 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def returns_to_python(model, x):
    plan, _ = plan_for(qrt.Executor(model), [x])
    rows_left, count = plan.start(), 1
    while rows_left:
        rows_left, count = plan.linked.walk(len(plan.linked.image.rows) - 1 - rows_left), count + 1
    return count


def test_an_ordinary_run_is_one_call_and_a_long_one_returns_in_between(case, monkeypatch):
    model, x, _ = case
    assert returns_to_python(model, x) == 1
    monkeypatch.setattr(table, "CYCLES_PER_CALL", 500)
    monkeypatch.setattr(keys, "code_key", lambda: "with short calls")
    assert returns_to_python(model, x) > 6
    with eager_threads():
        assert agrees(case, 3, runs=2)


def test_kernels_may_lie_in_several_modules(case, monkeypatch):
    monkeypatch.setattr(emit, "LINES_PER_MODULE", 1)
    monkeypatch.setattr(keys, "code_key", lambda: "with small modules")
    assert agrees(case, 1, runs=1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_compile_can_compile(case, monkeypatch):
    """The other thread is made to stop inside LLVM."""
    inside, generate = threading.Event(), libllvm.generate

    def slowly(*arguments, **options):
        inside.set()
        time.sleep(0.2)
        return generate(*arguments, **options)

    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)
    monkeypatch.setattr(keys, "code_key", lambda: str(os.getpid()))
    monkeypatch.setattr(libllvm, "generate", slowly)
    other = threading.Thread(target=agrees, args=(case, 1, 1))
    other.start()
    assert inside.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if agrees(case, 1, runs=1) else 1)
    other.join()
    assert os.waitpid(child, 0)[1] == 0


FORK_BEFORE_THE_COMPILER_STARTS_ITS_THREADS = """
import os, threading
from qrt.compiler import llvm
from qrt.runtime import jit
import concurrent.futures.thread

llvm.usable_cores = lambda: 2
planning, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def compile_two():
    with jit.compiling:
        planning.set()
        forking.wait()
        modules = [llvm.module_text({f"void @{name}()": "ret void"}, []) for name in "fg"]
        print(len(llvm.compile(modules, "x86_64", ()).symbols), flush=True)

threading.Thread(target=compile_two).start()
planning.wait()
if not os.fork():
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_that_waits_for_a_compile_lets_it_finish():
    pytest.importorskip("llvmlite")
    command = [sys.executable, "-c", FORK_BEFORE_THE_COMPILER_STARTS_ITS_THREADS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("2\n", "")
