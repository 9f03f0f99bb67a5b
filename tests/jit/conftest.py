import os

import pytest

from qrt.jit import targets as instruction_sets

# tools/emulate.sh sets this to what the emulated processor should be found to have.
EXPECTED = os.environ.get("QRT_EXPECTED_ISA")
AVAILABLE = instruction_sets.available()


@pytest.fixture(params=AVAILABLE[:1] if EXPECTED else AVAILABLE, ids=lambda isa: type(isa).__name__)
def isa(request, monkeypatch):
    """Each instruction set that this processor runs."""
    assert EXPECTED in (None, request.param.name)
    monkeypatch.setenv("QRT_ISA", request.param.name)
    return request.param
