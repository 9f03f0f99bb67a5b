"""Requantization in one multiply-add, on the sums on both sides of every step of the result."""

import numpy as np
import pytest

from qrt.cker.arithmetic.rescale import OutputStage, Rescale
from qrt.compiler.ir.fma_rescale import FmaRescale
from tests.compiler.harness import assert_native
from tests.compiler.test_float_rescale import EVERY_INT8, offset_by, stage
from tests.kit import constant, one_operator, tensor


def levels_by(fma, sums):
    """What its instructions give, but for the clamp. The product is exact in float64."""
    floats = (sums + fma.start).astype(np.int32).view(np.float32)
    results = (
        floats.astype(np.float64) * fma.scale + (fma.addend.astype(np.float64) - 3 * 2**22)
    ).round()
    return results.astype(np.int64).astype(np.int16) if fma.fits_words else results


@pytest.mark.parametrize("right", range(-2, 12))
def test_every_sum_has_the_references_level(right):
    rng, found = np.random.default_rng(right + 2), 0
    for factor in [2.0**-right, *rng.uniform(0.5, 1, 12) / 2.0**right]:
        zero_point = int(rng.choice([0, 0, 100]))
        relu = OutputStage(Rescale.by(factor), zero_point, zero_point, 255, np.dtype(np.uint8))
        far = int(rng.choice([300, 30_000, 100_000]) / factor)
        if fma := FmaRescale.of(relu, np.array(-far), np.array(far)):
            sums = np.r_[-far, -1000 : int(260 / factor), far].astype(np.int32)
            np.testing.assert_array_equal(levels_by(fma, sums).clip(zero_point, 255), relu(sums))
            found += 1
    assert found >= (12 if -1 <= right < 9 else 2)


@pytest.mark.parametrize("zero_point", [0, 1])
@pytest.mark.parametrize(("factor", "low", "high"), [(1.5, 89, 90), (0.515625, 352, 356)])
def test_a_tie_at_an_end_of_the_sums(factor, low, high, zero_point):
    relu = OutputStage(Rescale.by(factor), zero_point, zero_point, 255, np.dtype(np.uint8))
    sums = np.arange(low, high + 1, dtype=np.int32)
    fma = FmaRescale.of(relu, sums[0], sums[-1])
    assert fma is None or np.array_equal(levels_by(fma, sums), relu(sums))


@pytest.mark.usefixtures("isa")
def test_channels_that_step_saturate_or_are_dead():
    rng = np.random.default_rng(0)
    factors = np.float32(
        [*rng.uniform(0.5, 1, 60) / 2.0 ** rng.integers(-1, 8, 60), 0.3, 0.3, 1e-9]
    )
    sums = np.r_[rng.uniform(0, 255, 60) / factors[:60], 10**6, -(10**6), 2**30].astype(np.int64)
    assert FmaRescale.of(stage(factors, -128), sums - 128, sums + 127).fits_words
    assert_native(offset_by(sums, factors, -128), EVERY_INT8)


@pytest.mark.usefixtures("isa")
def test_results_beyond_16_bits_saturate():
    sums, weights = np.arange(-8, 9) * 100, np.full((17, 3), 127, np.int8)
    assert not FmaRescale.of(stage(0.9, -128), sums - 128 * 381, sums + 127 * 381).fits_words
    inputs = [tensor((256, 3), "int8", 1), constant(weights, 0.9), constant(np.int32(sums), 0.9)]
    model = one_operator("FULLY_CONNECTED", inputs, [tensor((256, 17), "int8", 1, -128)])
    assert_native(model, EVERY_INT8.repeat(3, 1))


@pytest.mark.parametrize(
    ("factor", "zero_point"), [(0.3, 0), (1e-5, -128)], ids=["negative levels", "too many sums"]
)
def test_it_declines_what_it_cannot_do_exactly(factor, zero_point):
    assert FmaRescale.of(stage(factor, zero_point), np.array(-(2**26)), np.array(2**26)) is None
