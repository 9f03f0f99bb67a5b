import math
from unittest import mock

import numpy as np
import pytest

from qrt.runtime import buckets
from qrt.runtime.recent import PLANS_KEPT

LARGE_TENSOR_BYTES = 1 << 30


@pytest.mark.parametrize(("axes", "octaves"), [(2, 10), (3, 3)])
def test_more_proportions_than_there_are_plans_are_not_planned_for_ever(axes, octaves):
    """As for batches with a budget of tokens, or volumes of one size."""
    exponents = np.random.default_rng(0).uniform(0, octaves, (1000, axes))
    sizes = (128 * 2 ** (exponents - exponents.mean(1, keepdims=True))).astype(int)
    plan = mock.Mock()
    kept = buckets.Buckets(plan, lambda bucket: LARGE_TENSOR_BYTES)
    kept.note(((128,) * axes,))
    for shape in map(tuple, sizes.tolist()):
        assert kept.find((shape,)) or kept.add((shape,))
    assert PLANS_KEPT < plan.call_count < 5 * PLANS_KEPT
    volumes = [math.prod(buckets.largest(*call.args)[0]) for call in plan.call_args_list]
    assert max(volumes) < math.prod(sizes.max(0)) / 2
