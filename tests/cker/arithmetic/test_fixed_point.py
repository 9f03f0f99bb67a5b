"""The fixed-point primitives, against exact arithmetic on Python's integers and fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from qrt.cker.arithmetic import fixed_point
from qrt.cker.arithmetic.fixed_point import INT32_MAX, INT32_MIN
from qrt.cker.arithmetic.rescale import OutputStage, Rescale, Rounding

RNG = np.random.default_rng(0)
NEAR_POWERS = {
    sign * (2**bit + offset) for sign in (1, -1) for bit in range(32) for offset in (-1, 0, 1)
}
EDGES = sorted(value for value in NEAR_POWERS if INT32_MIN <= value <= INT32_MAX)
VALUES = EDGES + RNG.integers(INT32_MIN, INT32_MAX, 300).tolist()
MULTIPLIERS = [0, 2**30, 2**30 + 1, 3 * 2**29, 1518500250, INT32_MAX]


def ties_up(x):
    return math.floor(x + Fraction(1, 2))


def ties_away(x):
    return ties_up(x) if x >= 0 else -ties_up(-x)


def wrapped(x):
    return (x + 2**31) % 2**32 - 2**31


def test_saturating_rounding_doubling_high_mul():
    got = fixed_point.saturating_rounding_doubling_high_mul(np.c_[VALUES], EDGES[::7])
    want = [[min(ties_up(Fraction(a * b, 2**31)), INT32_MAX) for b in EDGES[::7]] for a in VALUES]
    assert got.tolist() == want


def test_round_half_away_keeps_what_is_not_finite():
    x = np.float32([np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(fixed_point.round_half_away(x), x, strict=True)


def test_shift_right_ties_away():
    got = fixed_point.shift_right_ties_away(np.c_[VALUES], range(32))
    assert got.tolist() == [[ties_away(Fraction(x, 2**n)) for n in range(32)] for x in VALUES]


@pytest.mark.parametrize("shift", [-31, -9, -1, 0, 1, 30])
def test_double_rounding(shift):
    def exact(x, multiplier):
        high = ties_up(Fraction(wrapped(x << max(shift, 0)) * multiplier, 2**31))
        return ties_away(Fraction(high, 2 ** max(-shift, 0)))

    got = fixed_point.multiply_by_quantized_multiplier(np.c_[VALUES], MULTIPLIERS, shift)
    assert got.tolist() == [[exact(x, multiplier) for multiplier in MULTIPLIERS] for x in VALUES]


@pytest.mark.parametrize("shift", [-31, -16, 0, 7])
def test_wide_rounding(shift):
    def exact(x, multiplier):
        short = min(ties_up(Fraction(multiplier, 2**16)), 2**15 - 1)
        return wrapped(ties_up(Fraction(x * short, 2 ** (15 - shift))))

    values = EDGES + [x * 65535 for x in VALUES[::2]]
    got = fixed_point.multiply_int64_by_quantized_multiplier(np.c_[values], MULTIPLIERS, shift)
    assert got.tolist() == [[exact(x, multiplier) for multiplier in MULTIPLIERS] for x in values]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_half_away(dtype):
    ties = np.array([0.5, 1.5, 2.5, 2**22 + 0.5, 2**23 + 1, 2**52 + 1], dtype)
    x = np.concatenate([ties, np.nextafter(ties, dtype(0)), np.nextafter(ties, dtype(np.inf))])
    x = np.concatenate([x, -x])
    got = fixed_point.round_half_away(x)
    assert got.dtype == dtype
    assert got.tolist() == [ties_away(Fraction(value)) for value in x.tolist()]


def test_quantize_multiplier_is_the_nearest_in_31_bits():
    reals = [1.0, 0.5, 1 - 2**-40, 2.0**-32, *np.exp2(RNG.uniform(-31, 30, 300)).tolist()]
    multipliers, shifts = fixed_point.quantize_multiplier(reals)
    for real, multiplier, shift in zip(reals, multipliers.tolist(), shifts.tolist(), strict=True):
        assert 2**30 <= multiplier < 2**31
        assert multiplier == ties_away(Fraction(real) * 2 ** (31 - shift))


def test_a_vanishing_multiplier_is_zero():
    assert np.array(fixed_point.quantize_multiplier([0, 2.0**-33])).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("rounding", "want"),
    [
        (Rounding.DOUBLE, [-2, -1, 1, 2, 2]),  # 5 / 4 rounds twice: to 3 / 2, then to 2
        (Rounding.WIDE, [-1, 0, 1, 1, 2]),
        (Rounding.FLOAT64, [-2, -1, 1, 1, 2]),
    ],
)
def test_the_roundings_differ_on_quarters(rounding, want):
    assert Rescale.by(0.25, rounding)([-6, -2, 2, 5, 6]).tolist() == want


@pytest.mark.parametrize("rounding", Rounding)
def test_output_stage(rounding):
    stage = OutputStage(Rescale.by([0.5, 2], rounding), 10, -5, 100, np.dtype(np.int8))
    sums = np.int64([[8, 8], [-400, 400]])
    assert stage(sums).dtype == np.int8
    assert stage(sums).tolist() == [[14, 26], [-5, 100]]
    assert sums.tolist() == [[8, 8], [-400, 400]]
