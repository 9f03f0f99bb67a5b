"""FULLY_CONNECTED with pruned weights."""

from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.compiler.kernels.sparse import SparseMatrix
from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize(
    ("rows", "units", "width"), [(1, 131, 4), (19, 128, 4), (1, 129, 1), (35, 130, 1)]
)
def test_pruned_weights(rows, units, width, monkeypatch):
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)  # A cached Image would need no compressing.
    is_kept = np.random.default_rng(0).random((units, 132 // width)) < 0.02
    is_kept[5, :13], is_kept[7:15] = True, False  # a long row, and a whole group of empty ones
    weights = random_array((units, 132)) * is_kept.repeat(width, axis=1)
    inputs = [tensor((rows, 132)), constant(weights), constant(random_array((units,)))]
    model = one_operator("FULLY_CONNECTED", inputs, [tensor(())], fused_activation_function="RELU")
    with mock.patch.object(SparseMatrix, "of", side_effect=SparseMatrix.of) as compress:
        assert_native(model)
    assert compress.call_args.args[1] == width
