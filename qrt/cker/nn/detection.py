"""Choosing among overlapping boxes.

Boxes are held as columns: an array of 4 by N, with the rows top, left, bottom and right.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import numpy as np

from qrt.cker.arithmetic import libm
from qrt.cker.arithmetic.quantize import QuantizeParams, dequantize
from qrt.errors import InputError
from qrt.on_demand import dataclass

_SHORTLIST = 512
"""A detector rarely looks past this many of its best boxes, so the rest are sorted on demand."""

_BLOCK = 64
"""The boxes that are decoded and compared at a time."""


@dataclass(frozen=True, eq=False)
class SuppressionParams:
    limit: int


@dataclass(frozen=True, eq=False)
class DetectionParams:
    """A quantization is None for an operand that is float32."""

    encoding_quantization: QuantizeParams | None
    score_quantization: QuantizeParams | None
    anchor_quantization: QuantizeParams | None
    encoding_scales: np.ndarray  # float64 divisors of y, x, height and width
    classes: int  # the last columns of the scores. One before them is the background.
    score_threshold: float  # the lowest stored score that counts
    iou_threshold: float
    max_detections: int
    classes_per_detection: int
    detections_per_class: int | None  # None if boxes of all classes suppress each other


class _Entry(float):
    """A heap's key, with an index that takes no part in comparisons.

    Quantized scores often tie. Then heapq orders these as the peers' C++ heaps do.
    """

    index: int

    @classmethod
    def of(cls, key: float, index: int) -> _Entry:
        entry = cls(key)
        entry.index = index
        return entry


def _intersection_over_union(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each box in a with each box in b. A box without area overlaps nothing."""
    a, b = np.ascontiguousarray(a)[:, :, None], np.ascontiguousarray(b)[:, None, :]
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return np.where(shared > 0, shared / union, 0)


def soft_decay(sigma: float) -> np.float32:
    """A choice multiplies another box's score by exp(decay * overlap^2)."""
    return np.float32(-0.5 / sigma if sigma > 0 else 0)


def soft_non_max_suppression(
    params: SuppressionParams,
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: np.ndarray,
    score_threshold: np.ndarray,
    sigma: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Indices, scores and their count. With sigma > 0, a choice lowers its neighbours' scores."""
    if sigma.item() < 0:
        raise InputError(f"sigma must not be negative, but is {sigma.item()}")
    decay = soft_decay(sigma.item())
    candidates = np.flatnonzero(scores > score_threshold.item())
    corners = np.sort(boxes[candidates].T.reshape(2, 2, -1), axis=0).reshape(4, -1)
    scores, suppressed = scores[candidates], np.zeros(len(candidates), bool)
    queue: list[_Entry] = []
    for at, score in enumerate(scores.tolist()):
        heapq.heappush(queue, _Entry.of(-score, at))

    chosen, chosen_scores = np.zeros(params.limit, np.int32), np.zeros(params.limit, np.float32)
    count = 0
    while queue and count < params.limit:
        entry = heapq.heappop(queue)
        at, score = entry.index, float(scores[entry.index])
        if suppressed[at]:
            continue
        if score == -entry:  # else it has decayed, and must queue again
            chosen[count], chosen_scores[count] = candidates[at], score
            count += 1
            overlap = _intersection_over_union(corners[:, at, None], corners)[0]
            scores *= libm.exp(decay * overlap * overlap)
            suppressed |= overlap >= iou_threshold.item()
            suppressed[at] = True
        if score > score_threshold.item():
            heapq.heappush(queue, _Entry.of(-score, at))
    return chosen, chosen_scores, np.array(count, np.int32)


def non_max_suppression(params: SuppressionParams, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
    """Indices and their count, from the same operands without sigma."""
    operands += (np.zeros(()),)
    return soft_non_max_suppression(params, *operands)[::2]


def detection_postprocess(
    params: DetectionParams, encodings: np.ndarray, scores: np.ndarray, anchors: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The boxes, classes, scores and count of a single-shot detector's best detections."""
    encodings, scores = encodings[0], scores[0, :, -params.classes :]
    if params.detections_per_class is None:
        found, boxes = _suppress(
            params, encodings, anchors, _row_maxima(scores), params.max_detections
        )
        classes = _best_classes(scores[found], min(params.classes_per_detection, params.classes))
        slots = np.arange(len(found))[:, None] * params.classes_per_detection
        slots, found, boxes = slots + np.arange(classes.shape[1]), found[:, None], boxes[:, :, None]
    else:
        limit = min(params.detections_per_class, params.max_detections)
        found, classes, boxes = _suppress_by_class(params, encodings, anchors, scores, limit)
        slots = np.arange(len(found))
    rows = np.zeros((6, params.max_detections * params.classes_per_detection), np.float32)
    rows[:4, slots], rows[4, slots] = boxes, classes
    rows[5, slots] = _real(params.score_quantization, scores[found, classes])
    return rows[:4].T, rows[4], rows[5], np.array([len(found)], np.float32)


def _suppress_by_class(
    params: DetectionParams,
    encodings: np.ndarray,
    anchors: np.ndarray,
    scores: np.ndarray,
    limit: int,
) -> tuple[np.ndarray, ...]:
    """The anchors, classes and boxes of the best that survive within their own class."""
    survivors = [_suppress(params, encodings, anchors, column, limit) for column in scores.T]
    found, boxes = (np.concatenate(parts, -1) for parts in zip(*survivors))
    classes = np.repeat(np.arange(params.classes), [len(kept) for kept, _ in survivors])
    best = _descending(scores[found, classes])[: params.max_detections]
    return found[best], classes[best], boxes[:, best]


def _suppress(
    params: DetectionParams,
    encodings: np.ndarray,
    anchors: np.ndarray,
    scores: np.ndarray,
    limit: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The anchors and boxes that no better survivor overlaps too much, best first."""
    found, boxes = np.zeros(0, np.intp), np.zeros((4, 0), np.float32)
    for block in _ranked_blocks(scores, params.score_threshold):
        known = len(found)
        found = np.concatenate([found, block])
        boxes = np.concatenate([boxes, _decode(params, encodings[block], anchors[block])], 1)
        clashes = _intersection_over_union(boxes, boxes[:, known:]) > params.iou_threshold
        kept, suppressed = list(range(known)), np.logical_or.reduce(clashes[:known])
        for at in range(known, len(found)):
            if len(kept) < limit and not suppressed[at - known]:
                kept.append(at)
                suppressed |= clashes[at]
        found, boxes = found[kept], boxes[:, kept]
        if len(kept) == limit:
            break
    return found, boxes


def _ranked_blocks(scores: np.ndarray, threshold: float) -> Iterator[np.ndarray]:
    """The indices of the scores that reach the threshold, best first."""
    counts = scores >= threshold
    parts = [counts]
    if np.count_nonzero(counts) > _SHORTLIST:
        # Every nth score tells well enough where the shortlist ends.
        sample = scores[:: _SHORTLIST // 16]
        shortlist = counts & (scores >= sample[_descending(sample)[15]])
        parts = [shortlist, counts & ~shortlist]
    for part in parts:
        indices = np.flatnonzero(part)
        ranked = indices[_descending(scores[indices])]
        for start in range(0, len(ranked), _BLOCK):
            yield ranked[start : start + _BLOCK]


def _best_classes(scores: np.ndarray, count: int) -> np.ndarray:
    """Of each row, best first."""
    if count == 1:
        return scores.argmax(1, keepdims=True)
    best = np.empty((len(scores), count), np.intp)
    for row, values in zip(best, scores.tolist()):
        heap = [_Entry.of(score, at) for at, score in enumerate(values[:count])]
        heapq.heapify(heap)
        for at, score in enumerate(values[count:], count):
            if score > heap[0]:
                heapq.heapreplace(heap, _Entry.of(score, at))
        row[::-1] = [heapq.heappop(heap).index for _ in range(count)]
    return best


def _descending(scores: np.ndarray) -> np.ndarray:
    """Of equal scores, the earlier comes first."""
    return np.argsort(-scores if scores.dtype.kind == "f" else ~scores, kind="stable")


def _row_maxima(scores: np.ndarray) -> np.ndarray:
    """NumPy is slow along a short last axis, so few classes are made the first."""
    return scores.T.copy().max(0) if scores.shape[1] < 32 else scores.max(1)


def _decode(params: DetectionParams, encodings: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """An encoding moves its anchor's centre by a share of its size, and scales that size."""
    moves = (_real(params.encoding_quantization, encodings[:, :4]) / params.encoding_scales).T
    anchors = _real(params.anchor_quantization, anchors).T
    centres = (moves[:2] * anchors[2:] + anchors[:2]).astype(np.float32)
    halves = (0.5 * np.exp(moves[2:]) * anchors[2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves])


def _real(quantization: QuantizeParams | None, x: np.ndarray) -> np.ndarray:
    return x if quantization is None else dequantize(quantization, x)
