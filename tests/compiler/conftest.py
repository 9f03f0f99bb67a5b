import os
from collections import defaultdict

import pytest

from tests.kit.planning import AVAILABLE, distinct

# tools/emulate.sh sets this to what the emulated processor should be found to have.
EXPECTED = os.environ.get("QRT_EXPECTED_ISA")
TESTED = AVAILABLE[:1] if EXPECTED else distinct(AVAILABLE)
BY_WIDTH = {(isa.name == "generic", isa.vector_bytes): isa for isa in TESTED}


def pytest_collection_modifyitems(config, items):
    """Compiling takes long, so only the best instruction set gets every case of a test.

    AVX2 gets a third of them, and the others take turns. QRT_TEST_EVERY_ISA=1 leaves nothing out.
    """
    if os.environ.get("QRT_TEST_EVERY_ISA"):
        return
    others, cases = [isa for isa in TESTED[1:] if isa.name != "avx2"], defaultdict(list)
    for item in items:
        if "isa" in item.fixturenames and (isa := item.callspec.params["isa"]) in TESTED[1:]:
            cases[item.function, isa].append(item)
    left_out = set()
    for (_, isa), group in cases.items():
        place, sharers = (others.index(isa), len(others)) if isa in others else (0, 3)
        turns = min(len(group), sharers)
        # Each round starts one later, or a set might always get the same value of a parameter.
        takers = ((n + n // turns) % turns for n in range(len(group)))
        left_out.update(x for x, taker in zip(group, takers) if taker != place % turns)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _select(request, monkeypatch):
    assert EXPECTED in (None, request.param.name)
    monkeypatch.setenv("QRT_ISA", request.param.name)
    return request.param


@pytest.fixture(params=TESTED, ids=lambda isa: type(isa).__name__)
def isa(request, monkeypatch):
    """Each instruction set that this processor runs."""
    return _select(request, monkeypatch)


@pytest.fixture(params=BY_WIDTH.values(), ids=lambda isa: type(isa).__name__)
def vector_width(request, monkeypatch):
    """One instruction set of each width, for kernels that use none of the integer dot products."""
    return _select(request, monkeypatch)
