import numpy as np
import pytest

from tests.backend_cpu.movement import check, i32, refuses, run
from tests.kit import blockwise, constant, litert_only, random_array

IDS = i32(3, 0, 3, 4)
TABLE = constant(random_array((5, 2, 3)))
NIBBLES = random_array((5, 64), "int8") >> 4


def test_lookup():
    check("EMBEDDING_LOOKUP", IDS, TABLE, out="float32")


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_lookup_dequantizes(type):
    check("EMBEDDING_LOOKUP", IDS, constant(random_array((5, 2, 3), type), 0.03), out="float32")


@litert_only
@pytest.mark.parametrize(
    "table",
    [
        constant(NIBBLES, [0.1, 0.2, 0.3, 0.4, 0.5]),
        constant(NIBBLES, [0.1, 0.2, 0.3, 0.4, 0.5], type="int4"),
        constant(NIBBLES, 0.1, type="int4"),
        blockwise(NIBBLES, np.linspace(0.1, 1, 10), 32),
    ],
)
def test_lookup_by_rows_and_blocks(table):
    check("EMBEDDING_LOOKUP", IDS, table, out="float32")


def test_lookup_subtracts_a_zero_point():
    table = constant(np.uint8([[0, 200]]), 0.5, 128)
    assert run("EMBEDDING_LOOKUP", i32(0), table, out="float32") == [[[-64, 36]]]


@pytest.mark.parametrize("combiner", ["SUM", "MEAN", "SQRTN"])
def test_sparse_lookup(combiner):
    indices, weights = i32([0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 1, 3]), np.float32([1, 2, 0.5, 4])
    inputs = IDS, indices, [2, 2, 4], weights, TABLE
    check("EMBEDDING_LOOKUP_SPARSE", *inputs, out="float32", combiner=combiner)


def test_hashtable_lookup():
    wanted, keys = i32(7, -9, 100, -2, 3), [-2, 0, 5, 7, 11]
    check("HASHTABLE_LOOKUP", wanted, keys, TABLE, out=["float32", "uint8"])
    check("HASHTABLE_LOOKUP", wanted, keys, list("abcde"), out=["string", "uint8"])


def test_refusals():
    refuses("outside", "EMBEDDING_LOOKUP", i32(5), TABLE, out="float32")
    refuses("outside", "EMBEDDING_LOOKUP", i32(-1), constant(NIBBLES, 0.1), out="float32")
    refuses("not supported", "EMBEDDING_LOOKUP", IDS, constant(NIBBLES), out="float32")
    inputs = i32(0), i32([2, 0]), [2, 1], [1.0], TABLE
    refuses("outside", "EMBEDDING_LOOKUP_SPARSE", *inputs, out="float32")
    refuses("a row", "HASHTABLE_LOOKUP", IDS, [1], TABLE, out=["float32", "uint8"])
