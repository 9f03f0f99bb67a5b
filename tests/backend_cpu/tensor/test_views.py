import numpy as np
import pytest

from qrt.backend_cpu.layer import Role
from tests.backend_cpu.movement import build, check, i32, refuses, run, strings, typed
from tests.kit import constant, litert_only, sparse, tensor
from tests.kit.planning import configured

X = tensor((2, 4, 6, 4))

CASES = {
    "RESHAPE": lambda x: ((x, [3, -1, 2]), {}),
    "SQUEEZE": lambda x: ((x,), {}),
    "EXPAND_DIMS": lambda x: ((x, -2), {}),
    "TRANSPOSE": lambda x: ((x, [3, 0, -2, 1]), {}),
    "SLICE": lambda x: ((x, [1, 0, 2, 1], [1, -1, 3, 2]), {}),
    "STRIDED_SLICE": lambda x: ((x, [0, -1, 1], [2, -9, 6], [1, -2, 3]), {}),
    "SPLIT": lambda x: ((-2, x), {"out": 3, "num_splits": 3}),
    "SPLIT_V": lambda x: ((x, [1, -1, 2], 2), {"out": 3, "num_splits": 3}),
    "UNPACK": lambda x: ((x,), {"out": 4, "num": 4, "axis": -3}),
    "REVERSE_V2": lambda x: ((x, [2]), {}),
    "TILE": lambda x: ((x, [2, 1, 3, 2]), {}),
    "BROADCAST_TO": lambda x: ((x, [3, 2, 4, 6, 4]), {}),
    "DEPTH_TO_SPACE": lambda x: ((x,), {"block_size": 2}),
    "SPACE_TO_DEPTH": lambda x: ((x,), {"block_size": 2}),
}


@pytest.mark.parametrize("type", ["float32", "uint8", "int8", "int32"])
@pytest.mark.parametrize("name", CASES)
def test_matches_peer(name, type):
    inputs, options = CASES[name](typed(X.shape, type))
    check(name, *inputs, **options)


@pytest.mark.parametrize("name", CASES)
def test_strings_move_like_numbers(name):
    numbers = np.arange(X.size, dtype=np.int32).reshape(X.shape)
    (inputs, options), (texts, _) = (
        CASES[name](x) for x in (numbers, numbers.astype("S").astype(object))
    )
    expected = [np.array(result).astype("S").tolist() for result in run(name, *inputs, **options)]
    assert run(name, *texts, **options) == expected


@pytest.mark.parametrize("name", CASES)
def test_kernel_returns_views_of_its_operand(name):
    inputs, options = CASES[name](X)
    model, (x,) = build(name, *inputs, **options)
    (call,) = configured(model).calls
    layer = call.layer
    result = layer.kernel(x) if layer.params is None else layer.kernel(layer.params, x)
    assert layer.role is Role.VIEW
    assert all(
        np.shares_memory(view, x) for view in (result if isinstance(result, list) else [result])
    )


def test_reshape():
    check("RESHAPE", X, new_shape=[-1, 8])
    check("RESHAPE", tensor((1, 1)), new_shape=[0])
    check("RESHAPE", X, i32(8, -1))
    assert run("RESHAPE", tensor((2, 0, 3)), [-1, 0]) == [[[]] * 6]
    refuses("do not fill", "RESHAPE", X, [5, -1])
    refuses("only one", "RESHAPE", X, [-1, -1])
    refuses("negative", "RESHAPE", X, [-2, -96])
    refuses("gives int32", "RESHAPE", X, [-1], out="int32")


def test_squeeze():
    check("SQUEEZE", tensor((1, 3, 1, 1)), squeeze_dims=[0, -1])
    check("SQUEEZE", tensor((1, 1)))
    refuses("size 1", "SQUEEZE", X, squeeze_dims=[0])


@pytest.mark.parametrize(
    "masks",
    [
        {"begin_mask": 3},
        {"end_mask": 6},
        {"shrink_axis_mask": 5},
        {"shrink_axis_mask": 4, "begin_mask": 4},
        {"ellipsis_mask": 1},
        {"ellipsis_mask": 2, "shrink_axis_mask": 4},
        {"new_axis_mask": 4},
        {"new_axis_mask": 1, "ellipsis_mask": 2},
    ],
)
def test_strided_slice_masks(masks):
    check("STRIDED_SLICE", X, [1, 2, -3], [2, 0, 5], [1, -1, 2], **masks)


def test_strided_slice():
    check("STRIDED_SLICE", tensor((3, 5)), [1, 1], [1, 2], [1, 1], offset=True)
    check("STRIDED_SLICE", X, i32(0, 1), i32(2, 3), [1, 1])
    assert run("STRIDED_SLICE", i32(1, 2, 3), [-9], [-9], [-1], end_mask=1) == [[]]
    assert run("STRIDED_SLICE", strings(b"a", b"b\0"), [1], [2], [1], shrink_axis_mask=1) == [
        b"b\0"
    ]
    assert run("STRIDED_SLICE", i32(1, 2, 3), [0, 1], [0, 3], [1, 1], ellipsis_mask=1) == [[2, 3]]
    refuses("stride is 0", "STRIDED_SLICE", X, [0], [1], [0])
    refuses("outside", "STRIDED_SLICE", X, [2], [3], [1], shrink_axis_mask=1)


def test_slice_from_a_place_that_a_run_gives():
    check("SLICE", X, i32(1, 0, 2, 1), [1, 4, 3, 2])
    check("SLICE", X, i32(1, 0, 2, 1), [1, -1, 3, 2])
    refuses("outside", "SLICE", tensor((4,)), i32(3), [2])
    refuses("outside", "SLICE", tensor((4,)), i32(-1), [1])


@litert_only
def test_reverse_several_axes():
    check("REVERSE_V2", X, [2, -3])


@pytest.mark.parametrize("type", ["float32", "int8", "int64", "bool"])
def test_fill(type):
    check("FILL", [2, 3], typed((), type))


def test_densify():
    weights = constant(np.diag(np.float32([1, 0, 3])))
    assert run("DENSIFY", sparse(weights), out="float32") == [weights.data.tolist()]


def test_refusals():
    refuses("permutation", "TRANSPOSE", X, [0, 1, 1, 2])
    refuses("outside", "SLICE", tensor((4,)), [3], [2])
    refuses("equal parts", "SPLIT", 1, X, out=3)
    refuses("add up", "SPLIT_V", X, [5, -1], 1, out=2)
    refuses("outputs", "UNPACK", X, out=3)
    refuses("twice", "REVERSE_V2", X, [1, -3])
    refuses("negative", "TILE", X, [1, 1, -1, 1])
    refuses("too large", "TILE", X, [2**30] * 4)
    refuses("broadcast", "BROADCAST_TO", X, [2, 4, 6, 1])
    refuses("block", "DEPTH_TO_SPACE", X, block_size=3)
    refuses("block", "SPACE_TO_DEPTH", X, block_size=0)
