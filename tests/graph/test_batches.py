import numpy as np
import pytest

from qrt.graph.batches import Batch, find_batch, split
from tests.kit.builder import tensor


@pytest.mark.parametrize(
    ("built", "given", "batch"),
    [
        ([(1, 6)], [(1, 6)], None),
        ([(1, 6)], [(3, 6)], Batch((0,), 3)),
        ([(1, 6)], [(0, 6)], None),
        ([(2, 6)], [(4, 6)], None),
        ([(1,)], [(3,)], None),
        ([()], [(3,)], None),
        ([(1, 6), (1,)], [(3, 6), (3,)], Batch((0, 1), 3)),
        ([(1, 6), (1, 2)], [(1, 6), (3, 2)], Batch((1,), 3)),
        ([(1, 6), (1, 2)], [(2, 6), (3, 2)], None),
    ],
)
def test_which_shapes_are_a_batch(built, given, batch):
    assert find_batch(given, [tensor(shape) for shape in built]) == batch


def test_an_input_at_its_own_shape_goes_with_every_sample():
    rows, shared = np.arange(6).reshape(3, 2), np.array([[7]])
    samples = split([rows, shared], [tensor((1, 2)), tensor((1, 1))])
    assert [[x.tolist() for x in sample] for sample in samples] == [
        [[[0, 1]], [[7]]],
        [[[2, 3]], [[7]]],
        [[[4, 5]], [[7]]],
    ]
