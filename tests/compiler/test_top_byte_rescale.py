"""Requantization by a fixed-point multiply-add, on the sums at each step of the result."""

import numpy as np
import pytest

from qrt.compiler.ir.requantize import shows_negatives
from qrt.compiler.ir.top_byte_rescale import TopByteRescale
from tests.compiler.harness import assert_native
from tests.compiler.test_float_rescale import EVERY_INT8, WIDEST, offset_by, stage

# Each right shift from 1 to 24. With a power of two, every step is a tie.
FACTORS = np.outer(2.0 ** -np.arange(1, 25), [0.5, 0.7183]).ravel()
ZERO_POINTS = [-128, -3, 127]


def top_bytes(rescale, sums):
    """What the instructions give, so that any processor can check the constants."""
    multiplier, addend, left_shift = (x.astype(np.int64) for x in rescale[1:])
    addend = addend - (sums < 0) * shows_negatives(rescale.stage)
    total = (((sums * multiplier + 2**30) >> 31) + addend).clip(-(2**31), 2**31 - 1)
    return (total << left_shift).clip(-(2**31), 2**31 - 1) >> 24


def steps(levels):
    """[level, channel]: about the sum from which a channel gives that level."""
    return (
        ((np.array(levels)[:, None] - 0.5) / FACTORS).clip(-(2**31) + 256, 2**31 - 256).astype(int)
    )


@pytest.mark.parametrize("zero_point", ZERO_POINTS)
def test_constants_give_the_reference_around_every_step(zero_point):
    sums = steps(range(-257, 258)) + np.arange(-3, 4).reshape(-1, 1, 1)
    reference = stage(FACTORS, zero_point)
    assert (top_bytes(TopByteRescale.of(reference, lambda: WIDEST), sums) == reference(sums)).all()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("zero_point", ZERO_POINTS)
def test_sums_around_a_step(zero_point):
    sums = steps([-127 - zero_point, -1, 0, 1, 127 - zero_point, 300])
    assert_native(offset_by(sums.ravel(), np.tile(FACTORS, len(sums)), zero_point), EVERY_INT8)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("zero_point", ZERO_POINTS)
def test_dead_channels_keep_their_level(zero_point):
    factors, sums = [1e-8, 1e-8, 1e-8, 1e-12, 0.0123], np.array([2**30, -(2**30), 0, 2**29, 77])
    assert TopByteRescale.of(stage(factors, zero_point), lambda: (sums - 128, sums + 127))
    assert_native(offset_by(sums, factors, zero_point), EVERY_INT8)


@pytest.mark.parametrize("factor", [0.7, 1.7, 1e-8], ids=["no shift", "left", "too many bits"])
def test_it_declines_what_it_cannot_do_exactly(factor):
    assert TopByteRescale.of(stage([0.01, factor], 0), lambda: WIDEST) is None
