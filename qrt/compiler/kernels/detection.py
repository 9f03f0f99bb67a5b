"""Non-maximum suppression, alone and as the last stage of a single-shot detector.

Candidates come off a heap, best first, and each is compared with the boxes chosen so far, a
register at a time. So the work grows with the boxes that are looked at, and few are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qrt.cker.arithmetic.quantize import QuantizeParams
from qrt.cker.nn.detection import DetectionParams
from qrt.compiler.ir import assume, libm
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.scalar import (
    Local,
    any_lane,
    each,
    lanes_below,
    load,
    pack_pair,
    store,
    while_loop,
)
from qrt.compiler.ir.tile import fill
from qrt.compiler.ir.values import BOOL, F32, F64, I32, I64, Index, Value
from qrt.compiler.kernels.sorting import Heap, order_key
from qrt.compiler.memory.views import View

Box = Sequence[Value]
"""Top, left, bottom and right."""

_CYCLES_PER_CANDIDATE = 20
_ALREADY_CHOSEN = -1


class _ChosenBoxes:
    """An array for each corner coordinate, and one of areas."""

    def __init__(self, k: Kernel, most: int) -> None:
        self._k, self.count = k, Local(k, 0)
        self._columns = [k.scratch(F32, most + k.isa.lanes) for _ in range(5)]

    def add(self, box: Box) -> None:
        for column, value in zip(self._columns, _with_area(box)):
            (column + self.count.value).store(value)
        self.count.value += 1

    def overlaps(self, box: Box, first: Index = 0) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the registers of boxes from `first` on.

        It yields their first index, the mask of lanes that hold a box, and each intersection over
        union with `box`, in cker's order of operations.
        """
        k, count = self._k, self.count.value
        top, left, bottom, right, area = _with_area(box)
        for at in each(k, first, count, k.isa.lanes):
            tops, lefts, bottoms, rights, areas = (
                (column + at).load(k.isa.lanes) for column in self._columns
            )
            height = (bottoms.minimum(bottom) - tops.maximum(top)).maximum(0)
            shared = height * (rights.minimum(right) - lefts.maximum(left)).maximum(0)
            overlap = (shared > 0).select(shared / (areas + area - shared), 0)
            yield at, lanes_below(k, count - at, k.isa.lanes), overlap


def _with_area(box: Box) -> list[Value]:
    """A box with a NaN overlaps nothing, so it is replaced by one without area."""
    top, left, bottom, right = box
    area = (bottom - top) * (right - left)
    return [area.equals(area).select(value, 0) for value in (*box, area)]


def _entry(score: Value, index: Value) -> Value:
    """For a Heap, on which the best score is to be the smallest entry."""
    return pack_pair(~order_key(score), index)


def _index_of(entry: Value) -> Value:
    return entry & 0xFFFFFFFF


def non_max_suppression(
    decay: float,
    k: Kernel,
    boxes: View,
    scores: View,
    iou_threshold: View,
    score_threshold: View,
    indices: View,
    chosen_scores: View,
    count: View,
) -> None:
    """cker's `soft_non_max_suppression`. A `decay` of zero is plain suppression.

    cker lowers all scores at each choice. Here a candidate catches up with the choices since it was
    last seen when it comes off the heap, which gives the same products in the same order.
    """
    assume.dense(indices, chosen_scores)
    candidates, limit = scores.shape[0], indices.shape[0]
    current_scores, compared_until = k.scratch(F32, candidates), k.scratch(I64, candidates)
    for _ in k.share(1, cycles=_CYCLES_PER_CANDIDATE * scores.capacity):
        most_overlap, least_score = load(k, iou_threshold), load(k, score_threshold)
        heap = Heap(k, k.scratch(I64, candidates + 1), compares_indices=False)
        chosen = _ChosenBoxes(k, min(limit, scores.capacity))
        for output in (indices, chosen_scores):
            fill(k, k.at(output), limit, 0)
        for at in each(k, 0, candidates):
            score = load(k, scores, at)
            with k.when(score > least_score):
                (current_scores + at).store(score)
                (compared_until + at).store(0)
                heap.push(_entry(score, at))

        with while_loop(k, lambda: (heap.size.value > 0) & (chosen.count.value < limit)):  # noqa: B023
            at = _index_of(heap.pop())
            queued_score, first = (current_scores + at).load(), (compared_until + at).load()
            with k.when(first.differs(_ALREADY_CHOSEN)):
                box = _ordered([load(k, boxes, at, corner) for corner in range(4)])
                score, survives = _decayed(k, chosen, box, first, queued_score, decay, most_overlap)
                (current_scores + at).store(score)
                (compared_until + at).store(chosen.count.value)
                with k.when(survives & score.equals(queued_score)):
                    store(k, indices, chosen.count.value, value=at.astype(I32))
                    store(k, chosen_scores, chosen.count.value, value=score)
                    (compared_until + at).store(_ALREADY_CHOSEN)
                    chosen.add(box)
                # As in the reference, even a chosen box queues again. That reorders equal scores.
                with k.when(survives & (score > least_score)):
                    heap.push(_entry(score, at))
        store(k, count, value=chosen.count.value.astype(I32))


def _ordered(corners: Box) -> Box:
    """From any two opposite corners."""
    y0, x0, y1, x1 = corners
    down, right = y0 < y1, x0 < x1
    return down.select(y0, y1), right.select(x0, x1), down.select(y1, y0), right.select(x1, x0)


def _decayed(
    k: Kernel,
    chosen: _ChosenBoxes,
    box: Box,
    first: Value,
    score: Value,
    decay: float,
    most_overlap: Value,
) -> tuple[Value, Value]:
    """A box's score after the choices from `first` on, and whether none of them suppresses it."""
    result, suppressed = Local(k, score), Local(k, k.constant(False, BOOL))
    for _, is_box, overlap in chosen.overlaps(box, first):
        # A NaN, from infinite boxes, makes cker's score NaN, which drops the box too.
        suppressed.value |= any_lane(
            is_box & ((overlap >= most_overlap) | overlap.differs(overlap))
        )
        if decay:
            factors = libm.exp((overlap * decay * overlap).astype(F64)).astype(F32)
            for factor in is_box.select(factors, 1).split(1):
                result.value *= factor
    return result.value, ~suppressed.value


def detect(
    params: DetectionParams,
    k: Kernel,
    encodings: View,
    anchors: View,
    scores: View,
    ranking_scores: View,
    queue: View,
    *outputs: View,
) -> None:
    """cker's `detection_postprocess`. `scores` is [anchor, class], and `queue` is working memory.

    `ranking_scores` is [anchor, group], and boxes suppress only those of their own group. There is
    one group with each anchor's best score, or one for each class. cker suppresses class by class
    and then keeps the best of all. One pass over all groups, best first, finds the same boxes, and
    can stop when it has enough.
    """
    assume.dense(queue, *outputs)
    anchor_count, groups = ranking_scores.shape
    by_class = params.detections_per_class is not None
    most_in_group = min(params.detections_per_class or params.max_detections, params.max_detections)
    most_boxes = min(params.max_detections, ranking_scores.size)
    chosen_groups = k.scratch(I32, most_boxes + k.isa.lanes)
    group_sizes = k.scratch(I64, groups)
    for _ in k.share(1, cycles=_CYCLES_PER_CANDIDATE * ranking_scores.size):
        for output in outputs:
            fill(k, k.at(output), output.size, 0)
        fill(k, group_sizes, groups, 0)
        heap = Heap(k, k.at(queue), compares_indices=True)
        chosen = _ChosenBoxes(k, most_boxes)
        for anchor in each(k, 0, anchor_count):
            for group in k.range(0, groups):
                score = load(k, ranking_scores, anchor, group)
                with k.when(score.astype(F32) >= params.score_threshold):
                    heap.append(_entry(score, anchor + group * anchor_count))
        heap.heapify()

        def wants_more() -> Value:
            return (heap.size.value > 0) & (chosen.count.value < params.max_detections)  # noqa: B023

        with while_loop(k, wants_more):
            own_group, own_anchor = k.alike(*divmod(_index_of(heap.pop()), anchor_count))
            box = _decoded(k, params, encodings, anchors, own_anchor)
            suppressed = Local(k, (group_sizes + own_group).load() >= most_in_group)
            for at, is_box, overlap in chosen.overlaps(box):
                is_rival = (chosen_groups + at).load(k.isa.lanes).equals(own_group.astype(I32))
                suppressed.value |= any_lane(is_box & is_rival & (overlap > params.iou_threshold))
            with k.when(~suppressed.value):
                number = chosen.count.value
                rows = (
                    [(number, own_group)]
                    if by_class
                    else _best_classes(k, params, scores, own_anchor, number)
                )
                for row, label in rows:
                    score = _real(params.score_quantization, load(k, scores, own_anchor, label))
                    _write_detection(k, outputs, row, box, label, score)
                (chosen_groups + number).store(own_group.astype(I32))
                (group_sizes + own_group).store((group_sizes + own_group).load() + 1)
                chosen.add(box)
        store(k, outputs[-1], value=chosen.count.value.astype(F32))


def _write_detection(
    k: Kernel, outputs: Sequence[View], row: Value, box: Box, label: Value, score: Value
) -> None:
    boxes, classes, scores, _ = outputs
    for corner, coordinate in enumerate(box):
        store(k, boxes, 0, row, corner, value=coordinate)
    store(k, classes, 0, row, value=label.astype(F32))
    store(k, scores, 0, row, value=score)


def _best_classes(
    k: Kernel, params: DetectionParams, scores: View, anchor: Value, detection: Value
) -> Iterator[tuple[Value, Value]]:
    """A loop over (output row, class) for an anchor's best classes, in cker's order for ties."""
    count = min(params.classes_per_detection, params.classes)
    worst_first = Heap(k, k.scratch(I64, count + 1), compares_indices=False)

    def entry(label: Value) -> Value:
        return pack_pair(order_key(load(k, scores, anchor, label)), label)

    for label in each(k, 0, count):
        worst_first.append(entry(label))
    worst_first.heapify()
    for label in each(k, count, params.classes):
        candidate = entry(label)
        with k.when((candidate >> 32) > (worst_first.top >> 32)):
            worst_first.replace(0, candidate)
    last_row = detection * params.classes_per_detection + (count - 1)
    for done in each(k, 0, count):
        yield last_row - done, _index_of(worst_first.pop())


def _decoded(k: Kernel, params: DetectionParams, encodings: View, anchors: View, at: Value) -> Box:
    """In float64, as cker's is."""
    moves = [
        _real(params.encoding_quantization, load(k, encodings, at, field)).astype(F64) / scale
        for field, scale in enumerate(params.encoding_scales.tolist())
    ]
    anchor = [
        _real(params.anchor_quantization, load(k, anchors, at, field)).astype(F64)
        for field in range(4)
    ]
    y, x = ((moves[axis] * anchor[axis + 2] + anchor[axis]).astype(F32) for axis in (0, 1))
    half_height, half_width = (
        (libm.exp(moves[field]) * 0.5 * anchor[field]).astype(F32) for field in (2, 3)
    )
    return y - half_height, x - half_width, y + half_height, x + half_width


def _real(quantization: QuantizeParams | None, x: Value) -> Value:
    if quantization is None:
        return x
    return (x.astype(F32) - quantization.zero_point) * quantization.scale
