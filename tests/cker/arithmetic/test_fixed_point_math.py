import numpy as np
import pytest

from qrt.cker.arithmetic import fixed_point_math

INT16 = np.arange(-(2**15), 2**15)
POWERS = 2 ** np.arange(1, 31)
POSITIVE = np.concatenate(
    [POWERS - 1, POWERS, POWERS + 1, [2**31 - 1], np.geomspace(1, 2**31 - 1, 1000).astype(np.int64)]
)


@pytest.mark.parametrize("integer_bits", range(8))
def test_exp(integer_bits):
    x = np.append(-POSITIVE, [0, -(2**31)])
    got = fixed_point_math.exp_on_negative_values(x, integer_bits)
    assert np.abs(got - 2**31 * np.exp(x / 2 ** (31 - integer_bits))).max() <= 500


@pytest.mark.parametrize("integer_bits", range(7))
def test_tanh_and_logistic(integer_bits):
    real = INT16 / 2 ** (15 - integer_bits)
    tanh = fixed_point_math.FixedPointSigmoid(True, integer_bits)(INT16)
    logistic = fixed_point_math.FixedPointSigmoid(False, integer_bits)(INT16)
    assert np.abs(tanh - 2**15 * np.tanh(real)).max() < 13
    assert np.abs(logistic - 2**15 / (1 + np.exp(-real))).max() < 7
    assert max(np.abs(tanh).max(), logistic.max()) < 2**15


def test_reciprocal_even_past_int32():
    x = np.append(POSITIVE, POSITIVE * 1000)
    fraction, exponent = fixed_point_math.reciprocal(x, 12)
    np.testing.assert_allclose(fraction / 2.0 ** (31 + exponent), 2**19 / x, rtol=1e-8)


def test_log_even_past_int32():
    x = np.outer(POSITIVE[POSITIVE >= 2**19], [1, 1000])
    np.testing.assert_allclose(fixed_point_math.log(x, 12, 5) / 2**26, np.log(x / 2**19), atol=1e-7)


def test_inverse_sqrt_counts_zero_as_one():
    x = np.append(POSITIVE, 0)
    multiplier, shift = fixed_point_math.inverse_sqrt_multiplier(x)
    assert multiplier.max() < 2**31 and shift.max() <= 0
    np.testing.assert_allclose(
        multiplier * 2.0 ** (shift - 31), np.maximum(x, 1) ** -0.5, rtol=2e-6
    )
