import numpy as np
import pytest

import qrt
from tests.kit import assert_matches_peer, constant, one_operator, tensor

BILINEAR, NEAREST = "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"
SIZES = [((5, 7), (10, 14)), ((9, 4), (31, 3)), ((1, 13), (4, 1)), ((17, 17), (6, 65))]


def resize(name, type, source, target, corners=False, centres=False):
    x = tensor((2, *source, 3), type, None if type == "float32" else 0.1)
    return one_operator(
        name, [x, constant(target)], [x], align_corners=corners, half_pixel_centers=centres
    )


@pytest.mark.parametrize("name", [BILINEAR, NEAREST])
@pytest.mark.parametrize("type", ["float32", "uint8", "int8", "int16"])
@pytest.mark.parametrize("options", [(False, False), (True, False), (False, True)])
def test_resize(name, type, options):
    for source, target in SIZES:
        assert_matches_peer(resize(name, type, source, target, *options))


def test_nearest_takes_both_options():
    assert_matches_peer(resize(NEAREST, "int8", (5, 9), (12, 4), True, True))


def test_a_rounded_step_stays_inside_the_image():
    """Here the reference's positions drift past the last column, and it reads the next row."""
    x = np.broadcast_to(np.int8([10, -90])[:, None, None], (2, 2, 2, 3))
    (y,) = qrt.Executor(resize(BILINEAR, "int8", (2, 2), (2, 300))).run(x)
    assert (y == x[:, :, :1]).all()


@pytest.mark.parametrize(
    ("source", "target", "both", "message"),
    [
        ((2, 2), (0, 3), False, "height and a width"),
        ((2, 2), (3,), False, "needs 2 values"),
        ((0, 2), (3, 3), False, "empty image"),
        ((2, 2), (3, 3), True, "exclude each other"),
    ],
)
def test_refusals(source, target, both, message):
    model = resize(BILINEAR, "float32", source, target, both, both)
    with pytest.raises(qrt.Error, match=message):
        qrt.Executor(model).run(np.ones((2, *source, 3), np.float32))
