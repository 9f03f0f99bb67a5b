"""numerics="micro" against the tflite-micro wheel, wherever its arithmetic is not TFLite's.

Scales are drawn at random, since a factor's precision shows for only some of them.
"""

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator, random_array, random_inputs, tensor
from tests.kit.micro import assert_matches_micro, micro_runs, needs_micro
from tests.kit.products import KINDS
from tests.kit.recurrent import lstm

pytestmark = needs_micro

SIGMOID_OUTPUTS = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}


def drawn(rng, shape, type):
    scale = rng.uniform(1, 16) / np.iinfo(type).max
    return tensor(shape, type, scale, int(rng.integers(-60, 60)) if type == "int8" else 0)


def every_value(type):
    return np.arange(np.iinfo(type).min, np.iinfo(type).max + 1).astype(type)


@pytest.mark.parametrize("name", SIGMOID_OUTPUTS)
def test_int8_sigmoids(name):
    x, differs = every_value("int8"), False
    for scale in np.geomspace(0.003, 9, 60):
        ends = (
            [tensor(x.shape, "int8", scale, 11)],
            [tensor(x.shape, "int8", *SIGMOID_OUTPUTS[name])],
        )
        model = one_operator(name, *ends)
        assert_matches_micro(model, [x], jits=[False])
        differs |= (qrt.Executor(model, jit=False).run(x)[0] != micro_runs(model, [[x]])[0]).any()
    assert differs, "these scales do not tell the profiles apart"


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize("name", ["RELU", "RELU6", "ABS", "LEAKY_RELU", "RSQRT"])
def test_functions_of_every_value(name, type):
    options = {"alpha": 0.2} if name == "LEAKY_RELU" else {}
    rng, x = np.random.default_rng(0), every_value(type)
    for _ in range(4):
        source, output = drawn(rng, x.shape, type), drawn(rng, x.shape, type)
        allowed = np.maximum(x, source.quantization.zero_point) if name == "RSQRT" else x
        model = one_operator(name, [source], [output], **options)
        assert_matches_micro(model, [allowed], jits=[False])


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "SQUARED_DIFFERENCE"])
def test_arithmetic(name, type):
    rng = np.random.default_rng(0)
    a, b, output = (drawn(rng, (2**15,), type) for _ in range(3))
    assert_matches_micro(one_operator(name, [a, b], [output]))


@pytest.mark.parametrize("name", ["ADD", "SUB"])
def test_int16_with_scales_that_are_powers_of_two(name):
    coarse, fine = tensor((512,), "int16", 2**-12), tensor((512,), "int16", 2**-14)
    assert_matches_micro(one_operator(name, [coarse, fine], [coarse], pot_scale_int16=True))


@pytest.mark.parametrize("beta", [1.0, 0.7])
def test_int16_softmax(beta):
    source = drawn(np.random.default_rng(0), (8192, 8), "int16")
    output = tensor(source.shape, "int16", 2**-15)
    assert_matches_micro(one_operator("SOFTMAX", [source], [output], beta=beta))


@pytest.mark.parametrize("name", ["int8", "int8-per-channel", "int16-bias32", "int16-no-bias"])
def test_fully_connected(name):
    *inputs, output = KINDS[name].operands((128, 16), (64, 16))
    quantization = output.quantization
    output = tensor((128, 64), output.type, quantization.scale, quantization.zero_point)
    assert_matches_micro(one_operator("FULLY_CONNECTED", inputs, [output], **KINDS[name].options()))


def test_space_to_batch_pads_with_a_stored_zero():
    inputs = [tensor((1, 2, 2, 1), "int8", 0.1, 9), constant([2, 2]), constant([[1, 1], [1, 1]])]
    output = tensor((4, 2, 2, 1), "int8", 0.1, 9)
    assert_matches_micro(one_operator("SPACE_TO_BATCH_ND", inputs, [output]))


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize(
    "options",
    [
        {"cell_bits": 0, "cells": 16},
        {"cell_bits": 5, "cells": 16, "cell_clip": 3.0, "time_major": False},
        {"cell_bits": 3, "cells": 256},  # whose recurrent product saturates
    ],
)
def test_lstm_run_after_run(type, options):
    model = lstm(type, shape=(6, 2, 20), **options)
    assert_matches_micro(model, *(random_inputs(model, seed) for seed in range(5)))


@pytest.mark.parametrize("type", ["int8", "int16"])
def test_the_lstm_is_native(type):
    assert_native(lstm(type), numerics="micro", threads=2)


def test_an_lstm_that_micro_lacks_is_tflites():
    model, x = lstm("int8", "peephole"), random_array((4, 2, 5), "int8")
    micro, tflite = (qrt.Executor(model, numerics=name, jit=False) for name in ("micro", "tflite"))
    np.testing.assert_array_equal(micro.run(x)[0], tflite.run(x)[0])
