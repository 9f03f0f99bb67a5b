"""Products of 16-bit floats against NumPy, and which products keep float32."""

import contextlib
import pickle
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.cker.arithmetic.half import Half
from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.compiler import schedule
from qrt.compiler.ir.values import F16, F32, HALF, I32, U32
from qrt.compiler.targets import INSTRUCTION_SETS
from qrt.compiler.targets.portable import Dot
from qrt.format import load
from qrt.planning import narrow_weights
from qrt.runtime.executor import plan_for
from tests.compiler.conftest import TESTED
from tests.compiler.harness import assert_native, recorded_plans
from tests.compiler.layouts import (
    HALF_TOLERANCE,
    Sample,
    assert_matches_numpy,
    half_everywhere,
    random_sample,
    with_free_inputs,
)
from tests.compiler.networks import Network
from tests.compiler.test_attention import MASKED, attention, masked, window
from tests.compiler.test_random_graphs import winograd_network
from tests.compiler.test_weight_only import weights_of
from tests.kit import (
    GraphBuilder,
    assert_same,
    constant,
    language,
    random_array,
    random_inputs,
    tensor,
)
from tests.kit.containers import litertlm_file
from tests.kit.planning import AVAILABLE, UNDER_PYTHON, compiled
from tests.kit.platforms import needs_jit

pytestmark = needs_jit


def _to_bfloat16(x):
    words = x.view(U32)
    rounded = (words + (words >> 16 & 1) + 0x7FFF >> 16).astype(HALF)
    return x.differs(x).select(0x7FC0, rounded)


def _dot_bfloat16(total, x, weights):
    for half in (lambda v: v.view(I32) << 16), (lambda v: v.view(I32) & -0x10000):
        total = half(x).view(F32).multiply_add(half(weights).view(F32), total)
    return total


def _add_float16s(x):
    even, odd = (x.view(F16).shuffle(range(first, 2 * x.lanes, 2)) for first in (0, 1))
    return even.astype(F32) + odd.astype(F32)


# The arithmetic in plain IR, on instruction sets that lack it. AVX2 can convert float16.
PORTABLE = {
    "generic": {
        "half_dot": Dot(2, HALF, HALF, _dot_bfloat16, temporaries=2, half=Half.BFLOAT16),
        "to_half": _to_bfloat16,
    },
    "avx2": {
        "half_dot": INSTRUCTION_SETS["neondot"].half_dot,
        "to_half": INSTRUCTION_SETS["neondot"].to_half,
        "add_float16s": _add_float16s,
    },
}


@pytest.fixture(
    params=[isa for isa in TESTED if isa.half_dot or isa.name in PORTABLE],
    ids=lambda isa: type(isa).__name__,
)
def half(request, monkeypatch):
    """The format of each half dot product that this processor runs."""
    isa = request.param
    monkeypatch.setenv("QRT_ISA", isa.name)
    for name, primitive in PORTABLE.get(isa.name, {}).items():
        monkeypatch.setitem(vars(isa), name, primitive)
    return isa.half_dot.half


@pytest.fixture
def no_front_end(monkeypatch):
    monkeypatch.setattr(schedule, "past_the_front_end", lambda g: {x.number for x in g.calls})


@pytest.fixture
def bfloat16(half):
    if half is not Half.BFLOAT16:
        pytest.skip("it keeps float32 where the format is float16")


def rounded(x):
    """To 8 significant bits, by NumPy's own rounding to even."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 256) / 256, exponent).astype(np.float32)


@contextlib.contextmanager
def numpy_in_bfloat16():
    exact = FloatArithmetic.__call__

    def call(self, product, x, weights, bias):
        return exact(self, product, rounded(x), rounded(weights), bias)

    with mock.patch.object(FloatArithmetic, "__call__", call):
        yield


def steps_in_half(model, *inputs):
    plan, _ = plan_for(qrt.Executor(model, precision="half"), inputs or random_inputs(model))
    return [(step.kind, *step.operators[-1:]) for step in plan.manifest.steps if step.half]


def test_the_rounding_of_weights():
    ties = (np.arange(0x3F80, 0x3F84, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    near = [np.nextafter(ties, np.float32(side)) for side in (0, 2)]
    x = np.concatenate([ties, *near, -ties, random_array((99,)), [0, np.inf]], dtype=np.float32)
    nan = np.uint32([0x7FFFFFFF, 0x7F800001]).view(np.float32)
    got, nans = ((Half.BFLOAT16.bits(v).astype(np.uint32) << 16).view(np.float32) for v in (x, nan))
    np.testing.assert_array_equal(got, rounded(x))
    assert np.isnan(nans).all()


PRODUCTS = {
    "dense": lambda net: net.dense(net.input(7, 134), 37, fused_activation_function="RELU"),
    "long row": lambda net: net.dense(net.input(1, 1030), 16),
    "strided": lambda net: net.conv(net.input(2, 7, 9, 18), 19, size=3, stride=3),
    "grouped": lambda net: net.conv(net.input(1, 5, 6, 32), 34, size=3, dilation=2, groups=2),
    "transposed": lambda net: net.transpose_conv(net.input(1, 3, 4, 34), 17, 3, 2),
    "computed": lambda net: net.matmul(net.input(2, 5, 34), net.input(2, 34, 21)),
    "turned": lambda net: net.matmul(net.input(2, 38, 17), net.input(19, 38), True, True),
}
NOT_IN_FLOAT16 = ("transposed", "computed", "turned")


@pytest.mark.usefixtures("no_front_end")
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_product_is_the_sum_of_its_rounded_factors(half, kind):
    net = Network("float32")
    model = net.model(PRODUCTS[kind](net))
    if half is Half.BFLOAT16:
        with numpy_in_bfloat16():
            assert_native(model, precision="half")
    else:
        assert_native(model, precision="half", tolerance=3e-3)
    assert bool(steps_in_half(model)) == (half is Half.BFLOAT16 or kind not in NOT_IN_FLOAT16)


@pytest.mark.usefixtures("no_front_end")
@pytest.mark.parametrize(
    "other", [x for x in UNDER_PYTHON if x.half_dot and x not in TESTED], ids=lambda isa: isa.name
)
def test_products_compile_for_other_processors(other):
    net = Network("float32")
    image = compiled(net.model(*(make(net) for make in PRODUCTS.values())), other, precision="half")
    assert {step.half for step in image.manifest.steps} == {None, other.half_dot.half.value}


@pytest.mark.usefixtures("half", "no_front_end")
def test_two_products_scale_one_input_each_in_its_own_way():
    """Live rows keep their axes. Each has its own scale, but a window needs one for them all."""
    net = Network("float32")
    x = net.elementwise("ABS", net.input(1, 4, 4, 128))
    rows = net.matmul(x, net.constant(1, 1, 128, 16))
    model = with_free_inputs(
        load(net.model(rows, net.conv(x, 16, size=2, stride=2))), [(1, 4, 4, 128)]
    )
    images = [random_array((1, n, n + 1, 128)) for n in (3, 5, 4)]
    runs = [[x * np.arange(1, x.shape[2] + 1, dtype=np.float32)[:, None]] for x in images]
    assert_matches_numpy(Sample(model, runs, False, "default", 1, False, "half"))


@pytest.mark.usefixtures("half", "no_front_end")
def test_rows_and_channels_of_any_size_and_long_sums_keep_their_accuracy():
    sizes, g = np.float32(10) ** np.linspace(-9, 9, 16, dtype=np.float32)[:, None], GraphBuilder()
    x, weights = (np.abs(random_array((16, 4096), seed=seed)) * sizes for seed in (0, 1))
    x[0], weights[0] = x[0].max(), weights[0].max()  # the largest sums that their scales allow
    model = g.model(
        g.operator("FULLY_CONNECTED", [tensor(x.shape), constant(weights)], tensor((16, 16)))
    )
    (got,) = qrt.Executor(model, precision="half").run(x)
    np.testing.assert_allclose(got, x.astype(float) @ weights.T, rtol=1e-2)
    assert steps_in_half(model)


@pytest.mark.usefixtures("bfloat16", "no_front_end")
@pytest.mark.parametrize("recipe", ["float16", "int4 block"])
def test_narrow_weights_for_many_rows(recipe, monkeypatch):
    monkeypatch.setattr(narrow_weights, "LEAST_IN_A_MODEL", 1)
    monkeypatch.setattr(narrow_weights, "LEAST_IN_A_TENSOR", 1)
    (stored, real), g = weights_of(recipe, (37, 64)), GraphBuilder()
    weights = g.operator("DEQUANTIZE", [stored], tensor(real.shape))
    model = g.model(g.operator("FULLY_CONNECTED", [tensor((70, 64)), weights], tensor((70, 37))))
    (x,) = random_inputs(model)
    assert_same(qrt.Executor(model, precision="half").run(x)[0], rounded(x) @ rounded(real).T, 1e-5)
    assert steps_in_half(model) == [("WeightOnlyMatmul", 1)]


@pytest.mark.usefixtures("bfloat16", "no_front_end")
@pytest.mark.parametrize(
    ("rows", "keys", "depth", "columns", "turned"),
    [
        (32, 3, 2, 1, (False, False)),
        (67, 197, 18, 19, (False, False)),
        (35, 98, 34, 7, (True, True)),
    ],
)
def test_attention(rows, keys, depth, columns, turned):
    model = attention(rows, keys, depth, columns, logits=masked, turned=turned)
    mask = np.where(window(rows, keys, keys // 3 - rows // 8, keys - 3), 0, MASKED)
    inputs = *random_inputs(model)[:3], mask.astype(np.float32)
    assert_native(model, *inputs, tolerance=HALF_TOLERANCE, precision="half")
    assert [kind for kind, _ in steps_in_half(model, *inputs)] == ["Attention"]


@pytest.mark.usefixtures("half")
def test_a_residual_sum_keeps_its_digits():
    net = Network("float32")
    x = net.dense(net.input(4, 8), 128)
    stream = net.elementwise("ADD", x, net.graph.add(constant(np.float32([1e4]))))
    model = net.model(net.elementwise("ADD", net.dense(x, 128), stream))
    assert_native(model, tolerance=HALF_TOLERANCE / 1e4, precision="half")
    assert steps_in_half(model)


@pytest.mark.usefixtures("half")
def test_raw_values_and_filter_banks_keep_float32():
    net = Network("float32")
    frames = constant(np.add.outer([0, 32, 64], np.arange(128)).astype(np.int32))
    raw = net.computed("GATHER", [net.input(192), frames], (3, 128))
    spectrum = net.dense(raw, 128)
    bands = net.dense(net.elementwise("MUL", spectrum, spectrum), 128)
    features = net.dense(net.elementwise("LOG", net.elementwise("ABS", bands)), 128)
    in_half = len(net.graph.operators) - 1
    model = net.model(net.dense(net.concatenate(1, features, raw), 16))
    assert steps_in_half(model) == [("Matmul", in_half)]


@pytest.mark.usefixtures("half", "no_front_end")
@pytest.mark.parametrize("type", ["int8", "hybrid"])
def test_quantized_products_give_the_same_bytes(type):
    net = Network(type)
    model = net.model(net.dense(net.conv(net.input(1, 3, 3, 128), 128), 16))
    results = (
        qrt.Executor(model, precision=x).run(*random_inputs(model))[0] for x in ("half", "float32")
    )
    np.testing.assert_array_equal(*results)


@pytest.mark.usefixtures("half")
def test_the_cache_and_pickles_keep_the_precisions_apart(tmp_path):
    net, path = Network("float32"), tmp_path / "model.tflite"
    path.write_bytes(net.model(net.dense(net.dense(net.input(2, 8), 128), 16)))
    inputs = random_inputs(path.read_bytes())
    executors = [qrt.Executor(path, precision=x) for x in ("half", "float32", "half")]
    executors.append(pickle.loads(pickle.dumps(executors[0])))
    first, *others = (executor.run(*inputs)[0] for executor in executors)
    assert [np.array_equal(first, x) for x in others] == [False, True, True]
    with pytest.raises(qrt.InputError, match="choose from float32, half"):
        qrt.Executor(path, precision="float16")


@pytest.mark.usefixtures("half", "no_front_end")
def test_a_winograd_network():
    assert_native(winograd_network(1), tolerance=HALF_TOLERANCE, precision="half")


def has_half(plans):
    return any(step.half for plan in plans for step in plan.manifest.steps)


@pytest.mark.usefixtures("half")
@pytest.mark.parametrize(
    ("kind", "seed"),
    [("batch_matmul", 12), ("fully_connected", 7), ("convolution", 14), ("attention", 33)],
)
def test_random_layouts(kind, seed):
    """These seeds give float32, and all but the first give live extents."""
    with half_everywhere(), recorded_plans() as plans:
        assert_matches_numpy(random_sample(kind, seed)._replace(precision="half"))
    assert has_half(plans)


@pytest.mark.skipif(not AVAILABLE or not AVAILABLE[0].half_dot, reason="it has no half dot product")
def test_a_generator():
    network, ids = language.Network(prefills=(16,)), [*range(19)]
    with half_everywhere(), recorded_plans() as plans:
        decoder = qrt.Generator(litertlm_file(network.models()), precision="half")._decoder
        assert_same(decoder.logits(decoder.begin(ids)), np.float32(network.logits(ids)), 5e-2)
    assert has_half(plans)
