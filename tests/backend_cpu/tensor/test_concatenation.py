import numpy as np
import pytest

import qrt
from tests.backend_cpu.movement import TYPES, build, check, i32, refuses, run, strings, typed
from tests.kit import assert_matches_peer, one_operator, tensor


@pytest.mark.parametrize("type", TYPES)
def test_matches_peer(type):
    check("CONCATENATION", *(typed((2, size, 3), type) for size in (1, 0, 4)), axis=-2)
    check("PACK", *[typed((2, 3), type)] * 3, axis=-2, values_count=3)


@pytest.mark.parametrize("seed", range(10))
def test_uint8_inputs_are_rescaled(seed):
    rng = np.random.default_rng(seed)
    a, b, out = (tensor((256,), "uint8", rng.uniform(0.01, 1), rng.integers(256)) for _ in range(3))
    model = one_operator("CONCATENATION", [a, b, out], [out])
    assert_matches_peer(model, *[np.arange(256, dtype=np.uint8)] * 3)


def test_int8_inputs_are_rescaled():
    x = tensor((3,), "int8", 1.0, -10)
    model, _ = build("CONCATENATION", x, out=tensor((), "int8", 0.5, 3))
    assert qrt.Executor(model).run(np.int8([-128, -12, 5]))[0].tolist() == [-128, -1, 33]


def test_scalars_and_strings():
    check("PACK", tensor(()), tensor(()), values_count=2)
    assert run("CONCATENATION", 1, 2) == [[1, 2]]
    assert run("CONCATENATION", strings(b"a"), strings(b"", b"c")) == [[b"a", b"", b"c"]]


def test_refusals():
    refuses("differ in shape", "CONCATENATION", tensor((2, 3)), tensor((2, 4)))
    refuses("differ in shape", "PACK", tensor((2,)), tensor((3,)))
    refuses("is int32", "CONCATENATION", tensor((1,)), i32(1))
    refuses("activation", "CONCATENATION", tensor((1,)), fused_activation_function="RELU")
