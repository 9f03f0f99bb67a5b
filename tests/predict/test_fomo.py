import numpy as np
import pytest

import qrt
from qrt.predict.journal import fingerprint
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import ReportOptions
from tests.optimize.quantizing.networks import STRIDE_1, Network

RED, GREEN = (255, 0, 0), (0, 255, 0)


def grid_model(stride=8, *, widths=(6, 3), has_softmax=True, is_enlarged=False):
    """Its classes are the background, red and green, for pictures of 64 pixels.

    `widths` are those of the 1x1 convolutions ahead of the logits.
    """
    net, side, cell = (
        Network(1, 64, 64, 3),
        64 // stride // (1 + is_enlarged),
        stride << is_enlarged,
    )

    def convolution(x, matrix, bias):
        kernel, shape = np.float32(matrix)[:, None, None], (*net.shape(x)[:3], len(matrix))
        return net.apply("CONV_2D", x, kernel, np.float32(bias), shape=shape, **STRIDE_1)

    window = dict.fromkeys(["filter_height", "filter_width", "stride_h", "stride_w"], cell)
    x = net.apply("AVERAGE_POOL_2D", net.x, shape=(1, side, side, 3), padding="VALID", **window)
    if is_enlarged:
        x = net.apply("RESIZE_BILINEAR", x, [2 * side] * 2, shape=(1, 2 * side, 2 * side, 3))
    for width in widths:
        x = convolution(x, np.eye(width, net.shape(x)[3]), np.zeros(width))
    x = convolution(x, 10 * np.eye(3, net.shape(x)[3], k=-1), [5, 0, 0])
    return net.model(net.apply("SOFTMAX", x, beta=1.0) if has_softmax else x)


def predict(cells, model=None, width=64, **options):
    picture = np.zeros((64, width, 3), np.uint8)
    for (x, y), colour in cells.items():
        picture[8 * y : 8 * y + 8, 8 * x : 8 * x + 8] = colour
    return qrt.Predictor(model or grid_model(), jit=False, pixels="0..1", **options).predict(
        picture
    )


def objects(prediction):
    return sorted((x.index, *(round(edge / 8) for edge in x.pixels)) for x in prediction.boxes)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([], []),
        ([(1, 2), (3, 2)], [(0, 1, 2, 2, 3), (0, 3, 2, 4, 3)]),
        ([(1, 1), (2, 2)], [(0, 1, 1, 3, 3)]),
        ([(2, 1), (1, 2)], [(0, 1, 1, 3, 3)]),
        ([(0, 0), (2, 0), (0, 1), (1, 1), (2, 1)], [(0, 0, 0, 3, 2)]),
        ([(0, 0), (1, 0), (2, 0), (0, 1), (3, 2)], [(0, 0, 0, 4, 3)]),
    ],
    ids=["none", "apart", "diagonal", "other diagonal", "a U", "touching only the rectangle"],
)
def test_cells_that_touch_are_one_object(cells, expected):
    assert objects(predict(dict.fromkeys(cells, RED))) == expected


def test_an_object_has_one_class_and_its_best_score():
    cells = {(1, 1): (160, 0, 0), (2, 1): RED, (3, 1): GREEN, (6, 6): (120, 0, 0)}
    found = predict(cells)
    assert objects(found) == [(0, 1, 1, 3, 2), (1, 3, 1, 4, 2)]
    assert found.boxes[0].score == pytest.approx(1 / (1 + np.exp(-5) + np.exp(-10)))
    assert (0, 6, 6, 7, 7) in objects(predict(cells, threshold=0.3))  # which scores 0.42


@pytest.mark.parametrize("labels", [["red", "green"], ["background", "red", "green"]])
def test_labels_may_leave_out_the_background(labels):
    assert predict({(1, 1): GREEN}, labels=labels).boxes[0].label == "green"


def test_it_sees_the_middle_of_a_wide_picture():
    assert objects(predict({(1, 1): RED, (7, 3): RED}, width=128)) == [(0, 7, 3, 8, 4)]


def test_results_at_its_own_threshold_do_not_resume_at_the_usual_one():
    model = LoadedModel(grid_model())
    default, usual = (fingerprint(model, ReportOptions(threshold=x)) for x in (None, 0.3))
    assert default != usual


@pytest.mark.parametrize("stride", [4, 8])
def test_a_grid_needs_fomos_head_or_the_option(stride):
    cells, expected = {(1, 1): RED}, [(0, 1, 1, 2, 2)]
    assert objects(predict(cells, grid_model(stride))) == expected
    assert predict(cells, grid_model(stride, widths=())).boxes is None
    assert objects(predict(cells, grid_model(stride, widths=()), decoder="fomo")) == expected


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"is_enlarged": True}, {"labels": ["background", "a", "b"]}),
        ({"has_softmax": False}, {"labels": ["background", "a", "b"]}),
        ({"widths": (6,)}, {"labels": ["background", "a", "b"]}),
        ({"widths": (3, 6)}, {"labels": ["background", "a", "b"]}),
        ({}, {"labels": ["road", "car", "sky"]}),
        ({}, {"decoder": "mask"}),
    ],
)
def test_a_coarse_segmenter_gives_a_mask(model, options):
    found = predict({}, grid_model(**model), **options)
    assert found.boxes is None and found.mask.shape == (8, 8)
