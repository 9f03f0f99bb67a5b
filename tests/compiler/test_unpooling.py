import numpy as np
import pytest

from tests.backend_cpu.nn.test_mediapipe import SAME, VALID, argmax_pool, there_and_back
from tests.compiler.harness import assert_native
from tests.kit import random_array

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("how", [(SAME, (3, 2), (2, 1), 1), (VALID, (2, 3), (3, 2))])
def test_argmax_pool(how):
    x = random_array((2, 7, 8, 11)).round()  # so that cells tie
    x[0, :3, :3, 0], x[1, 2, 2] = -np.inf, np.nan
    assert_native(argmax_pool(x.shape, *how), x, tolerance=0)


def test_unpooling():
    assert_native(there_and_back((2, 6, 9, 11), (2, 3)), tolerance=0)
