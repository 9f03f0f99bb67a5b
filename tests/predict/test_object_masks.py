"""YOLO's masks. tools/yolo_client.py holds them against Ultralytics itself."""

import numpy as np
import pytest
from PIL import Image

from qrt.io.picture_layout import Placement
from qrt.predict.drawing import draw
from qrt.predict.masks import Mask
from tests.predict.test_yolo import BOX, finished, predict, scene

WHOLE = np.array([[0.0, 0.0], [1.0, 1.0]])


def segmented(*, is_finished=False, channels_first=False, **options):
    """One object at BOX of a 128x128 input. Its logits are positive left of x = 80."""
    rows, _ = scene(128, 3)
    coefficients = np.zeros((len(rows), 32))
    coefficients[:, 0], coefficients[5] = 1, np.eye(32)[1]
    prototypes = np.full((1, 32, 32, 32), -1, np.float32)
    prototypes[0, :, :20, 1] = 1
    table = np.hstack([finished(rows) if is_finished else rows, coefficients])
    table = table[np.argsort(-table[:, 4])[:300]] if is_finished else table.T
    prototypes = prototypes.transpose(0, 3, 1, 2) if channels_first else prototypes
    outputs = ("MUL", prototypes), ("ADD", table[None])
    (prediction,) = predict(*outputs, size=(128, 128), channels_first=channels_first, **options)
    return prediction


def rectangle(size, left, top, right, bottom):
    pixels = np.zeros(size[::-1], bool)
    pixels[top:bottom, left:right] = True
    return pixels


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_mask_is_its_prototypes_cut_to_its_box(is_finished, channels_first):
    (mask,) = segmented(is_finished=is_finished, channels_first=channels_first).masks
    left, top, _, bottom = (round(128 * edge) for edge in BOX)
    np.testing.assert_array_equal(mask, rectangle((128, 128), left, top, 80, bottom))


@pytest.mark.parametrize(
    ("placement", "edges"),
    [
        (Placement((256, 128), 0, 0.25, 1, 0.5), (64, 32, 160, 96)),
        (Placement((512, 256), -0.5, 0, 2, 1), (192, 96, 288, 160)),
    ],
    ids=["letterbox", "crop"],
)
def test_a_mask_lies_in_the_picture_and_is_drawn_there(placement, edges):
    prediction, expected = segmented(placement=placement), rectangle(placement.picture, *edges)
    np.testing.assert_array_equal(prediction.masks[0], expected)
    picture = Image.new("RGB", placement.picture)
    masked = np.asarray(draw(picture, prediction, 0))
    prediction.masks = None
    changed = (masked != np.asarray(draw(picture, prediction, 0))).any(axis=2)
    assert not changed[~expected].any() and changed[expected].mean() > 0.9  # all but the outline


def test_what_a_crop_hid_is_no_part_of_a_mask():
    mask = Mask(np.ones((4, 4, 1)), np.ones(1), WHOLE, Placement((16, 8), -0.5, 0, 2, 1))
    np.testing.assert_array_equal(mask, rectangle((16, 8), 4, 0, 12, 8))


@pytest.mark.parametrize("bias", [-9, -1, 0, 1, 9])
@pytest.mark.parametrize("corners", [WHOLE, WHOLE / 2 + 0.2, 0 * WHOLE])
def test_the_json_is_cocos_encoding(bias, corners):
    coco = pytest.importorskip("pycocotools.mask")
    logits = np.random.default_rng(0).normal(bias, size=(9, 7, 1))
    mask = Mask(logits, np.ones(1), corners, Placement((301, 200)))
    expected = coco.encode(np.asfortranarray(mask, np.uint8))
    assert mask.record() == {
        "size": expected["size"],
        "counts": expected["counts"].decode(),
        "area": coco.area(expected),
    }
