import os

import pytest

from qrt.jit import isa as instruction_sets

pytest.importorskip("llvmlite")

# QRT_ISA narrows the tests to one instruction set, as tools/emulate.sh wants.
UNDER_TEST = (
    [instruction_sets.selected()] if os.environ.get("QRT_ISA") else instruction_sets.available()
)


@pytest.fixture(params=UNDER_TEST, ids=lambda isa: type(isa).__name__)
def isa(request, monkeypatch):
    """Each instruction set that this processor runs."""
    monkeypatch.setattr(instruction_sets, "selected", lambda: request.param)
    return request.param
