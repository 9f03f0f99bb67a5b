import os
from collections import defaultdict

import pytest

from tests.kit.planning import AVAILABLE, UNDER_PYTHON, distinct
from tests.shares import keep_shares

# tools/emulate.sh sets this to what the emulated processor should be found to have.
EXPECTED = os.environ.get("QRT_EXPECTED_ISA")
TESTED = AVAILABLE[:1] if EXPECTED else distinct(AVAILABLE)
BY_WIDTH = {(isa.name == "generic", isa.vector_bytes): isa for isa in TESTED}


def pytest_collection_modifyitems(config, items):
    """Compiling takes long, so only the best instruction set gets every case of a test.

    Each other one gets a different quarter. QRT_TEST_EVERY_ISA=1 leaves nothing out.
    """
    if os.environ.get("QRT_TEST_EVERY_ISA"):
        return
    others = [isa for isa in distinct(UNDER_PYTHON) if isa not in AVAILABLE] + TESTED[1:]
    cases = defaultdict(list)
    for item in items:
        if "isa" in item.fixturenames and (isa := item.callspec.params["isa"]) in others:
            cases[item.function, isa].append(item)
    groups = [(group, others.index(isa)) for (_, isa), group in cases.items()]
    keep_shares(config, items, groups, shares=4)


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
