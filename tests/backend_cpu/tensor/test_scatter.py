import pytest

from tests.backend_cpu.movement import check, i32, refuses, run, typed
from tests.kit import tensor

each_type = pytest.mark.parametrize("type", ["float32", "int8", "int32", "int64"])


@each_type
def test_scatter_nd_adds_repeated_indices(type):
    check("SCATTER_ND", [[1, 2], [0, 0], [1, 2]], typed((3, 4), type), [2, 3, 4])


@each_type
def test_sparse_to_dense(type):
    default = typed((), type)
    check("SPARSE_TO_DENSE", [[0, 1], [1, 2]], [2, 3], typed((2,), type), default)
    check("SPARSE_TO_DENSE", [3, 1], [5], typed((2,), type), default)


def test_sparse_to_dense_repeats_a_scalar():
    assert run("SPARSE_TO_DENSE", i32(3, 1), [4], 7, -1) == [[-1, 7, -1, 7]]


@each_type
def test_dynamic_update_slice_clamps_its_start(type):
    check("DYNAMIC_UPDATE_SLICE", typed((4, 5, 6), type), typed((2, 2, 3), type), i32(-1, 2, 9))


@each_type
def test_diagonals(type):
    check("MATRIX_DIAG", typed((2, 3), type))
    check("MATRIX_SET_DIAG", typed((2, 3, 4), type), typed((2, 3), type))
    check("MATRIX_SET_DIAG", typed((4, 2), type), typed((2,), type))


@pytest.mark.parametrize("type", ["float32", "int32"])
@pytest.mark.parametrize("kind", ["SUM", "PROD", "MAX", "MIN"])
def test_unsorted_segments(kind, type):
    check(f"UNSORTED_SEGMENT_{kind}", tensor((2, 3, 2), type), i32([3, 0, -1], [0, 3, 3]), 5)


def test_segment_sum():
    check("SEGMENT_SUM", tensor((4, 3)), i32(0, 0, 1, 2), reference=False)
    assert run("SEGMENT_SUM", i32(1, 2, 4), [1, 1, 3]) == [[0, 3, 0, 4]]


def test_refusals():
    x = tensor((2,))
    refuses("outside", "SCATTER_ND", [[0], [4]], x, [4])
    refuses("shape", "SCATTER_ND", [[0]], x, [4])
    refuses("outside", "SPARSE_TO_DENSE", [0, -1], [4], x, 0.0)
    refuses("larger", "DYNAMIC_UPDATE_SLICE", x, tensor((3,)), [0])
    refuses("shape", "MATRIX_SET_DIAG", tensor((3, 3)), x)
    refuses("sorted", "SEGMENT_SUM", x, [1, 0])
    refuses("outside", "UNSORTED_SEGMENT_MAX", x, i32(0, 2), 2)
