"""Detectors that end in TFLite_Detection_PostProcess, such as SSD and EfficientDet."""

from __future__ import annotations

import numpy as np

from qrt.io.labels import labels_without_background
from qrt.predict.decoders.base import Run, class_names
from qrt.predict.heads import SSD_OPERATOR
from qrt.predict.predictions import Prediction

_BOXES, _CLASSES, _SCORES, _COUNT = range(4)


def decode(run: Run) -> list[Prediction] | None:
    found = {
        head.position: at for at, head in enumerate(run.heads) if head.operator == SSD_OPERATOR
    }
    if not found.keys() >= {_BOXES, _CLASSES, _SCORES, _COUNT}:
        return None
    # Some writers describe these outputs in the operator's order, where the graph has another.
    heads = [run.heads[found[position]] for position in (_CLASSES, _SCORES, _BOXES, _COUNT)]
    labels = next((head.labels for head in heads if head.labels), {})
    if count := heads[0].class_count:
        labels = labels_without_background(labels, count)
    scorer = next((head for head in heads if head.calibration), heads[0])
    predictions = []
    for edges, classes, scores, found_count in zip(*(run.outputs[found[at]] for at in range(4))):
        corners = run.in_picture(edges.reshape(-1, 2, 2)[..., ::-1])  # stored as (y, x)
        classes = classes.ravel().astype(np.int64)
        scores = scorer.calibrated(scores.ravel(), classes)
        kept = [
            at
            for at in range(len(corners))
            if at < found_count.sum() and scores[at] >= run.threshold
        ]
        kept.sort(key=lambda at: -scores[at])
        boxes = [run.box(int(classes[at]), labels, scores[at], corners[at]) for at in kept]
        predictions.append(Prediction(boxes=boxes, class_names=class_names(labels, count)))
    return predictions
