"""YOLO's masks. tools/yolo_client.py holds them against Ultralytics itself."""

import json

import numpy as np
import pytest
from PIL import Image

from qrt import Predictor
from qrt.cli import main
from qrt.io.picture_layout import Placement
from qrt.predict.drawing import draw
from qrt.predict.masks import Mask
from tests.optimize.quantizing.networks import Network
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


def test_yolov5s_coefficients_follow_its_objectness_and_classes():
    rows = np.zeros((3 * 84, 4 + 1 + 2 + 8))
    rows[7] = 0.5, 0.5, 0.5, 0.25, 0.9, 0, 1, *np.eye(8)[3]
    prototypes = np.full((1, 16, 16, 8), -1.0)
    prototypes[0, :8, :, 3] = 1
    (prediction,) = predict(("ADD", rows[None]), ("MUL", prototypes), size=(64, 64))
    np.testing.assert_array_equal(prediction.masks[0], rectangle((64, 64), 16, 24, 48, 32))


def test_the_predictor_and_the_command_give_the_same_mask(tmp_path, capsys):
    """The picture's red is the one prototype, and the rows are constant."""
    net, rows = Network(1, 64, 64, 3), np.c_[scene(64, 3)[0], np.ones(84)].T[None]
    window = dict.fromkeys(["filter_height", "filter_width", "stride_h", "stride_w"], 4)
    cells = net.apply("AVERAGE_POOL_2D", net.x, shape=(1, 16, 16, 3), padding="VALID", **window)
    prototypes = net.dense(cells, 1, matrix=[[1, 0, 0]], bias=[-0.5])
    zero = net.dense(net.reshape(cells, 1, 768), 1, matrix=np.zeros((1, 768)))
    model, picture = tmp_path / "model.tflite", tmp_path / "picture.png"
    model.write_bytes(
        net.model(net.apply("ADD", zero, np.float32(rows), shape=rows.shape), prototypes)
    )
    Image.fromarray(rectangle((128, 64), 0, 0, 80, 64)).save(picture)
    (mask,) = Predictor(model, jit=False, pixels="0..1").predict(picture).masks
    np.testing.assert_array_equal(mask, rectangle((128, 64), 32, 16, 80, 48))
    main(["run", str(model), str(picture), "--no-jit", "--pixels=0..1", "--json"])
    assert json.loads(capsys.readouterr().out)["predictions"][0]["masks"] == [mask.record()]


def test_a_letterboxs_bars_take_nothing_from_a_mask():
    logits = np.pad(np.ones((2, 4, 1)), [(1, 1), (0, 0), (0, 0)], constant_values=-9)
    assert np.all(Mask(logits, np.ones(1), WHOLE, Placement((64, 32), 0, 0.25, 1, 0.5)))


def test_a_bar_that_ends_inside_a_cell_is_cut_off_there():
    """At 1.5 cells the logit is -1, but the nearest that is kept, at 1.75 cells, is 1."""
    logits = np.float32([-9, -1, 7, 7, -1, -9]).reshape(6, 1, 1)
    assert np.all(Mask(logits, np.ones(1), WHOLE, Placement((16, 48), 0, 0.25, 1, 0.5)))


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
