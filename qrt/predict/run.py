"""One run of a model, from files to what they were found to be."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import naming
from qrt.io.images import Layout
from qrt.io.inputs import Files, Sample, read_sample
from qrt.io.labels import parse_labels
from qrt.predict.loaded import LoadedModel
from qrt.predict.predictions import Head, Labels, Prediction, Predictor, Summary, summarize
from qrt.runtime.values import to_real


@dataclass(frozen=True)
class ReportOptions:
    labels: Labels | None = None  # in place of the model's own
    top: int = 5
    threshold: float = 0.3
    all_values: bool = False


@dataclass(frozen=True, eq=False)
class Result:
    sample: Sample
    outputs: list[np.ndarray]  # as the model stores them
    summaries: list[Summary]
    predictions: list[Prediction]  # one for each sample of the batch, or none
    warnings: list[str]

    def record(self) -> dict[str, Any]:
        """What is worth keeping as JSON."""
        predictions = [
            {kind: found for kind, found in vars(prediction).items() if isinstance(found, list)}
            for prediction in self.predictions
        ]
        return {
            "predictions": predictions,
            "outputs": self.summaries,
            "notes": self.sample.notes,
            "warnings": self.warnings,
        }


def read_labels(path: Path, warnings: list[str] | None = None) -> Labels:
    found: list[str] = []
    with naming(path):
        labels = parse_labels(path.read_bytes(), found)
    if warnings is not None:
        warnings += [f"{path}: {warning}" for warning in found]
    return labels


def record_files(model: LoadedModel, files: Files, options: ReportOptions) -> dict[str, Any]:
    """The task of a job."""
    result = run_files(model, files, options)
    return {**result.record(), "assumptions": result.sample.assumptions}


def run_files(model: LoadedModel, files: Files, options: ReportOptions) -> Result:
    """A model with state starts afresh."""
    sample = read_sample(model.ports, files)
    model.executor.reset_state()
    outputs = list(model.executor.run(*sample.arrays))
    heads = [
        Head.of(model.graph, index, tensor)
        for index, tensor in zip(model.output_indices, model.outputs)
    ]
    labels = model.labels if options.labels is None else options.labels
    predictor = Predictor(heads, labels, options.top, options.threshold)
    predictions, warnings = predictor(outputs, _picture_size(model, sample))
    summaries = [
        summarize(tensor, array, all_values=options.all_values)
        for tensor, array in zip(model.outputs, outputs)
    ]
    return Result(
        sample, outputs, summaries, predictions, [*model.warnings, *sample.warnings, *warnings]
    )


def named_outputs(model: LoadedModel, result: Result, *, real: bool) -> dict[str, np.ndarray]:
    """By name, or by position where the file's names do not tell them apart."""
    names = [tensor.name for tensor in model.outputs]
    if not all(names) or len(set(names)) < len(names):
        names = [str(position) for position in range(len(names))]
    return {
        name: to_real(array, tensor) if real else array
        for name, array, tensor in zip(names, result.outputs, model.outputs)
    }


def _picture_size(model: LoadedModel, sample: Sample) -> tuple[int, int] | None:
    """The height and width at which the model saw a picture, if it takes one."""
    for tensor, array in zip(model.inputs, sample.arrays):
        layout = Layout.of(tensor)
        if layout and (sample.picture or array.ndim == 4):
            if layout.height and layout.width:
                return layout.height, layout.width
            height, width = array.shape[-2:] if layout.channels_first else array.shape[-3:-1]
            return height, width
    return None
