from dataclasses import replace

import numpy as np
import pytest

from qrt import InputError
from qrt.format import load
from qrt.format.ultralytics import Export
from qrt.io.picture_layout import Placement
from qrt.predict.decoders import decode
from qrt.predict.decoders.base import Run
from qrt.predict.heads import Head, producer
from tests.kit import GraphBuilder, tensor


def predict(*outputs, labels=(), **options):
    labels = dict(enumerate(labels))
    heads = [Head(tensor(x.shape, x.dtype), operator, labels=labels) for operator, x in outputs]
    return decode(Run(heads, [x for _, x in outputs], **options))


# A 200x100 picture in a 32x32 input, which has 21 anchors.
YOLO = {"size": (32, 32), "placement": Placement((200, 100), 0, 0.25, 1, 0.5), "labels": "ab"}
CANDIDATES = np.zeros((21, 6))
CANDIDATES[:5] = [
    [0.26, 0.5, 0.25, 0.25, 0.8, 0],  # suppressed by the next
    [0.25, 0.5, 0.25, 0.25, 0.9, 0.1],
    [0.25, 0.5, 0.25, 0.25, 0, 0.7],  # in the same place, but of another class
    [0.95, 0.3, 0.2, 0.2, 0.6, 0],  # over the picture's edge
    [0.6, 0.6, 0.1, 0.1, 0.2, 0],  # too weak
]
DETECTIONS = np.zeros((300, 6))
DETECTIONS[:3] = [
    [0.125, 0.375, 0.375, 0.625, 0.7, 0.996],  # a quantized class number
    [0.125, 0.375, 0.375, 0.625, 0.9, 0],
    [0.85, 0.2, 1.05, 0.4, 0.6, 0],
]
WITH_OBJECTNESS = np.zeros((63, 7))
WITH_OBJECTNESS[:21] = np.insert(CANDIDATES * [1, 1, 1, 1, 2, 2], 4, 0.5, axis=1)
PIXELS = [32, 32, 32, 32, 1, 1]
BOXES = [("a", 0.9, 25, 25, 75, 75), ("b", 0.7, 25, 25, 75, 75), ("a", 0.6, 170, 0, 200, 30)]


def boxes_of(prediction):
    return [(box.label, round(box.score, 3), *box.pixels) for box in prediction.boxes]


@pytest.mark.parametrize(
    "output",
    [CANDIDATES.T, (CANDIDATES * PIXELS).T, WITH_OBJECTNESS, DETECTIONS, DETECTIONS * PIXELS],
    ids=["raw", "raw in pixels", "objectness", "suppressed", "suppressed in pixels"],
)
def test_each_yolo_head_gives_boxes_in_the_picture(output):
    (prediction,) = predict(("CONCATENATION", output[None]), **YOLO)
    assert boxes_of(prediction) == BOXES


def test_a_transposed_head_of_two_classes_is_not_taken_for_detections():
    (prediction,) = predict(("TRANSPOSE", CANDIDATES[None]), export=Export({}), **YOLO)
    assert boxes_of(prediction) == BOXES


def test_yolo_poses_follow_their_boxes():
    output = np.hstack([CANDIDATES, np.zeros((21, 6))])
    output[1, 6:] = 0.5, 0.25, 0.8, 0.25, 0.75, 0.4
    export = Export({}, "pose", (2, 3))
    (prediction,) = predict(("CONCATENATION", output.T[None]), export=export, **YOLO)
    assert boxes_of(prediction) == BOXES
    assert [(point.x, point.y) for point in prediction.poses[0]] == [(0.5, 0), (0.25, 1)]
    rotated = replace(export, task="obb")
    assert predict(("CONCATENATION", output.T[None]), export=rotated, **YOLO) == []


def test_a_yolov5_head_with_a_fourth_grid_is_known_by_its_labels():
    output = np.vstack([WITH_OBJECTNESS, np.zeros((3, 7))])
    (prediction,) = predict(("CONCATENATION", output[None]), export=Export({}), **YOLO)
    assert boxes_of(prediction) == BOXES


def test_a_few_poses_without_metadata_are_known_by_lying_in_their_boxes():
    output = np.zeros((21, 4 + 2 + 6))
    output[3] = 0.5, 0.5, 0.4, 0.4, 0, 0.9, 0.4, 0.6, 0.99, 0.65, 0.35, 0.1
    (prediction,) = predict(("ADD", output.T[None]), size=(32, 32))
    assert [box.index for box in prediction.boxes] == [1]
    assert [point.x for point in prediction.poses[0]] == pytest.approx([0.4, 0.65])


BOX = [0.25, 0.375, 0.75, 0.625]


def scene(side, classes, keypoints=(0, 0), strides=(8, 16, 32)):
    """Raw rows as a trained head gives them, with one object at BOX, of the last class."""
    rng = np.random.default_rng(0)
    cells = [(np.indices((side // s,) * 2).reshape(2, -1).T + 0.5) * s / side for s in strides]
    centres = np.vstack(cells) + rng.normal(0, 0.01, (sum(map(len, cells)), 2))
    sizes = rng.uniform(0.05, 0.3, centres.shape)
    scores = rng.uniform(0, 0.02, (len(centres), classes))
    centres[5], sizes[5], scores[5, -1] = 0.5, (0.5, 0.25), 0.9
    points = rng.uniform(0, 1, (len(centres), *keypoints))
    if keypoints[0]:
        points[..., :2] = centres[:, None] + (points[..., :2] - 0.5) * sizes[:, None]
    return np.hstack([centres, sizes, scores]), points


def finished(rows):
    """The same, as an end-to-end head gives them."""
    centres, sizes, scores = np.split(rows, [2, 4], axis=1)
    columns = centres - sizes / 2, centres + sizes / 2, scores.max(1), scores.argmax(1)
    return np.column_stack(columns)


def found_in(prediction):
    return [(x.index, *np.round([x.left, x.top, x.right, x.bottom], 4)) for x in prediction.boxes]


@pytest.mark.parametrize("side", [32, 64, 96, 160])
@pytest.mark.parametrize("classes", [1, 2, 3, 52, 80])
@pytest.mark.parametrize("keypoints", [(0, 0), (17, 3), (21, 3), (4, 3), (6, 2)], ids=str)
def test_every_layout_is_told_without_metadata(side, classes, keypoints):
    for is_finished, in_pixels, transposed in np.ndindex(2, 2, 2):
        rows, points = scene(side, classes, keypoints)
        expected = points[5, :, :2].copy()
        order = np.argsort(-rows[:, 4:].max(1))[:300] if is_finished else slice(None)
        rows = finished(rows) if is_finished else rows
        if in_pixels:
            rows[:, :4] *= side
            points[..., :2] *= side
        table = np.hstack([rows, points.reshape(len(rows), -1)])[order]
        output = (table.T if transposed else table)[None]
        (prediction,) = predict(("ADD", output), size=(side, side))
        assert found_in(prediction) == [(classes - 1, *BOX)]
        poses = [(point.x, point.y) for pose in prediction.poses or [] for point in pose]
        np.testing.assert_allclose(np.ravel(poses), expected.ravel(), atol=1e-5)


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_segmenter_without_metadata_gives_its_boxes(is_finished):
    rows, _ = scene(64, 3, strides=(8, 16, 32))
    rows = finished(rows) if is_finished else rows
    table = np.hstack([rows, np.random.default_rng(0).normal(size=(len(rows), 32))])
    outputs = ("ADD", table.T[None]), ("MUL", np.ones((1, 16, 16, 32)))
    assert found_in(*predict(*outputs, size=(64, 64))) == [(2, *BOX)]


@pytest.mark.parametrize("strides", [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)])
def test_one_anchor_a_cell_may_have_objectness(strides):
    rows, _ = scene(64, 3, strides=strides)
    table = np.insert(rows, 4, rows[:, 4:].max(1), axis=1)
    table[:, 5:] /= table[:, 4:5]
    for labels in "", "abc":
        (prediction,) = predict(("ADD", table[None]), size=(64, 64), labels=labels)
        assert found_in(prediction) == [(2, *BOX)]


@pytest.mark.parametrize("classes", [2, 80])
def test_scores_that_were_rounded_to_0_and_1_are_no_class_numbers(classes):
    rows, _ = scene(64, classes)
    rows[:, 4:] = rows[:, 4:].round()
    assert found_in(*predict(("ADD", rows[None]), size=(64, 64))) == [(classes - 1, *BOX)]
    rows[:, 4:] = 0
    assert found_in(*predict(("ADD", rows[None]), size=(64, 64))) == []


def test_rt_detr_has_centres_and_sizes():
    rows = np.zeros((1, 300, 6))
    rows[0, :2] = 0.5, 0.5, 0.5, 0.25, 0.9, 1
    for export in None, Export({}, is_detr=True):
        assert found_in(*predict(("ADD", rows), size=(64, 64), export=export)) == [(1, *BOX)] * 2


def test_an_angle_is_no_class():
    rows, _ = scene(64, 3)
    for angles, labels in ((-0.7, 2.3), ""), ((0.4, 0.9), "abc"):
        table = np.column_stack([rows, np.linspace(*angles, len(rows))])
        assert predict(("ADD", table.T[None]), size=(64, 64), labels=labels) == []
    with pytest.raises(InputError, match="give --labels with a name for each class"):
        predict(("ADD", table.T[None]), size=(64, 64))


def test_the_graph_shows_which_values_are_scores():
    builder = GraphBuilder()
    box, logits, angle = (builder.input(tensor((1, n, 84))) for n in (4, 3, 1))
    scores = builder.operator("LOGISTIC", [logits], [tensor((1, 3, 84))])
    joined = builder.operator("CONCATENATION", [box, scores, angle], [tensor((1, 8, 84))], axis=1)
    graph = load(builder.model(joined)).graphs[0]
    head = Head(graph.tensors[graph.outputs[0]], *producer(graph, graph.outputs[0]))
    run = Run([head], [np.full((1, 8, 84), 0.5)], size=(64, 64))
    assert decode(run) == [] and "rotated" in run.warnings[0]


def test_values_that_are_no_boxes_are_left_as_numbers():
    tokens = np.random.default_rng(0).normal(size=(1, 84, 16))
    assert predict(("ADD", tokens), size=(64, 64)) == []


@pytest.mark.parametrize("labels", [["background", "a", "b", "c"], "ab"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_labels_that_are_off_by_one_are_refused(labels, is_finished):
    rows, _ = scene(64, 3)
    output = finished(rows) if is_finished else rows.T
    with pytest.raises(InputError, match="has 3 classes"):
        predict(("ADD", output[None]), size=(64, 64), labels=labels)
