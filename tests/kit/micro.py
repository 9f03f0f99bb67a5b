"""The tflite-micro wheel, as the judge of numerics="micro"."""

import importlib.util

import pytest

import qrt
from qrt.format import load
from tests.kit.oracle import assert_same, random_inputs

needs_micro = pytest.mark.skipif(
    importlib.util.find_spec("tflite_micro") is None, reason="needs tflite-micro"
)


# Micro reads some of its arena unset. malloc maps so large a block afresh, which makes it zeros.
ARENA_BYTES = 2**26


def micro_runs(model, runs):
    """The first output of each of consecutive runs."""
    return [outputs[0] for outputs in micro_outputs(model, runs, count=1)]


def micro_outputs(model, runs, count=None):
    """The outputs of each of consecutive runs. It is in this process, which may abort."""
    runtime = pytest.importorskip("tflite_micro").runtime
    interpreter, outputs = runtime.Interpreter.from_bytes(model, arena_size=ARENA_BYTES), []
    count = count or len(load(model).graphs[0].outputs)
    for inputs in runs:
        for index, array in enumerate(inputs):
            interpreter.set_input(array, index)
        interpreter.invoke()
        outputs.append([interpreter.get_output(at) for at in range(count)])
    return outputs


def assert_matches_micro(model, *runs, jits=(False, True)):
    """Over consecutive runs: by default one, on random inputs."""
    runs = runs or [random_inputs(model)]
    expected = micro_runs(model, runs)
    for jit in jits:
        executor = qrt.Executor(model, numerics="micro", jit=jit)
        for number, (inputs, want) in enumerate(zip(runs, expected)):
            assert_same(executor.run(*inputs)[0], want, message=f"run {number}, jit={jit}:")
