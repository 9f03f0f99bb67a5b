"""What the tests of the elementwise operators share."""

import numpy as np
import pytest

import qrt
from tests.kit import assert_same, litert_only, tensor


def typed(shape, type, reach=4.0, offset=0):
    """An 8- or 16-bit tensor has about `reach` on each side. Only 8 bits take the `offset`."""
    if type not in ("uint8", "int8", "int16"):
        return tensor(shape, type)
    if type == "int16":
        return tensor(shape, type, reach / 32767)
    return tensor(shape, type, reach / 127, offset + (128 if type == "uint8" else 0))


def cases(table):
    """(name, type) pairs from {"NAME ...": "type ..."}. A * marks a kernel that only LiteRT has."""
    return [
        pytest.param(name, type.rstrip("*"), marks=[litert_only] if "*" in type else [])
        for names, types in table.items()
        for name in names.split()
        for type in types.split()
    ]


def run(model, *inputs, numerics="tflite"):
    """The one output, which is the same with and without the JIT."""
    plain, compiled = (
        qrt.Executor(model, numerics=numerics, jit=jit).run(*inputs)[0] for jit in (False, True)
    )
    assert_same(compiled, plain)
    return plain


def real(described, stored):
    return (stored - float(described.quantization.zero_point)) * described.quantization.scale


def assert_within_a_step(described, stored, exact):
    quantization, limits = described.quantization, np.iinfo(described.dtype)
    steps = np.clip(exact / quantization.scale + quantization.zero_point, limits.min, limits.max)
    np.testing.assert_allclose(stored, steps, rtol=0, atol=1)
