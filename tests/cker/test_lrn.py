import functools

import numpy as np
import pytest

import qrt
from qrt.cker import LRNParams, lrn, lrn_backward
from tests.kit import assert_same, random_array
from tests.kit.gradients import numeric_gradient
from tests.kit.onednn import TRAINING, Primitive

ALGS = {"across_channels": 0xAFF, "within_channel": 0xBFF}
algs = pytest.mark.parametrize("alg", ALGS)
sizes = pytest.mark.parametrize("size", [1, 3, 4, 5, 21])


@algs
@sizes
@pytest.mark.parametrize("shape", [(2, 7, 6), (2, 7, 5, 6), (1, 3, 4, 3, 5)])
def test_matches_onednn(alg, size, shape):
    params, settings = LRNParams(alg, size, 0.8, 0.6, 1.5), (size, 0.8, 0.6, 1.5)
    src, diff_dst = random_array((2, *shape))
    dst, diff_src = np.empty_like(src), np.empty_like(src)
    forward = Primitive("lrn_forward", TRAINING, ALGS[alg], src, *settings)
    forward.run(src=src, dst=dst)
    backward = Primitive("lrn_backward", ALGS[alg], src, src, *settings, forward=forward)
    backward.run(src=src, diff_dst=diff_dst, diff_src=diff_src)
    assert_same(lrn(params, src), dst)
    assert_same(lrn_backward(params, src, diff_dst), diff_src)


@algs
@sizes
def test_backward_matches_finite_differences(alg, size):
    params = LRNParams(alg, size, alpha=2.0, beta=0.75, k=0.5)
    src, diff_dst = random_array((2, 1, 5, 3, 4), "float64")
    expected = numeric_gradient(functools.partial(lrn, params), src, diff_dst)
    assert_same(lrn_backward(params, src, diff_dst), expected, 1e-7)


@algs
def test_channels_can_be_last(alg):
    src = random_array((2, 7, 5, 6))
    last = lrn(LRNParams(alg, alpha=1.0, axis=-1), np.moveaxis(src, 1, -1))
    assert_same(np.moveaxis(last, -1, 1), lrn(LRNParams(alg, alpha=1.0), src))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LRNParams("sideways"), "across_channels, within_channel"),
        (lambda: LRNParams(k="1"), "k must be a number"),
        (lambda: LRNParams(local_size=0), "local_size"),
        (lambda: lrn(LRNParams(), np.ones(3)), r"src has shape \(3,\)"),
        (lambda: lrn_backward(LRNParams(), np.ones((2, 3)), np.ones(3)), r"diff_dst.*\(2, 3\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(qrt.Error, match=message):
        call()
