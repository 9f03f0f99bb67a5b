"""Results do not depend on how they are cut into bands, and bands bound the memory."""

import tracemalloc

import pytest

import qrt
from qrt.cker import bands
from tests.backend_cpu.nn.test_convolution import conv, depthwise, transposed
from tests.backend_cpu.nn.test_matmul import dense
from tests.backend_cpu.nn.test_pool import pool
from tests.kit import assert_same, constant, one_operator, random_inputs, tensor
from tests.kit.products import KINDS


def assert_same_in_bands(model, monkeypatch):
    inputs = random_inputs(model)
    (whole,) = qrt.Executor(model, jit=False).run(*inputs)
    for values in 1, 70, 400, 2500:  # single pixels, parts of rows, rows, and images
        with monkeypatch.context() as patch:
            patch.setattr(bands, "BAND_VALUES", values)
            assert_same(qrt.Executor(model, jit=False).run(*inputs)[0], whole)


def resized(x, size):
    return one_operator("RESIZE_BILINEAR", [x, constant(size)], [x], half_pixel_centers=True)


@pytest.mark.parametrize("kind", [KINDS[name] for name in ("float", "uint8", "hybrid-per-channel")])
def test_products(kind, monkeypatch):
    for model in (
        conv(kind, (3, 7, 8, 4), (6, 3, 2, 2), stride=(2, 1)),
        conv(kind, (1, 9, 9, 3), (4, 2, 3, 3), padding="VALID", dilation=(3, 2)),
        conv(kind, (2, 5, 4, 3), (2, 1, 1, 3)),
        depthwise(kind, (2, 6, 7, 3), (1, 3, 4, 6), stride=(1, 3)),
        transposed(kind, (2, 3, 4, 2), (3, 3, 5, 2), (2, 6, 8, 3), stride=(2, 2)),
        transposed(kind, (1, 3, 3, 2), (3, 2, 1, 2), (1, 9, 7, 3), stride=(3, 3), padding="VALID"),
        dense(kind, (40, 5), (3, 5)),
    ):
        assert_same_in_bands(model, monkeypatch)


@pytest.mark.parametrize("type", ["uint8", "int8"])
def test_other_kernels(type, monkeypatch):
    x = tensor((2, 7, 8, 3), type, 0.1, 3)
    for model in (
        pool("AVERAGE_POOL_2D", x, (3, 4), (2, 1)),
        resized(x, [11, 5]),
        one_operator("ADD", [x, tensor((8, 1), type, 0.2)], [x]),
    ):
        assert_same_in_bands(model, monkeypatch)


PICTURE = tensor((1, 256, 256, 16), "int8", 0.1)


@pytest.mark.parametrize(
    "model",
    [
        conv(KINDS["int8"], PICTURE.shape, (16, 3, 3, 16)),
        depthwise(KINDS["int8"], PICTURE.shape, (1, 3, 3, 16)),
        transposed(KINDS["int8"], (1, 128, 128, 16), (16, 2, 2, 16), PICTURE.shape, stride=(2, 2)),
        pool("AVERAGE_POOL_2D", PICTURE, (2, 2)),
        resized(PICTURE, [256, 256]),
        one_operator("MUL", [PICTURE, PICTURE], [PICTURE]),
    ],
    ids=["conv", "depthwise", "transposed", "pool", "resize", "mul"],
)
def test_temporaries_are_smaller_than_the_tensors(model, monkeypatch):
    monkeypatch.setattr(bands, "BAND_VALUES", PICTURE.size // 64)
    executor, inputs = qrt.Executor(model, jit=False), random_inputs(model)
    executor.run(*inputs)
    tracemalloc.start()
    try:
        executor.run(*inputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * PICTURE.nbytes
