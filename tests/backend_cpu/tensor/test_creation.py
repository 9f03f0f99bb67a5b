import numpy as np
import pytest

from tests.backend_cpu.movement import build, check, i32, refuses, run, typed
from tests.kit import tensor
from tests.kit.planning import configured

X = tensor((2, 3, 4))


def test_shape_and_rank():
    check("SHAPE", X, out="int64", out_type="INT64")
    assert run("SHAPE", tensor(()), out="int32") == [[]]
    check("RANK", X, out="int32")


@pytest.mark.parametrize("name", ["SHAPE", "RANK", "ZEROS_LIKE"])
def test_what_needs_only_a_shape_folds(name):
    model, _ = build(name, tensor((2, 3), "int32"))
    assert not configured(model).calls


def test_zeros_like():
    check("ZEROS_LIKE", X)
    assert run("ZEROS_LIKE", tensor((2,), "int8", 0.5, -7)) == [[-7, -7]]


@pytest.mark.parametrize("bounds", [(2, 11, 3), (5, -6, -4), (3, 4, 9), (0.1, 700.0, 0.1)])
def test_range(bounds):
    dtype = np.float32 if isinstance(bounds[0], float) else np.int32
    check("RANGE", *(np.array(bound, dtype) for bound in bounds))


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_one_hot(axis):
    check("ONE_HOT", i32([0, 3, -1], [4, 2, 2]), 4, 2.5, -1.0, out="float32", axis=axis)


def test_broadcast_args():
    check("BROADCAST_ARGS", i32(3, 1, 0, 2), i32(5, 1, 2))


@pytest.mark.parametrize(
    ("source", "target"), [("float32", "int32"), ("int32", "uint8"), ("int16", "int64")]
)
def test_bitcast(source, target):
    check("BITCAST", typed(X.shape, source), out=target)


def test_refusals():
    refuses("do not lead", "RANGE", 0, 5, 0)
    refuses("do not lead", "RANGE", 5.0, 0.0, 1.0)
    refuses("never end", "RANGE", 0.0, np.inf, 1.0)
    refuses("too large", "RANGE", 0.0, 1e30, 1.0)
    refuses("negative", "ONE_HOT", i32(0), -1, 1, 0)
    refuses("do not broadcast", "BROADCAST_ARGS", i32(2), i32(3))
    refuses("size 2", "BITCAST", X, out="int64")
