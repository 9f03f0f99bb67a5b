"""Regressors: an output whose metadata says that it holds quantities."""

from __future__ import annotations

from qrt.predict.decoders.base import Run
from qrt.predict.decoders.classes import score_rows
from qrt.predict.predictions import Prediction, Value


def decode(run: Run) -> list[Prediction] | None:
    for head, real in run.numeric():
        if head.task == "regression" or run.decoder:
            return [
                Prediction(values=[Value(at, head.labels.get(at), x) for at, x in enumerate(row)])
                for row in score_rows(head, real).tolist()
            ]
    return None
