"""Edge Impulse's FOMO: a grid whose cells score the centres of objects, and the background."""

from __future__ import annotations

import math

import numpy as np

from qrt.graph import Graph, Operator
from qrt.io.labels import is_background, labels_without_background
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.predict.decoders.base import Run, class_names
from qrt.predict.heads import KEEP_MEANING, Head
from qrt.predict.predictions import Labels, Prediction

NORMALIZATION = Normalization((0,), (255,), "Edge Impulse's convention")
THRESHOLD = 0.5  # Edge Impulse's default

_STRIDES = 2, 4, 8, 16  # MobileNetV2 is usually cut at 8
# A segmenter enlarges its features again, or gathers context. FOMO does neither.
_SEGMENTERS_OPERATORS = (
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE_CONV", "DEPTH_TO_SPACE"),
    *("CONCATENATION", "MEAN", "SPACE_TO_BATCH_ND", "BATCH_MATMUL"),
)

Region = tuple[int, int, int, int, float]  # left, top, right and bottom in cells, and its score


def has_graph(graph: Graph) -> bool:
    """A plain stack of convolutions that ends in a softmax for each cell of a grid."""
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        return False
    layout, grid = PictureLayout.of(graph.tensors[graph.inputs[0]]), graph.tensors[graph.outputs[0]]
    if not (layout and layout.height and layout.width and len(grid.shape) == 4):
        return False
    layers = [op for op in graph.operators if op.name not in KEEP_MEANING]
    if not layers or layers[-1].name != "SOFTMAX" or any(map(_is_a_segmenters, layers)):
        return False
    grids = [(math.ceil(layout.height / x), math.ceil(layout.width / x)) for x in _STRIDES]
    return grid.shape[1:3] in grids and min(grid.shape[1:]) > 1 and _has_its_head(graph, layers)


def _is_a_segmenters(operator: Operator) -> bool:
    is_dilated = operator.options.get("dilation_w_factor", 1) > 1
    return is_dilated or operator.name in _SEGMENTERS_OPERATORS


def _has_its_head(graph: Graph, layers: list[Operator]) -> bool:
    """The backbone's last expansion, a hidden layer and the logits are all 1x1 convolutions."""
    filters = [graph.tensors[op.inputs[1]].shape for op in layers[-4:-1] if op.name == "CONV_2D"]
    if [shape[1:3] for shape in filters] != [(1, 1)] * 3:
        return False
    outputs, _, _, inputs = filters[0]
    return outputs > inputs


def decode(run: Run) -> list[Prediction] | None:
    if not (run.is_fomo or run.decoder) or len(run.outputs) != 1:
        return None
    (head,), (grids,) = run.heads, run.outputs
    if grids.ndim != 4 or (count := grids.shape[3] - 1) < 1:
        return None
    if not run.decoder and _names_every_channel(head, count + 1):
        return None
    labels = labels_without_background(head.labels, count)
    return [_prediction(run, grid[..., 1:], labels) for grid in grids]


def _names_every_channel(head: Head, channels: int) -> bool:
    """As a segmenter's labels do, whose first class may be the road or the sky."""
    if 0 not in head.labels or is_background(head.labels[0]):
        return False
    return head.has_labels_for(channels) and not head.has_labels_for(channels - 1)


def _prediction(run: Run, grid: np.ndarray, labels: Labels) -> Prediction:
    """`grid` is [rows, columns, classes], without the background."""
    rows, columns, count = grid.shape
    boxes = []
    for index in range(count):
        for *edges, score in _regions(grid[..., index], run.threshold):
            corners = run.in_picture(np.reshape(edges, (2, 2)) / (columns, rows)).clip(0, 1)
            boxes.append(run.box(index, labels, score, corners))
    boxes.sort(key=lambda box: -box.score)
    return Prediction(boxes=boxes, class_names=class_names(labels, count))


def _regions(scores: np.ndarray, threshold: float) -> list[Region]:
    """Rectangles around the cells that pass. Two that touch, even at a corner, are one object."""
    regions: list[Region] = []
    for y, x in np.argwhere(scores >= threshold).tolist():
        region = x, y, x + 1, y + 1, float(scores[y, x])
        while touching := [other for other in regions if _touch(region, other)]:
            regions = [other for other in regions if other not in touching]
            lefts, tops, rights, bottoms, each = zip(region, *touching)
            region = min(lefts), min(tops), max(rights), max(bottoms), max(each)
        regions.append(region)
    return regions


def _touch(a: Region, b: Region) -> bool:
    return a[0] <= b[2] and b[0] <= a[2] and a[1] <= b[3] and b[1] <= a[3]
