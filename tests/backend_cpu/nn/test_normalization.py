import numpy as np
import pytest

import qrt
from tests.kit import assert_matches_peer, assert_same, constant, one_operator, random_array, tensor


def run(name, x, *constants, **options):
    inputs = [tensor(x.shape), *map(constant, constants)]
    return qrt.Executor(one_operator(name, inputs, [tensor(x.shape)], **options)).run(x)[0]


@pytest.mark.parametrize(
    ("type", "source", "target"),
    [("float32", (), ()), ("uint8", (0.1, 3), (1 / 128, 128)), ("int8", (0.1, 3), (1 / 128, 0))],
)
@pytest.mark.parametrize("shape", [(200, 1), (50, 2, 3), (4, 700)])
def test_l2_normalization(type, source, target, shape):
    x = random_array(shape, type)
    x[0] = 3 if source else 0
    inputs, outputs = [tensor(shape, type, *source)], [tensor(shape, type, *target)]
    assert_matches_peer(one_operator("L2_NORMALIZATION", inputs, outputs), x)


def test_int16_l2_normalization_is_within_a_step():
    x = random_array((20, 9), "int16")
    inputs, outputs = [tensor(x.shape, "int16", 0.01)], [tensor(x.shape, "int16", 2**-15)]
    (y,) = qrt.Executor(one_operator("L2_NORMALIZATION", inputs, outputs)).run(x)
    assert np.abs(y - x / np.linalg.norm(x, axis=1, keepdims=True) * 2**15).max() <= 1


@pytest.mark.parametrize(("radius", "beta"), [(0, 1.0), (2, 0.75), (20, 0.5)])
def test_local_response_normalization(radius, beta):
    """Against the optimized kernel, since the reference's window lacks its last channel."""
    x, options = tensor((2, 3, 2, 11)), {"radius": radius, "bias": 1.5, "alpha": 0.3, "beta": beta}
    model = one_operator("LOCAL_RESPONSE_NORMALIZATION", [x], [x], **options)
    assert_matches_peer(model, reference=False)


@pytest.mark.parametrize(("shape", "spatial"), [((2, 4, 5, 3), (1, 2)), ((2, 3, 20), (2,))])
def test_instance_norm_sets_each_channels_moments(shape, spatial):
    x, gamma, beta = 100 + 5 * random_array(shape), [1.0, 2.0, 3.0], [-4.0]
    y = run("INSTANCE_NORM", x, gamma, beta)
    assert_same(y.mean(spatial), np.full((2, 3), -4, np.float32))
    assert_same(y.std(spatial), np.float32([gamma, gamma]))
    assert_same(run("INSTANCE_NORM", x, gamma, beta, fused_activation_function="RELU"), y.clip(0))


@pytest.mark.parametrize(("epsilon", "size"), [(3.5, 1), (0.0, (1e-6 / 3.5) ** 0.5)])
def test_rms_norm(epsilon, size):
    """The mean square is 12.5, and an epsilon of zero stands for 1e-6."""
    y = run("RMS_NORM", np.float32([[3 * size, -4 * size]]), [2.0, 1.0], epsilon=epsilon)
    assert_same(y, np.float32([[1.5, -1]]))


@pytest.mark.parametrize(
    ("mode", "pairs"), [("GPT_NEOX", [0, 1, 2] * 2), ("GPT_J", [0, 0, 1, 1, 2, 2])]
)
def test_rope_multiplies_pairs_as_complex_numbers(mode, pairs):
    x, angles = random_array((2, 3, 5, 6)), random_array((5, 3), seed=1)
    y = run("ROPE", x, np.sin(angles)[:, pairs], np.cos(angles)[:, pairs], mode=mode)
    real, imaginary = np.argsort(pairs, kind="stable").reshape(3, 2).T
    expected = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    assert_same(y[..., real] + 1j * y[..., imaginary], expected)


@pytest.mark.parametrize(
    ("name", "shape", "constants", "message"),
    [
        ("L2_NORMALIZATION", (), [], "needs an axis"),
        ("RMS_NORM", (2, 4), [[1.0, 2.0]], "each of 4 channels"),
        ("INSTANCE_NORM", (2, 4), [[1.0], [1.0]], "NHWC"),
        ("ROPE", (2, 3), [[1.0] * 3] * 2, "even size"),
        ("ROPE", (2, 4), [[1.0] * 2] * 2, "must broadcast"),
    ],
)
def test_refusals(name, shape, constants, message):
    with pytest.raises(qrt.Error, match=message):
        run(name, np.ones(shape, np.float32), *constants)
