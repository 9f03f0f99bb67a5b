"""Hold native code against the NumPy kernels, with every buffer between guard pages."""

import contextlib
import ctypes
import mmap
import os
from unittest import mock

import numpy as np

import qrt
from qrt.jit import program
from qrt.plan import memory
from qrt.plan.arena import Arena
from qrt.runtime.executor import plan_for
from tests.kit import assert_same, random_inputs

GARBAGE = 0xA5


def guarded(nbytes, slack, at_front):
    """Bytes and their slack, full of garbage, against a page that faults when it is touched."""
    page = mmap.PAGESIZE
    inner = -(-(nbytes + slack + 1) // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    block[:] = GARBAGE
    if os.name == "posix":
        for start in (0, page + inner):
            address = ctypes.c_void_p(block.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = 0 if at_front else (inner - nbytes - slack) // 8 * 8 if slack else inner - nbytes
    inside = block[page : page + inner]
    return inside[start : start + nbytes], (inside[:start], inside[start + nbytes :])


@contextlib.contextmanager
def guard_pages(at_front):
    """Plans made inside have no arena: each buffer stands alone. Stray writes fail on exit."""
    surroundings = []

    def allocate(nbytes):
        array, around = guarded(nbytes, memory.SLACK, at_front)
        surroundings.extend(around)
        return array

    def apart(arena):
        return {buffer: allocate(buffer.nbytes).view(buffer.dtype) for buffer in arena.offsets}

    with (
        mock.patch.object(memory, "allocate", allocate),
        mock.patch.object(Arena, "allocate", apart),
    ):
        yield
    assert all((part == GARBAGE).all() for part in surroundings), "a kernel wrote outside"


@contextlib.contextmanager
def eager_threads():
    """Split even the smallest step, however few cores there are."""
    with mock.patch.multiple(program, CYCLES_PER_PART=1, usable_cores=lambda: 8):
        yield


def steps_of(executor, inputs):
    planned, arrays = plan_for(executor, inputs)
    return planned.time_steps(arrays)


def assert_native(model, *inputs, tolerance=1e-5, numerics="tflite", threads=3):
    """All of the model runs natively and equals NumPy, over two runs, since state carries over."""
    inputs = inputs or random_inputs(model)
    reference = qrt.Executor(model, jit=False, numerics=numerics)
    expected = [reference.run(*inputs) for _ in range(2)]
    for setting, count in (
        (guard_pages(True), 1),
        (guard_pages(False), 1),
        (eager_threads(), threads),
    ):
        with setting:
            executor = qrt.Executor(model, numerics=numerics, threads=count)
            for run in expected:
                for index, (got, want) in enumerate(zip(executor.run(*inputs), run, strict=True)):
                    assert_same(got, want, tolerance, f"output {index}:")
    assert [step.operators for step in steps_of(executor, inputs) if not step.native] == []
