"""Operands and results as random views, of changing and empty sizes, in loops and branches.

`python -m tools.random_graphs` goes on with other seeds.
"""

import pytest

from tests.compiler.layouts import assert_matches_numpy, in_numpy, random_sample
from tests.compiler.sized_operators import FAMILIES, kinds
from tests.kit.platforms import needs_jit

pytestmark = needs_jit


@pytest.mark.parametrize("kind", kinds())
def test_every_operator(kind):
    for seed in range(2):
        assert_matches_numpy(random_sample(kind, seed))


def test_few_samples_pass_only_because_both_sides_refuse_them():
    refused = [kind for kind in kinds() if in_numpy(random_sample(kind, 0))[0] is None]
    assert len(refused) < 0.1 * len(kinds())


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("kind", [make.__name__ for make in FAMILIES])
def test_families_on_each_instruction_set(kind, seed):
    assert_matches_numpy(random_sample(kind, seed))
