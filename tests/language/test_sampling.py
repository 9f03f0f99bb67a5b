import numpy as np
import pytest

import qrt
from qrt.language.sampling import Sampling

CHANCES = np.array([0.1, 0.4, 0.0, 0.3, 0.2])


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(0), [0, 1, 0, 0, 0]),
        (Sampling(1e-320), [0, 1, 0, 0, 0]),
        (Sampling(1), CHANCES),
        (Sampling(0.5), CHANCES**2),
        (Sampling(1, top_k=3), [0, 4, 0, 3, 2]),
        (Sampling(1, top_k=99), CHANCES),
        (Sampling(1, top_p=0.6), [0, 4, 0, 3, 0]),
        (Sampling(1, top_p=0.01), [0, 1, 0, 0, 0]),
        (Sampling(1, top_k=2, top_p=0.55), [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
def test_frequencies(sampling, weights):
    with np.errstate(divide="ignore"):
        logits = np.log(CHANCES, dtype=np.float32) + 100
    random = np.random.default_rng(0)
    counts = np.bincount([sampling.choose(logits, random) for _ in range(2000)], minlength=5)
    assert list(counts > 0) == list(np.array(weights) > 0)
    np.testing.assert_allclose(counts / 2000, weights / np.sum(weights), atol=0.03)


def test_top_k_or_top_p_alone_asks_for_sampling():
    assert Sampling().overridden(None, 5, None) == Sampling(1, 5)
    assert Sampling(0.7, 40).overridden(None, None, 0.9) == Sampling(0.7, 40, 0.9)
    assert Sampling(0.7, 40).overridden(0, None, None).temperature == 0


def test_a_repetition_penalty_lowers_each_earlier_token_once():
    logits = np.float32([4, -4, 4, -4])
    Sampling(repetition_penalty=2).penalize(logits, [0, 1, 0])
    assert list(logits) == [2, -8, 4, -4]


@pytest.mark.parametrize("penalty", [0, -1, np.inf, np.nan, "2"])
def test_a_bad_repetition_penalty(penalty):
    with pytest.raises(qrt.InputError, match="repetition_penalty"):
        Sampling().overridden(None, None, None, penalty)


def test_a_nan_is_an_error():
    with pytest.raises(qrt.ModelError, match="not finite"):
        Sampling().choose(np.float32([1, np.nan]), np.random.default_rng(0))
