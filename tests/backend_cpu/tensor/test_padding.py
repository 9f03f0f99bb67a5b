import pytest

from tests.backend_cpu.movement import TYPES, check, refuses, run, strings, typed
from tests.kit import litert_only, tensor

WIDTHS = [[0, 1], [2, 0], [1, 3]]


@pytest.mark.parametrize("type", TYPES)
def test_pad(type):
    check("PAD", typed((2, 3, 4), type), WIDTHS)
    check("PADV2", typed((2, 3, 4), type), WIDTHS, typed((), type))


def test_pad_with_a_constant():
    check("PADV2", tensor((2, 3, 4)), WIDTHS, -1.5)
    assert run("PAD", strings(b"a"), [[1, 0]]) == [[b"", b"a"]]
    assert run("PADV2", tensor((0,)), [[1, 1]], 2.0) == [[2, 2]]


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_mirror_pad(mode):
    check("MIRROR_PAD", typed((2, 3, 4), "int8"), WIDTHS, mode=mode)


@pytest.mark.parametrize("type", ["float32", "uint8", "int8", "int32"])
def test_between_space_and_batch(type):
    check("SPACE_TO_BATCH_ND", typed((2, 3, 5, 2), type), [2, 3], [[1, 0], [1, 3]])
    check("SPACE_TO_BATCH_ND", typed((2, 5, 2), type), [3], [[0, 1]])
    check("BATCH_TO_SPACE_ND", typed((12, 2, 3, 2), type), [2, 3], [[1, 0], [1, 3]])
    check("BATCH_TO_SPACE_ND", typed((6, 2, 2), type), [3], [[0, 1]])


@litert_only
def test_dilate():
    check("DILATE", tensor((2, 3, 4)), [3, 1, 2], 7.0)


def test_refusals():
    x = tensor((1, 3, 1))
    refuses("negative", "PAD", tensor((2,)), [[-1, 0]])
    refuses("6 values", "PAD", x, [[0, 0]])
    refuses("one value", "PADV2", x, WIDTHS, [1.0, 2.0])
    refuses("cannot mirror", "MIRROR_PAD", tensor((3,)), [[3, 0]], mode="REFLECT")
    refuses("do not tile", "SPACE_TO_BATCH_ND", x, [2], [[0, 0]])
    refuses("less than 1", "BATCH_TO_SPACE_ND", x, [0], [[0, 0]])
    refuses("negative", "BATCH_TO_SPACE_ND", x, [1], [[2, 2]])
    refuses("less than 1", "DILATE", x, [1, 0, 1], 0.0)
