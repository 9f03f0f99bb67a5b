import os

import pytest

from qrt.jit import targets as instruction_sets

# tools/emulate.sh sets this to what the emulated processor should be found to have.
EXPECTED = os.environ.get("QRT_EXPECTED_ISA")
AVAILABLE = instruction_sets.available()
TESTED = AVAILABLE[:1] if EXPECTED else AVAILABLE
BY_WIDTH = {(isa.architecture, isa.vector_bytes): isa for isa in TESTED}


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
