"""The numerical methods, each against a plain statement of what it should achieve."""

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.optimize.quantizing import rounding
from qrt.optimize.quantizing.histogram import Histogram
from qrt.optimize.quantizing.products import Product
from tests.kit import constant, one_operator, random_array, tensor
from tests.kit.quantizing import correlated


def covariance(depth):
    x = correlated(400, depth).astype(float)
    return x.T @ x / len(x) + 0.01 * np.eye(depth)


def test_compensated_rounding_is_gptq():
    """As its paper has it: from the first column on, with the inverse covariance."""
    matrix, weights = covariance(150), random_array((5, 150)).astype(float)
    inverse, left, expected = np.linalg.inv(matrix), weights.copy(), np.empty_like(weights)
    for j in range(150):
        expected[:, j] = np.rint(left[:, j] / 0.4).clip(-8, 7)
        left -= np.outer((left[:, j] - 0.4 * expected[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - np.outer(inverse[:, j], inverse[j]) / inverse[j, j]

    lower = np.linalg.cholesky(matrix[::-1, ::-1])[None]
    integers, loss = rounding.compensated(
        weights[None, :, ::-1], np.full((1, 5, 1), 0.4), lower, "int4"
    )
    np.testing.assert_array_equal(integers[0, :, ::-1], expected)
    error = weights - 0.4 * expected
    np.testing.assert_allclose(loss[0], np.diag(error @ matrix @ error.T), rtol=1e-4)


def test_solving_by_blocks():
    matrix, right = covariance(150), random_array((150, 3)).astype(float)
    found = rounding.solve(np.linalg.cholesky(matrix)[None], right[None])
    np.testing.assert_allclose(found[0], np.linalg.solve(matrix, right), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("CONV_2D", (6, 3, 2, 4), {"padding": "SAME", "stride_h": 2}),
        ("CONV_2D", (6, 3, 3, 2), {"padding": "SAME", "dilation_w_factor": 2}),
        ("DEPTHWISE_CONV_2D", (1, 2, 3, 8), {"padding": "VALID", "stride_w": 2}),
    ],
)
def test_rows_times_the_matrix_are_the_convolution(name, shape, options):
    x, kernel = random_array((2, 7, 8, 4)), constant(random_array(shape))
    options = {"stride_h": 1, "stride_w": 1} | options
    model = one_operator(name, [tensor(x.shape), kernel, None], [tensor((1,) * 4)], **options)
    graph = load(model).graphs[0]
    product = Product(graph, graph.operators[0])
    by_group = product.rows(x, 10**6, 0) @ product.matrix().transpose(0, 2, 1)
    (expected,) = qrt.Executor(model, jit=False).run(x)
    np.testing.assert_allclose(by_group.transpose(1, 0, 2).ravel(), expected.ravel(), atol=1e-5)
    np.testing.assert_array_equal(product.from_matrix(product.matrix()), kernel.data)


def squared_error(values, grid):
    stored = np.clip(np.rint(values / grid.scale) + grid.zero_point, -128, 127)
    return np.sum((values - (stored - grid.zero_point) * grid.scale) ** 2)


def test_a_long_tail_is_clipped_and_the_noise_is_known():
    values = np.random.default_rng(0).laplace(size=10**6).astype(np.float32)
    histogram = Histogram.of(values)
    whole, clipped = (histogram.grid("int8", may_clip=choice) for choice in (False, True))
    assert squared_error(values, clipped) < 0.8 * squared_error(values, whole)
    _, *noise = histogram.noise(clipped, "int8")
    assert sum(noise) == pytest.approx(squared_error(values, clipped), rel=0.05)
