"""A front end made of `Signal*` operators, as native code."""

import pytest

from tests.compiler.harness import assert_native
from tests.kit.firmware import assert_exports
from tests.kit.platforms import needs_jit
from tests.kit.signal import front_end

pytestmark = needs_jit


@pytest.mark.usefixtures("isa")
def test_on_each_instruction_set():
    assert_native(front_end(step=480))


def test_on_a_microcontroller():
    assert_exports(front_end(), "cortex-m4")
