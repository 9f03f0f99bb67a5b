"""`Scalar` is plain IR, so the JIT can run it here, with guard pages right behind its slack."""

import pytest

from qrt.bundle import spaces
from qrt.compiler.targets import INSTRUCTION_SETS
from tests.compiler.harness import assert_native
from tests.compiler.layouts import assert_matches_numpy, random_sample
from tests.compiler.test_random_graphs import random_network
from tests.kit.planning import AVAILABLE

pytestmark = pytest.mark.skipif(
    "generic" not in [isa.name for isa in AVAILABLE], reason="needs a JIT for plain IR"
)


@pytest.fixture(autouse=True)
def scalar(monkeypatch, tmp_path):
    """It takes the portable set's name, so its code must stay out of the usual cache."""
    monkeypatch.setitem(INSTRUCTION_SETS, "generic", INSTRUCTION_SETS["scalar"])
    monkeypatch.setattr(spaces, "SLACK", INSTRUCTION_SETS["scalar"].slack_bytes)
    monkeypatch.setenv("QRT_ISA", "generic")
    monkeypatch.setenv("QRT_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("seed", range(100, 105))
def test_random_network(seed):
    assert_native(random_network(seed), tolerance=1e-4)


@pytest.mark.parametrize("kind", ["concatenation", "padding", "reduction", "update"])
def test_odd_layouts(kind):
    assert_matches_numpy(random_sample(kind, seed=100))
