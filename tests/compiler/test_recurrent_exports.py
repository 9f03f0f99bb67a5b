"""Recurrent layers on microcontrollers: step by step, and with their state changed in place."""

import pytest

from tests.backend_cpu.recurrent.test_sequences import svdf
from tests.kit.firmware import assert_exports
from tests.kit.recurrent import lstm


@pytest.mark.parametrize(
    ("target", "features", "steps"),
    [
        ("cortex-m4", "", 40),
        ("cortex-m55", "", 1),
        ("cortex-m4", "cifg peephole", 1),
        ("cortex-m55", "layer_norm projection", 40),
    ],
)
def test_an_integer_lstm_keeps_neither_tables_nor_the_totals_of_all_steps(target, features, steps):
    code = assert_exports(lstm("int8", features, shape=(steps, 2, 9), cells=17), target).code
    assert code.constant_bytes < 8000
    assert code.arena_bytes < steps * 2 * (9 + 17) + 3000  # All totals would take 11,000.


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
@pytest.mark.parametrize(("matrix", "options"), [("float32", {}), ("int8", {"integer": True})])
def test_svdf(target, matrix, options):
    assert_exports(svdf(matrix, 2, **options), target, tolerance=1e-4)
