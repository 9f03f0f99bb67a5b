"""Hold native code against the NumPy kernels, with every buffer between guard pages."""

import contextlib
import ctypes
import mmap
import os
from unittest import mock

import numpy as np

import qrt
from qrt.bundle import spaces
from qrt.bundle.image import Region
from qrt.bundle.spaces import Space
from qrt.compiler.ir.assume import BrokenAssumption
from qrt.runtime import linker, session, trials
from qrt.runtime.executor import plan_for
from tests.kit import assert_same, random_inputs

GARBAGE = 0xFF  # As a float it is a NaN, which spoils whatever it reaches.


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

    def allocate(nbytes, slack=spaces.SLACK):
        array, around = guarded(nbytes, slack, at_front)
        surroundings.extend(around)
        return array

    def link(bundle, image, lent, threads, sparse):
        whole, regions, apart = linker.Linked(bundle, image, lent, threads), [], {}
        for number, (region, _, nbytes) in enumerate(image.buffers.tolist()):
            space, name, _ = image.manifest.regions[region]
            if space is Space.STATE:
                array = whole.bytes_of(number)
            else:
                array = allocate(nbytes, 0 if space is Space.MODEL else spaces.SLACK)
                if space is not Space.ARENA and not name.startswith("input"):
                    array[:] = whole.bytes_of(number)
            regions.append(Region(Space.STATE, str(number), nbytes))
            apart[Space.STATE, str(number)] = array
        manifest = image.manifest._replace(regions=regions)
        split = image._replace(manifest=manifest, buffers=image.buffers.copy())
        split.buffers["region"], split.buffers["offset"] = np.arange(len(regions)), 0
        with mock.patch.object(spaces, "allocate", allocate):  # for the scratch memory
            return linker.Linked(bundle, split, apart, threads)

    with mock.patch.object(session, "Linked", link):
        yield
    assert all((part == GARBAGE).all() for part in surroundings), "a kernel wrote outside"


@contextlib.contextmanager
def eager_threads():
    """Split even the smallest step, however few cores there are and however slow that is."""
    with (
        mock.patch.multiple(linker, CYCLES_PER_PART=1, CYCLES_PER_CHUNK=1, usable_cores=lambda: 8),
        mock.patch.object(trials, "LONG_RUN_SECONDS", 0),
    ):
        yield


def steps_of(executor, inputs):
    planned, arrays = plan_for(executor, inputs)
    return planned.time_steps(arrays)


def assert_native(model, *inputs, tolerance=1e-5, numerics="tflite", threads=3, **options):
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
            executor = qrt.Executor(model, numerics=numerics, threads=count, **options)
            for run in expected:
                for index, (got, want) in enumerate(zip(executor.run(*inputs), run, strict=True)):
                    assert_same(got, want, tolerance, f"output {index}:")
    assert [step.operators for step in steps_of(executor, inputs) if not step.native] == []


def assert_native_on(model, runs, tolerance=1e-5, falls_back=False, **options):
    """As `assert_native`, for a series of runs whose shapes differ, or lead to shapes that differ.

    With inputs of several shapes, all but the first two run on a plan with live extents. It gives
    the number of plans that were made.
    """
    reference = qrt.Executor(model, jit=False)
    expected = [reference.run(*inputs) for inputs in runs]
    for setting, count in (guard_pages(True), 1), (guard_pages(False), 1), (eager_threads(), 3):
        with setting, recorded_plans() as plans:
            executor = qrt.Executor(model, threads=count, **options)
            for number, (inputs, run) in enumerate(zip(runs, expected)):
                for got, want in zip(executor.run(*inputs), run, strict=True):
                    assert_same(got, want, tolerance, f"run {number}:")
    if not falls_back:
        assert [step.call for plan in plans for step in plan.manifest.numpy_steps] == []
    return len(plans)


@contextlib.contextmanager
def recorded_plans():
    plans, plan, link = [], session.Session.plan, session.Session.link

    def checked(self, request):
        try:
            return plan(self, request)
        except BrokenAssumption as error:  # The runtime would try another plan, and hide it.
            raise AssertionError(str(error)) from error

    def record(self, unlinked):
        plans.append(link(self, unlinked))
        return plans[-1]

    with mock.patch.multiple(session.Session, plan=checked, link=record):
        yield plans


def kinds_of_steps(model, *inputs, **options):
    plan, _ = plan_for(qrt.Executor(model, **options), inputs or random_inputs(model))
    return [step.kind for step in plan.manifest.steps]
