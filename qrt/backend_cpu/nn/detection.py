"""Non-maximum suppression, and the post-processing of single-shot detectors."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.checks import (
    count_option,
    integers_of,
    real_option,
    require_outputs,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import BYTES, FLOAT, Trait, operator
from qrt.backend_cpu.scales import affine
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize
from qrt.cker.nn import detection


@operator("NON_MAX_SUPPRESSION_V4", FLOAT, Trait.SELECTS)
@operator("NON_MAX_SUPPRESSION_V5", FLOAT, Trait.SELECTS)
def configure_non_max_suppression(node: Node) -> Layer:
    boxes, scores = node.input(0, rank=2), node.input(1, rank=1)
    node.require(boxes.shape == (scores.size, 4), "it needs four corners for each score")
    soft = node.name.endswith("V5")
    settings = (3, 4, 5) if soft else (3, 4)
    for position in (1, *settings):
        node.require(node.input(position).type in FLOAT, f"input {position} must be float32")
    for position in settings:
        node.require(node.input(position).size == 1, f"input {position} must hold one value")
    shape = valid_shape(node, integers_of(node, 2, 1))
    params, operands = detection.SuppressionParams(*shape), (0, 1, *settings)
    if soft:
        require_outputs(node, "int32", "float32", "int32")
        return Layer(detection.soft_non_max_suppression, [shape, shape, ()], params, operands)
    require_outputs(node, "int32", "int32")
    return Layer(detection.non_max_suppression, [shape, ()], params, operands)


def _quantization(node: Node, position: int) -> QuantizeParams | None:
    tensor = node.input(position)
    if tensor.type not in FLOAT + BYTES:
        raise node.unsupported(f"{tensor.type} as input {position}")
    return None if tensor.type in FLOAT else affine(node, tensor)


def _stored_threshold(quantization: QuantizeParams | None, threshold: float) -> float:
    if quantization is None:
        return threshold
    reals = dequantize(quantization, np.arange(quantization.low, quantization.high + 1))
    return quantization.low + int(np.searchsorted(reals, threshold))


@operator("TFLite_Detection_PostProcess", FLOAT + BYTES, Trait.SELECTS)
def configure_detection_postprocess(node: Node) -> Layer:
    encodings, scores = node.input(0, rank=3).shape, node.input(1, rank=3).shape
    anchors, classes = node.input(2, rank=2).shape, count_option(node, "num_classes", 1)
    node.require(
        encodings[:2] == scores[:2] == (1, anchors[0]) and encodings[2] >= anchors[1] == 4,
        "it needs a batch of one, with an encoding and scores for each anchor",
    )
    node.require(scores[2] - classes in (0, 1), f"the scores are not those of {classes} classes")
    require_outputs(node, *FLOAT * 4)
    iou_threshold = real_option(node, "nms_iou_threshold")
    node.require(0 < iou_threshold <= 1, "option nms_iou_threshold must be in (0, 1]")
    by_class, score_quantization = node.options.get("use_regular_nms"), _quantization(node, 1)
    params = detection.DetectionParams(
        encoding_quantization=_quantization(node, 0),
        score_quantization=score_quantization,
        anchor_quantization=_quantization(node, 2),
        encoding_scales=np.array([real_option(node, f"{axis}_scale") for axis in "yxhw"]),
        classes=classes,
        score_threshold=_stored_threshold(
            score_quantization, real_option(node, "nms_score_threshold", 0)
        ),
        iou_threshold=iou_threshold,
        max_detections=count_option(node, "max_detections", 0),
        classes_per_detection=count_option(node, "max_classes_per_detection", 1),
        detections_per_class=count_option(node, "detections_per_class", 1, 100)
        if by_class
        else None,
    )
    rows = valid_shape(node, (1, params.max_detections * params.classes_per_detection))
    shapes = [(*rows, 4), rows, rows, (1,)]
    return Layer(detection.detection_postprocess, shapes, params, operands=(0, 1, 2))
