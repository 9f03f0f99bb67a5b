import numpy as np
import pytest

from tests.backend_cpu.movement import TYPES, check, i32, refuses, run, typed
from tests.kit import tensor


def test_where():
    check("WHERE", tensor((3, 4, 2), "bool"), out="int64")
    check("WHERE", np.float32([0, -0.0, np.nan, 2]), out="int64")
    assert run("WHERE", np.zeros((2, 2), bool), out="int64") == [[]]


def test_where_keeps_to_the_limit(monkeypatch):
    monkeypatch.setenv("QRT_MAX_TENSOR_BYTES", "1000")
    refuses("coordinates", "WHERE", np.ones((10, 10), bool), out="int64")


@pytest.mark.parametrize("type", TYPES)
def test_unique_and_top_k(type):
    check("UNIQUE", typed((300,), type), out=[type, "int32"])
    check("TOPK_V2", typed((2, 300), type), 40, out=[type, "int32"])


def test_top_k_of_extremes():
    assert run("TOPK_V2", i32(-(2**31), 5, 5), 3, out=["int32"] * 2)[1] == [1, 2, 0]
    assert run("TOPK_V2", np.float32([np.nan, -np.inf, 1]), 2, out=["float32", "int16"])[1] == [
        2,
        1,
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_bucketize(dtype):
    x = np.array([-5, 0, 1, 7, 2**25 - 1], dtype)
    check("BUCKETIZE", x, out="int32", boundaries=[0.0, 0.5, 7.0, 2.0**25])


def test_refusals():
    refuses("no top 4", "TOPK_V2", tensor((3,)), 4, out=["float32", "int32"])
    refuses("do not fit", "TOPK_V2", tensor((40_000,)), 1, out=["float32", "int16"])
    refuses("sorted", "BUCKETIZE", tensor((3,)), out="int32", boundaries=[1.0, 0.0])
