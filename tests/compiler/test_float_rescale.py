"""Requantization in float32, on the sums that come closest to a step of the result."""

import numpy as np
import pytest

import qrt
from qrt.cker.arithmetic.rescale import OutputStage, Rescale
from qrt.compiler.ir.float_rescale import FloatRescale
from qrt.compiler.ir.fma_rescale import FmaRescale
from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator, tensor

EVERY_INT8 = np.arange(-128, 128).astype(np.int8).reshape(256, 1)
WIDEST = np.array(-(2**30)), np.array(2**30)


@pytest.fixture(autouse=True)
def without_the_shorter_form(monkeypatch):
    monkeypatch.setattr(FmaRescale, "of", lambda *_: None)


def offset_by(biases, factors, zero_point):
    """Each channel's sums are the 256 around its bias."""
    weights = constant(np.ones((len(biases), 1), np.int8), factors)
    inputs = [tensor((256, 1), "int8", 1), weights, constant(np.int32(biases), factors)]
    return one_operator(
        "FULLY_CONNECTED", inputs, [tensor((256, len(biases)), "int8", 1, zero_point)]
    )


def stage(factors, zero_point):
    return OutputStage(Rescale.by(factors), zero_point, -128, 127, np.dtype(np.int8))


def near_misses(right, rng):
    """Of many factors with this right shift, those whose line passes a level most closely.

    It gives (factor, sum) for the closest from below, and for the closest from above.
    """
    factors = np.float32(rng.uniform(0.5, 1, 300) / 2**right)
    multiplier = Rescale.by(factors).multiplier.astype(np.int64)[:, None]
    halves = 2**30 + (2**30 << right if right else 0)
    sums, below = np.divmod((np.arange(1, 255) << 31 + right) - halves, multiplier)
    for distances in np.where(below, below, 2**31), multiplier - below:
        at = np.unravel_index(distances.argmin(), distances.shape)
        yield factors[at[0]], sums[at]


@pytest.mark.usefixtures("isa")
def test_sums_that_all_but_reach_a_level():
    rng = np.random.default_rng(0)
    factors, sums = zip(*(miss for right in range(15) for miss in near_misses(right, rng)))
    assert FloatRescale.of(stage(factors, -128), *WIDEST)
    assert_native(offset_by(sums, factors, -128), EVERY_INT8)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("zero_point", "sign"), [(-127, 1), (127, -1), (0, 0)])
def test_results_of_either_sign(zero_point, sign):
    rng = np.random.default_rng(1)
    misses = [miss for right in range(15) for miss in near_misses(right, rng)]
    factors, sums = zip(*(x for x in misses if FloatRescale.of(stage(x[0], zero_point), *WIDEST)))
    assert len(factors) > 20
    assert_native(offset_by(sign * np.array(sums), factors, zero_point), EVERY_INT8)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("zero_point", [-128, 5])
def test_dead_and_saturated_channels(zero_point):
    factors = [3e-8, 3e-8, 3e-8, 1e-12, 0.0123, 0.0123, 0.0123, 1e-6]
    sums = np.array([2**30, -(2**30), 0, 2**29, 2**30, -(2**30), 0, 2**29])
    assert FloatRescale.of(stage(factors, zero_point), sums - 128, sums + 127)
    assert_native(offset_by(sums, factors, zero_point), EVERY_INT8)


@pytest.mark.parametrize(
    ("factor", "zero_point"),
    [(0.25, 0), (1.7, -128), (2e-5, -128)],
    ids=["a tie of negative sums", "a left shift", "too many bits"],
)
def test_it_declines_what_it_cannot_do_exactly(factor, zero_point):
    assert FloatRescale.of(stage(factor, zero_point), *WIDEST) is None


def test_the_callers_rounding_mode_is_kept():
    qrt.Executor(offset_by([0] * 8, [0.3] * 8, -128), threads=1).run(EVERY_INT8)
    one, most_of_a_step = np.float32([1, 0.75 * 2**-23])
    assert one + most_of_a_step > one
