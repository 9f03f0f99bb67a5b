import numpy as np
import pytest

from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator, random_array, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize("shape", [(3, 1), (2, 9, 37)])
def test_rms_norm(shape):
    assert_native(one_operator("RMS_NORM", [tensor(shape), tensor(shape[-1:])], [tensor(())]))


@pytest.mark.parametrize(("shape", "channels"), [((2, 5, 7, 19), 19), ((2, 3, 41), 3)])
def test_instance_norm_far_from_zero(shape, channels):
    scale, offset = (constant(np.linspace(-1, end, channels, dtype=np.float32)) for end in (2, 1))
    inputs = [tensor(shape), scale, offset]
    model = one_operator("INSTANCE_NORM", inputs, [tensor(())], fused_activation_function="RELU")
    assert_native(model, random_array(shape) + np.float32(1000))


@pytest.mark.parametrize(("channels", "radius", "beta"), [(21, 2, 0.75), (3, 5, 0.5), (8, 0, 1.0)])
def test_local_response_normalization(channels, radius, beta):
    options = {"radius": radius, "bias": 2.0, "alpha": 0.3, "beta": beta}
    x = tensor((2, 3, 4, channels))
    assert_native(one_operator("LOCAL_RESPONSE_NORMALIZATION", [x], [x], **options))


@pytest.mark.parametrize("mode", ["GPT_NEOX", "GPT_J"])
def test_rope(mode):
    inputs = [tensor((2, 3, 5, 22)), tensor((5, 22)), tensor((1, 1, 5, 22))]
    assert_native(one_operator("ROPE", inputs, [tensor(())], mode=mode), tolerance=0)
