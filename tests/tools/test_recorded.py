import numpy as np
import pytest

from tests.kit import one_operator, tensor
from tests.kit.planning import AVAILABLE
from tests.kit.platforms import needs_jit
from tools import recorded


@pytest.mark.parametrize(
    ("type", "output", "status"),
    [
        ("int32", np.int32([-1, 2]), 0),
        ("int32", np.int32([-1, 3]), 1),
        ("int32", np.int64([-1, 2]), 1),
        ("float32", np.float32([-1, 2.001]), 0),
        ("float32", np.float32([-1, 2.1]), 1),
        ("float32", np.float32([-1, np.nan]), 1),
    ],
)
def test_only_the_recorded_result_passes(type, output, status, tmp_path):
    model = one_operator("NEG", [tensor((2,), type)], [tensor((2,), type)])
    (tmp_path / "neg.tflite").write_bytes(model)
    np.savez(tmp_path / "neg.npz", in0=np.array([1, -2], type), litert_out0=output, tolerance=0.01)
    assert recorded.main([str(tmp_path), "--no-jit"]) == status


@needs_jit
def test_a_case_fails_unless_its_precompiled_file_serves(tmp_path):
    (tmp_path / "neg.tflite").write_bytes(one_operator("NEG", [tensor((2,))], [tensor((2,))]))
    x = np.float32([1, -2])
    np.savez(tmp_path / "neg.npz", in0=x, litert_out0=-x, tolerance=0)
    arguments = [str(tmp_path), "--compiled", str(tmp_path)]
    for isa, status in ("armv7", 1), (AVAILABLE[0].name, 0):
        assert recorded.main([*arguments, "--compile-for", isa]) == 0
        assert recorded.main([*arguments, "--threads", "2"]) == status
