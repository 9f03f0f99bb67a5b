import pytest

from tests.backend_cpu.movement import check, refuses, typed
from tests.kit import tensor


@pytest.mark.parametrize("type", ["uint8", "int8", "int16"])
def test_numeric_verify(type):
    inputs, options = (typed((2, 5), type), tensor((2, 5))), {"out": "float32", "tolerance": 5.0}
    check("NumericVerify", *inputs, log_if_failed=False, **options)
    refuses("from its reference", "NumericVerify", *inputs, log_if_failed=True, **options)
