"""Threads, forks and long runs."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qrt
from qrt.image import driver
from qrt.jit import program
from qrt.jit import targets as instruction_sets
from qrt.runtime.executor import plan_for
from tests.jit.harness import eager_threads
from tests.jit.networks import Network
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
    serving, deadline = driver.driver(instruction_sets.available()[0])._serving, time.time() + 60
    while serving and time.time() < deadline:
        time.sleep(0.01)
    assert not serving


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


def test_an_ordinary_run_is_one_call_and_a_long_one_returns_in_between(case, monkeypatch):
    model, x, _ = case
    assert len(plan_for(qrt.Executor(model), [x])[0]._actions) == 1
    monkeypatch.setattr(program, "CYCLES_PER_CALL", 500)
    assert len(plan_for(qrt.Executor(model), [x])[0]._actions) > 6
    with eager_threads():
        assert agrees(case, 3, runs=2)


def test_kernels_may_lie_in_several_libraries(case, monkeypatch):
    monkeypatch.setattr(program, "KERNELS_PER_LIBRARY", 2)
    assert agrees(case, 1, runs=1)
