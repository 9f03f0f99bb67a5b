import pytest

import qrt
from tests.kit import one_operator, tensor


@pytest.mark.parametrize(
    ("name", "target"), [("edgetpu-custom-op", "Edge TPU"), ("ethos-u", "Ethos-U by Vela")]
)
def test_a_file_compiled_for_an_accelerator_is_named(name, target):
    model = one_operator(name, [tensor((1,))], [tensor((1,))])
    with pytest.raises(qrt.UnsupportedError, match=f"{target}.*uncompiled") as refusal:
        qrt.Executor(model)
    assert "register_operator" not in str(refusal.value)
