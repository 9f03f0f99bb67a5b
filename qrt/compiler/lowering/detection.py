"""Non-maximum suppression, and the post-processing of single-shot detectors."""

from __future__ import annotations

import functools

import numpy as np

from qrt.cker.nn import detection
from qrt.compiler.ir.values import F32, I32, I64
from qrt.compiler.kernels.detection import detect, non_max_suppression
from qrt.compiler.kernels.reduce import largest_or_nan
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import extreme, fold
from qrt.compiler.lowering.rules import constant, lowers, require
from qrt.compiler.memory.views import View


def _suppressed(lower: Lowering, limit: int, sigma: float, operands: list[View]) -> list[View]:
    """Indices, scores and their count."""
    results = [lower.new(I32, (limit,)), lower.new(F32, (limit,)), lower.new(I32, ())]
    kernel = functools.partial(non_max_suppression, float(detection.soft_decay(sigma)))
    lower.routine(kernel, operands, results)
    return results


@lowers(detection.non_max_suppression, live=True)
def _hard(lower: Lowering, params: detection.SuppressionParams, *operands: View) -> list[View]:
    indices, _, count = _suppressed(lower, params.limit, 0, list(operands))
    return [indices, count]


@lowers(detection.soft_non_max_suppression, live=True)
def _soft(lower: Lowering, params: detection.SuppressionParams, *operands: View) -> list[View]:
    *others, sigma = operands
    require(constant(sigma).item() >= 0)  # or cker refuses it
    return _suppressed(lower, params.limit, constant(sigma).item(), others)


@lowers(detection.detection_postprocess)
def _postprocess(
    lower: Lowering, params: detection.DetectionParams, encodings: View, scores: View, anchors: View
) -> list[View]:
    count, columns = scores.shape[1:]
    scores = scores.regrouped(count, columns).narrow(1, columns - params.classes, params.classes)
    require(scores.size < 2**31)  # A heap entry has 32 bits for the anchor and the class.
    ranking = scores if params.detections_per_class else _best_of_each_row(lower, scores)
    inputs = [encodings.regrouped(*encodings.shape[1:]), anchors, scores, ranking]
    queue = lower.new(I64, (ranking.size + 1,))
    results = [lower.new(F32, tensor.shape) for tensor in lower.outputs]
    lower.routine(functools.partial(detect, params), inputs, [queue, *results])
    return results


def _best_of_each_row(lower: Lowering, scores: View) -> View:
    """As [row, 1]. A row with a NaN gets NaN, and so is no candidate."""
    rows = lower.streamable(scores.regrouped(*scores.shape, 1))
    if scores.dtype == F32:
        best = fold(lower, rows, largest_or_nan, -np.inf)
    else:
        best = extreme(lower, rows, is_largest=True)
    return best.regrouped(scores.shape[0], 1)
