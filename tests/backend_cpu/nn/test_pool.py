import numpy as np
import pytest

import qrt
from tests.kit import assert_matches_peer, one_operator, random_array, tensor
from tests.kit.products import assert_refused

QUANTIZATION = {"float32": (), "uint8": (0.04, 100), "int8": (0.04, -20), "int16": (0.0003, 0)}
POOLS = [(name, type) for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D") for type in QUANTIZATION]


def pool(name, x, size, stride=(1, 1), padding="SAME", activation="NONE", output=None):
    options = dict(zip(("filter_height", "filter_width", "stride_h", "stride_w"), size + stride))
    options |= {"padding": padding, "fused_activation_function": activation}
    return one_operator(name, [x], [output or x], **options)


@pytest.mark.parametrize(("name", "type"), [*POOLS, ("L2_POOL_2D", "float32")])
def test_pools(name, type):
    x = tensor((2, 7, 8, 5), type, *QUANTIZATION[type])
    assert_matches_peer(pool(name, x, (2, 2), (2, 2)))
    assert_matches_peer(pool(name, x, (3, 4), (1, 3), activation="RELU_N1_TO_1"))
    assert_matches_peer(pool(name, x, (7, 8), padding="VALID", activation="RELU"))
    assert_matches_peer(pool(name, x, (11, 1), (4, 5)))


def test_integers_need_no_quantization():
    assert_matches_peer(pool("MAX_POOL_2D", tensor((1, 4, 4, 2), "int8"), (2, 2)))


def test_a_huge_window_costs_no_more_than_its_input():
    x = random_array((1, 3, 4, 2))
    model = pool("MAX_POOL_2D", tensor(x.shape), (2**31 - 1, 2**31 - 1))
    assert (qrt.Executor(model).run(x)[0] == np.max(x, (1, 2))).all()


def test_refusals():
    x = tensor((1, 4, 4, 2))
    assert_refused(pool("MAX_POOL_2D", x, (0, 2)), "window size must be positive")
    assert_refused(pool("MAX_POOL_2D", tensor((4, 4)), (2, 2)), "rank 4")
    assert_refused(pool("AVERAGE_POOL_2D", x, (2, 2), output=tensor((), "int8", 1)), "gives int8")
