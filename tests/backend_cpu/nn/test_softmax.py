import platform

import numpy as np
import pytest

import qrt
from tests.kit import (
    assert_matches_peer,
    assert_same,
    litert_only,
    one_operator,
    random_inputs,
    run_peer,
    tensor,
)

PROBABILITIES = {
    ("float32", "float32"): (),
    ("uint8", "uint8"): (2**-8, 0),
    ("int8", "int8"): (2**-8, -128),
    ("uint8", "int16"): (2**-16, -32768),
    ("int8", "int16"): (2**-16, -32768),
    ("int16", "int16"): (2**-15, 0),
}
LOGARITHMS = {"float32": (), "uint8": (1 / 16, 255), "int8": (1 / 16, 127)}


def softmax(types, shape, scale=0.06, beta=1.0):
    scale = {"float32": None, "int16": scale / 256}.get(types[0], scale)
    x, y = tensor(shape, types[0], scale), tensor(shape, types[1], *PROBABILITIES[types])
    return one_operator("SOFTMAX", [x], [y], beta=beta)


def log_softmax(type, shape, scale=0.06):
    x = tensor(shape, type, None if type == "float32" else scale)
    return one_operator("LOG_SOFTMAX", [x], [tensor(shape, type, *LOGARITHMS[type])])


@pytest.mark.parametrize("types", PROBABILITIES)
@pytest.mark.parametrize(
    ("shape", "scale", "beta"),
    [((1,), 0.1, 1.0), ((300, 12), 0.06, 1.0), ((2, 3, 101), 1e-4, 0.4), ((1, 2, 9, 5), 20.0, 2.5)],
)
def test_softmax(types, shape, scale, beta):
    assert_matches_peer(softmax(types, shape, scale, beta))


@litert_only
def test_float16_softmax():
    x = tensor((3, 9), "float16")
    assert_matches_peer(one_operator("SOFTMAX", [x], [x], beta=1.0), tolerance=2e-3)


@pytest.mark.parametrize("type", LOGARITHMS)
@pytest.mark.parametrize(("shape", "scale"), [((300, 12), 0.06), ((3, 900), 1e-3), ((9, 5), 40.0)])
def test_log_softmax(type, shape, scale):
    assert_matches_peer(log_softmax(type, shape, scale))


@pytest.mark.parametrize("type", ["uint8", "int8"])
def test_onert_numerics_are_the_optimized_kernels(type):
    """So they are on x86-64. On 64-bit Arm the peer's softmax uses the byte tables."""
    shape = (20_000, 12)
    models = [log_softmax(type, shape)]
    if platform.machine() not in ("aarch64", "arm64"):
        models.append(softmax((type, type), shape))
    for model in models:
        (x,) = random_inputs(model)
        got = qrt.Executor(model, numerics="onert").run(x)[0]
        assert_same(got, run_peer(model, x, reference=False)[0])
        assert (got != qrt.Executor(model).run(x)[0]).any()


@pytest.mark.parametrize(
    ("types", "length", "expected"),
    [(("uint8", "uint8"), 1001, 0), (("int8", "int16"), 8192, -32760), (("int16",) * 2, 2**17, 0)],
)
def test_level_rows_too_long_for_the_reference(types, length, expected):
    (y,) = qrt.Executor(softmax(types, (1, length))).run(np.ones((1, length), types[0]))
    assert (y == expected).all()


@pytest.mark.parametrize("types", PROBABILITIES)
def test_negative_beta_favours_the_smallest(types):
    x = np.array([[5, 1, 9]], types[0])
    (y,) = qrt.Executor(softmax(types, x.shape, beta=-1e6)).run(x)
    assert y[0, 0] == y[0, 2] < y[0, 1]


@pytest.mark.parametrize("types", PROBABILITIES)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(types, shape):
    assert qrt.Executor(softmax(types, shape)).run(np.ones(shape, types[0]))[0].shape == shape


@pytest.mark.parametrize(
    ("x", "y", "beta", "message"),
    [
        (tensor(()), tensor(()), 1.0, "needs an axis"),
        (tensor((3,)), tensor((3,)), np.nan, "beta must be finite"),
        (tensor((3,), "int8", 0.1), tensor((3,), "int8", 0.1), 1.0, "zero point -128"),
        (tensor((3,), "int8", 0.1), tensor((3,)), 1.0, "gives float32"),
    ],
)
def test_refusals(x, y, beta, message):
    with pytest.raises(qrt.Error, match=message):
        qrt.Executor(one_operator("SOFTMAX", [x], [y], beta=beta)).run(np.ones(x.shape, x.dtype))
