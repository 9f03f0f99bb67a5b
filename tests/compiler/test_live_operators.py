"""Searches, suppression and transforms in one plan that serves many input shapes."""

import numpy as np
import pytest

import qrt
from qrt.runtime.executor import plan_for
from tests.compiler.harness import guard_pages
from tests.kit import GraphBuilder, assert_same, constant, one_operator, tensor

pytestmark = pytest.mark.usefixtures("vector_width")

FLOAT, INT = tensor(()), tensor((), "int32")
LENGTHS = (30, 29, 28, 27, 26, 25, 32, 17, 8, 9, 5)


def free(*shape, type="float32"):
    return tensor(tuple(map(abs, shape)), type, signature=shape)


def assert_one_native_plan(model, inputs_of, tolerance=0):
    reference, plans = qrt.Executor(model, jit=False), []
    with guard_pages(at_front=False):
        executor = qrt.Executor(model, threads=1)
        for length in LENGTHS:
            inputs = inputs_of(length)
            for got, want in zip(executor.run(*inputs), reference.run(*inputs), strict=True):
                assert_same(got, want, tolerance, f"length {length}:")
            plans.append(plan_for(executor, inputs, exact=False)[0])
    assert plans[-1] is plans[-2] and not plans[-1].manifest.numpy_steps


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_top_k_of_changing_rows_and_columns():
    model = one_operator("TOPK_V2", [free(-1, -1), constant(5)], [FLOAT, INT])
    assert_one_native_plan(model, lambda n: [floats(33 - n, n)])


def test_suppression_of_a_changing_number_of_boxes():
    inputs = [free(-1, 4), free(-1), *map(constant, (12, 0.3, -0.5, 0.5))]
    model = one_operator("NON_MAX_SUPPRESSION_V5", inputs, [INT, FLOAT, INT])
    assert_one_native_plan(model, lambda n: [floats(n, 4), floats(n)])


@pytest.mark.parametrize("batch", [1, 2])
def test_transform_of_a_changing_number_of_frames(batch):
    graph = GraphBuilder()
    inputs = [free(batch, -1, 1, 25), constant([1, 32])]
    spectrum = graph.operator("RFFT2D", inputs, tensor((), "complex64"))
    assert_one_native_plan(graph.model(spectrum), lambda n: [floats(batch, n, 1, 25)], 1e-6)


def test_cumsum_and_one_hot():
    graph = GraphBuilder()
    sums = graph.operator("CUMSUM", [free(2, -1, type="int32"), constant(1)], INT, reverse=True)
    hot = graph.operator("ONE_HOT", [sums, *map(constant, (19, 1.0, 0.0))], FLOAT, axis=-1)
    assert_one_native_plan(graph.model(sums, hot), lambda n: [(floats(2, n) > 0).astype(np.int32)])


def test_normalizations_and_rotations():
    graph = GraphBuilder()
    x = graph.operator("RMS_NORM", [free(1, 2, -1, 64), constant(floats(64))], FLOAT)
    x = graph.operator("ROPE", [x, constant(floats(64)), constant(floats(1, 64))], FLOAT)
    x = graph.operator("aeq.hadamard_rotation", [x], FLOAT, hadamard_size=64)
    x = graph.operator(
        "LOCAL_RESPONSE_NORMALIZATION", [x], FLOAT, radius=1, bias=1.0, alpha=0.1, beta=0.5
    )
    assert_one_native_plan(graph.model(x), lambda n: [floats(1, 2, n, 64)], 1e-5)


def test_audio_features_of_a_changing_clip():
    graph, bands = GraphBuilder(), {"filterbank_channel_count": 4, "dct_coefficient_count": 3}
    power = graph.operator("AudioSpectrogram", [free(-1, 1)], FLOAT, window_size=30, stride=8)
    mfcc = graph.operator(
        "Mfcc", [power, constant([8000])], FLOAT, upper_frequency_limit=3900, **bands
    )
    assert_one_native_plan(graph.model(power, mfcc), lambda n: [floats(7 * n, 1)], 1e-5)


def sizes_of(graph, x, rank):
    return graph.operator("SHAPE", [x], tensor((rank,), "int32"))


@pytest.mark.parametrize("name", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
def test_noise_of_a_changing_shape(name):
    graph = GraphBuilder()
    noise = graph.operator(name, [sizes_of(graph, free(3, -1), 2)], FLOAT, seed=1, seed2=2)
    assert_one_native_plan(graph.model(noise), lambda n: [floats(3, n)], 1e-6)


def test_a_convolution_over_a_changing_number_of_frames():
    options = {"padding": "SAME", "stride_d": 2, "stride_h": 1, "stride_w": 1}
    inputs = [free(1, -1, 4, 5, 3), constant(floats(3, 2, 2, 3, 8))]
    model = one_operator("CONV_3D", inputs, [FLOAT], **options)
    assert_one_native_plan(model, lambda n: [floats(1, n, 4, 5, 3)], 1e-5)


def test_splits_diagonals_and_labels_of_a_changing_length():
    graph = GraphBuilder()
    x = graph.input(free(-1))
    length = sizes_of(graph, x, 1)
    third = graph.operator("FLOOR_DIV", [length, constant([3])], INT)
    sizes = graph.operator("CONCATENATION", [third, constant([-1])], INT, axis=0)
    parts = graph.operator("SPLIT_V", [x, sizes, constant(0)], [FLOAT, FLOAT], num_splits=2)
    hot = graph.operator("ONE_HOT", [third, length, constant(1.0), constant(0.0)], FLOAT, axis=-1)
    sums = graph.operator("CUMSUM", [graph.operator("MATRIX_DIAG", [x], FLOAT), constant(0)], FLOAT)
    assert_one_native_plan(graph.model(*parts, hot, sums), lambda n: [floats(n)])
