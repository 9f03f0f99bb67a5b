"""Running sums, scatters, and the operators that compute from positions."""

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native, guard_pages
from tests.kit import GraphBuilder, constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


def values(shape, type="float32"):
    return random_array(shape, np.dtype(type), np.random.default_rng(0))


def fed(name, *arrays, out=None, **options):
    """A model of one operator, and its inputs. Lists and numbers are constants."""
    inputs = [
        tensor(x.shape, x.dtype) if isinstance(x, np.ndarray) else constant(x) for x in arrays
    ]
    model = one_operator(name, inputs, [tensor((), out or "float32")], **options)
    return model, *(x for x in arrays if isinstance(x, np.ndarray))


@pytest.mark.parametrize("type", ["float32", "int64"])
def test_cumsum(type):
    graph = GraphBuilder()
    cases = [((3, 20), 1, 0, 0), ((2, 5, 19), 1, 1, 0), ((4, 3), 0, 0, 1), ((2, 1, 2), 1, 1, 1)]
    outputs = [
        graph.operator(
            "CUMSUM",
            [tensor(shape, type), constant(axis)],
            tensor((), type),
            exclusive=bool(exclusive),
            reverse=bool(reverse),
        )
        for shape, axis, exclusive, reverse in cases
    ]
    assert_native(graph.model(*outputs), tolerance=0)


@pytest.mark.parametrize(
    ("type", "width"), [("float32", 19), ("int8", 1), ("uint8", 16), ("bool", 3)]
)
def test_scatter_nd_adds_repeated_updates_once_each(type, width):
    indices = np.array([[0, 1], [2, 3], [0, 1], [1, 0], [0, 1]], np.int32)
    updates = values((5, width), type)
    assert_native(*fed("SCATTER_ND", indices, updates, [3, 4, width], out=type), tolerance=0)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_sparse_to_dense(shape):
    indices, default = np.array([[0, 1], [4, 6], [2, 0]], np.int64), np.array(7, np.float32)
    assert_native(*fed("SPARSE_TO_DENSE", indices, [5, 7], values(shape), default), tolerance=0)


@pytest.mark.parametrize("name", ["SUM", "PROD", "MAX", "MIN"])
def test_segments(name):
    ids = np.array([3, -1, 0, 3, 0, 3], np.int32)
    assert_native(*fed(f"UNSORTED_SEGMENT_{name}", values((6, 11)), ids, 5), tolerance=0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    indices = np.arange(-2, 19, dtype=np.int32).reshape(3, 7)
    assert_native(*fed("ONE_HOT", indices, 17, np.array(2, np.float32), -1.0, axis=axis))


@pytest.mark.parametrize(("batch", "time"), [(0, 1), (2, 0)])
def test_reverse_sequence(batch, time):
    lengths, x = np.array([0, 4, 3, 1], np.int32), values((4, 4, 4, 3))
    assert_native(*fed("REVERSE_SEQUENCE", x, lengths, batch_dim=batch, seq_dim=time))


@pytest.mark.parametrize("type", ["float32", "uint8"])
def test_padding_between_and_around(type):
    options = {
        "edge_padding_low": [2, -3],
        "edge_padding_high": [-1, 4],
        "interior_padding": [1, 2],
    }
    inputs = [tensor((3, 9), type), constant(np.array(7, type))]
    assert_native(one_operator("STABLEHLO_PAD", inputs, [tensor((), type)], **options))


def test_select_rows():
    a = values((3, 9), "int8")
    assert_native(*fed("SELECT", np.array([True, False, True]), a, ~a, out="int8"))


@pytest.mark.parametrize("shape", [(2, 3, 9), (9, 3)])
def test_diagonals(shape):
    diagonal = values((*shape[:-2], 3)) + 5
    assert_native(*fed("MATRIX_SET_DIAG", values(shape), diagonal))
    assert_native(*fed("MATRIX_DIAG", diagonal))


@pytest.mark.parametrize("wrong", [5, 2**31 - 1])
def test_an_index_outside_its_axis_fails_without_touching_memory(wrong):
    indices = np.array([1, wrong], np.int32)
    cases = [
        fed("SCATTER_ND", indices[:, None], values((2, 3)), [5, 3]),
        fed("SCATTER_ND", -indices[::-1, None], values((2, 3)), [5, 3]),
        fed("UNSORTED_SEGMENT_SUM", values((2, 3)), indices, 5),
        fed("REVERSE_SEQUENCE", values((2, 4)), indices, batch_dim=0, seq_dim=1),
    ]
    for model, *inputs in cases:
        with guard_pages(False), pytest.raises(qrt.InputError, match="outside an axis of size 5"):
            qrt.Executor(model).run(*inputs)
