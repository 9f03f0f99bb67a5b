import numpy as np
import pytest

from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


def int16(shape, scale=1e-4):
    return tensor(shape, "int16", scale)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        ((1, 1), (1, 1), {}),
        ((2, 1, 5, 7), (3, 7, 19), {}),
        ((2, 9, 3), (33, 9), {"adj_x": True, "adj_y": True}),
    ],
)
def test_batch_matmul(x, y, options):
    assert_native(one_operator("BATCH_MATMUL", [int16(x), int16(y)], [int16((), 1e-3)], **options))


def test_sums_of_extremes_are_exact():
    x = np.full((4, 600), -(2**15), np.int16)
    inputs = [int16(x.shape), int16(x.T.shape)]
    assert_native(one_operator("BATCH_MATMUL", inputs, [int16((), 0.3)]), x, x.T)


def test_fully_connected_with_int16_weights():
    weights, bias = random_array((11, 20), np.dtype(np.int16)), np.arange(-5, 6) * 10**8
    inputs = [int16((3, 20)), constant(weights, 1e-4), constant(bias, 1e-8)]
    assert_native(one_operator("FULLY_CONNECTED", inputs, [int16((), 2e-3)]))
