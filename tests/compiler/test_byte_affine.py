"""The digits of a weighted sum of bytes. test_elementwise.py runs them on every pair of bytes."""

import numpy as np
import pytest

from qrt.compiler.ir.byte_affine import ByteAffine
from tests.compiler.test_float_rescale import stage

STAGE = stage(1, 0)


@pytest.mark.parametrize(
    ("a", "b", "shift"),
    [(0x7F7F7F, 0x808080, 23), (0xFD8001, -0x80, 23), (-0xFF0080, 0x12345, 24), (0x3FFFF, 1, 18)],
)
def test_long_multiplication_gives_every_sum(a, b, shift):
    c = -128 * (a + b) + 12345
    affine = ByteAffine.of(a, b, c, shift, STAGE)
    i, j = np.indices((256, 256), np.int64)
    lanes = np.stack([i, j, i, j], axis=-1) - 128
    low, middle, top = (lanes @ digit for digit in np.int32(affine.digits).view("i1").reshape(3, 4))
    total = (((affine.start + low >> 8) + middle >> 8) + top) << affine.left_shift
    assert (total >> 24 == i * a + j * b + c >> shift).all()


@pytest.mark.parametrize(("a", "c"), [(2**24, -(2**31)), (2**20, 2**31)])
def test_it_declines_numbers_that_are_too_large(a, c):
    assert ByteAffine.of(a, 1, c, 23, STAGE) is None
