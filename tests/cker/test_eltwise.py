import math

import numpy as np
import pytest

import qrt
from qrt.cker import EltwiseParams, eltwise, eltwise_backward
from qrt.cker.arithmetic import libm
from qrt.cker.eltwise import KINDS
from tests.kit.onednn import TRAINING, Primitive

TWIN = "_use_dst_for_bwd"
FIRST = "relu tanh elu square abs sqrt linear bounded_relu soft_relu logistic exp gelu_tanh swish"
LATER = "clip_v2 pow gelu_erf round logsigmoid mish hardswish"
TWINS = "relu tanh elu sqrt logistic exp clip_v2"
NUMBERS = {
    **{name: 0x1F + 0x10 * k for k, name in enumerate([*FIRST.split(), "log", "clip"])},
    **{name: 0x10 + 0x10 * k for k, name in enumerate(LATER.split())},
    **{name + TWIN: 0x100 + k for k, name in enumerate(TWINS.split())},
    "gelu": 0xCF,
}
DIFFERENTIABLE = [alg for alg in NUMBERS if alg != "round"]
KINKS = [-3, 0, 0.25, 0.5, 1.5, 2, 2.5, 3]


def sources(alg, *extra):
    values = np.concatenate([np.random.default_rng(0).normal(0, 3, 200), extra])
    return values[values > 0] if alg.removesuffix(TWIN) in ("sqrt", "log", "pow") else values


def backward(params, src, diff_dst):
    data = eltwise(params, src) if params.alg.endswith(TWIN) else src
    return eltwise_backward(params, data, diff_dst)


def test_the_kinds_are_onednn_s():
    assert KINDS.keys() == NUMBERS.keys()


@pytest.mark.parametrize("alpha, beta", [(0.25, 1.5), (0.0, 0.0), (2.0, 3.0)])
@pytest.mark.parametrize("alg", NUMBERS)
def test_matches_onednn(alg, alpha, beta):
    params = EltwiseParams(alg, alpha, beta)
    src = sources(alg, *KINKS, -20, 20).astype(np.float32)
    dst, diff_src, diff_dst = np.empty_like(src), np.empty_like(src), np.cos(src)
    forward = Primitive("eltwise_forward", TRAINING, NUMBERS[alg], src, alpha, beta)
    forward.run(src=src, dst=dst)
    np.testing.assert_allclose(eltwise(params, src), dst, rtol=1e-5, atol=1e-5)
    if alg != "round":
        data = dst if alg.endswith(TWIN) else src
        primitive = Primitive(
            "eltwise_backward", NUMBERS[alg], src, src, alpha, beta, forward=forward
        )
        named = {"dst" if alg.endswith(TWIN) else "src": data}
        primitive.run(**named, diff_dst=diff_dst, diff_src=diff_src)
        got = eltwise_backward(params, data, diff_dst)
        np.testing.assert_allclose(got, diff_src, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("alg", DIFFERENTIABLE)
def test_backward_matches_finite_differences(alg):
    params, src, step = EltwiseParams(alg, 0.25, 1.5), sources(alg), 1e-6
    slopes = (eltwise(params, src + step) - eltwise(params, src - step)) / (2 * step)
    diff_dst = np.cos(src)
    np.testing.assert_allclose(backward(params, src, diff_dst), diff_dst * slopes, 1e-6, 1e-8)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_shape_and_type_are_kept(dtype, shape):
    src = np.full(shape, 0.5, dtype)
    for alg in DIFFERENTIABLE:
        params = EltwiseParams(alg, 0.25, 1.5)
        for result in eltwise(params, src), backward(params, src, src):
            assert (result.dtype, result.shape) == (dtype, shape), alg


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "alg", ["elu", "soft_relu", "logistic", "gelu_tanh", "swish", "gelu_erf", "logsigmoid", "mish"]
)
def test_large_sources_stay_finite(alg):
    params, src = EltwiseParams(alg, 1.0), np.float32([-1e4, -100, 100, 1e4])
    assert np.isfinite([eltwise(params, src), backward(params, src, np.ones_like(src))]).all()


@pytest.mark.parametrize("dtype, zero_point", [(np.uint8, 100), (np.int8, -28)])
@pytest.mark.parametrize("alg", NUMBERS)
def test_bytes_are_the_nearest_to_the_real_function(alg, dtype, zero_point):
    limits = np.iinfo(dtype)
    src = np.arange(limits.min, limits.max + 1)
    real = eltwise(EltwiseParams(alg, 0.25, 1.5), (src - zero_point) / 32)
    want = np.clip(np.nan_to_num(real / 0.03 + 7, nan=limits.min), limits.min, limits.max)
    got = eltwise(EltwiseParams(alg, 0.25, 1.5, (1 / 32, zero_point), (0.03, 7)), src.astype(dtype))
    assert got.dtype == dtype
    assert np.abs(got - want).max() <= 0.5001


def test_bytes_keep_their_quantization_by_default():
    params = EltwiseParams("relu", src_quantization=(0.1, 5))
    assert eltwise(params, np.int8([-9, 5, 60])).tolist() == [5, 5, 60]
    assert eltwise(params, np.uint8([0, 200])).tolist() == [5, 200]


def test_erfc_is_accurate_far_into_its_tail():
    x = np.concatenate([np.linspace(-7, 26, 3001), [-np.inf, np.inf, 40]])
    np.testing.assert_allclose(libm.erfc(x), [math.erfc(value) for value in x], rtol=1e-12)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: EltwiseParams("sigmoid"), "choose from.*logistic"),
        (lambda: EltwiseParams("clip", None), "alpha must be a number"),
        (lambda: eltwise(EltwiseParams("exp"), [[1.0], [1.0, 2.0]]), "src is no array"),
        (lambda: eltwise(EltwiseParams("exp", 0, 0, 0.1), np.int8([1])), "scale, zero_point"),
        (lambda: eltwise(EltwiseParams("exp", 0, 0, (1, 0.5)), np.int8([1])), "scale, zero_point"),
        (lambda: EltwiseParams("bounded_relu", -1), "alpha >= 0"),
        (lambda: EltwiseParams("elu" + TWIN, -1), "alpha >= 0"),
        (lambda: EltwiseParams("clip_v2", 2, 1), "alpha <= beta"),
        (lambda: eltwise(EltwiseParams("exp"), np.int32([1])), "src must hold floats"),
        (lambda: eltwise(EltwiseParams("exp"), np.int8([1])), "needs src_quantization"),
        (lambda: eltwise(EltwiseParams("exp", 0, 0, (0, 0)), np.int8([1])), "positive scale"),
        (lambda: eltwise(EltwiseParams("exp", 0, 0, (1, 200)), np.int8([1])), "int8 can hold"),
        (lambda: eltwise_backward(EltwiseParams("round"), [1.0], [1.0]), "no backward"),
        (lambda: eltwise_backward(EltwiseParams("exp"), [1.0], [1.0, 2.0]), r"diff_dst.*\(1,\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(qrt.Error, match=message):
        call()
