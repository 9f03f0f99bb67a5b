"""Kernels whose constants overflow a 32-bit default integer, as NumPy 1 has on Windows."""

from unittest import mock

import pytest

from qrt.compiler.lowering import quantized
from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator, tensor
from tests.kit.platforms import needs_jit

pytestmark = needs_jit


def test_quantized_mean():
    x = tensor((2, 7, 7, 20), "uint8", 0.1, 120)
    assert_native(one_operator("MEAN", [x, constant([1, 2])], [tensor((), "uint8", 0.03, 100)]))


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_int16_addition_by_shifts(activation):
    a, b = (tensor((999,), "int16", 2.0**exponent) for exponent in (-15, -12))
    options = {"pot_scale_int16": True, "fused_activation_function": activation}
    assert_native(one_operator("ADD", [a, b], [b], **options))


def test_addition_of_bytes_finds_its_short_form(monkeypatch):
    monkeypatch.setenv("QRT_MAX_CACHE_BYTES", "0")
    a, b, y = (tensor((300, 300), "int8", scale, 3) for scale in (0.031, 0.047, 0.053))
    with mock.patch.object(
        quantized, "_evaluate_affine", wraps=quantized._evaluate_affine
    ) as short:
        assert_native(one_operator("ADD", [a, b], [y]))
    assert short.called
