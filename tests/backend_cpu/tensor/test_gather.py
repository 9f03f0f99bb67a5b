import numpy as np
import pytest

from tests.backend_cpu.movement import TYPES, check, i32, refuses, strings, typed
from tests.kit import tensor

X = tensor((2, 3, 4, 5))


@pytest.mark.parametrize("type", TYPES)
def test_gather(type):
    check("GATHER", typed(X.shape, type), i32([3, 0], [1, 1]), axis=-2)
    check("GATHER_ND", typed(X.shape, type), i32([[1, 2], [0, 0]], [[1, 0], [1, 2]]))


@pytest.mark.parametrize(("axis", "batch_dims"), [(1, 1), (3, 1), (2, 2), (3, -1)])
def test_batched_gather(axis, batch_dims):
    indices = np.random.default_rng(0).integers(0, 3, (2, 3, 4))
    check("GATHER", X, indices, axis=axis, batch_dims=batch_dims)


def test_scalars_and_strings():
    check("GATHER", tensor((3,)), 2)
    check("GATHER_ND", X, i32(1, 2, 3, 4))
    check("GATHER", strings(b"a", b"", b"ccc"), i32(2, 1, 2))
    check("GATHER_ND", strings([b"a", b"b"], [b"c", b"d"]), i32([1, 0], [0, 1]))


def test_reverse_sequence():
    check("REVERSE_SEQUENCE", X, i32(4, 0), seq_dim=2)
    check("REVERSE_SEQUENCE", X, i32(1, 3, 2, 0, 3), seq_dim=1, batch_dim=3)


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_outside_is_refused(index):
    refuses(f"index {index} is outside", "GATHER", X, np.int64([0, index]), axis=1)
    refuses(f"index {index} is outside", "GATHER_ND", X, np.int64([0, index]))
    refuses("outside", "REVERSE_SEQUENCE", X, np.int64([0, index * 2]), seq_dim=1)


def test_refusals():
    refuses("integers", "GATHER", X, [0.0])
    refuses("batch axes", "GATHER", X, [[0]], axis=1, batch_dims=1)
    refuses("at most 4", "GATHER_ND", X, [0] * 5)
    refuses("shape", "REVERSE_SEQUENCE", X, [1], seq_dim=1)
