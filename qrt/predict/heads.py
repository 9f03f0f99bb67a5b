"""A model's outputs, each with what gives it meaning: its operator, labels and calibration."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from qrt.errors import InputError, ModelError, naming
from qrt.format.metadata import Metadata, TensorMetadata
from qrt.format.ultralytics import Export
from qrt.graph import Graph, Tensor
from qrt.io.labels import parse_labels
from qrt.predict.predictions import Labels

_KEEP_MEANING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "CAST")
_LEAST_SCORE = 1e-16  # keeps the logarithm of a quantized 0 finite


@dataclass(frozen=True, eq=False)
class Calibration:
    """For each class, scale * sigmoid(slope * g(score) + offset) if the score passes a minimum."""

    parameters: np.ndarray  # [classes, (scale, slope, offset, minimum)], NaN for a blank line
    transformation: str  # g: "IDENTITY", "LOG" or "INVERSE_LOGISTIC"
    default: float

    @classmethod
    def parse(cls, data: bytes, transformation: str, default: float) -> Calibration:
        rows = []
        for number, line in enumerate(data.splitlines(), 1):
            try:
                values = [float(cell) for cell in line.split(b",")] if line.strip() else []
            except ValueError:
                values = [math.nan]
            if len(values) not in (0, 3, 4):
                raise InputError(f"line {number} must have 0, 3 or 4 numbers")
            rows.append([*values, -math.inf][:4] if values else [math.nan] * 4)
        return cls(np.reshape(rows, (-1, 4)), transformation, default)

    def __call__(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """A class past the file's end is like one with a blank line."""
        count = len(self.parameters)
        table = np.vstack([self.parameters, np.full(4, np.nan)])
        rows = table[np.where((classes >= 0) & (classes < count), classes, count)]
        scale, slope, offset, minimum = np.moveaxis(rows, -1, 0)
        x = scores.astype(float)
        if self.transformation != "IDENTITY":
            odds = 1 - x if self.transformation == "INVERSE_LOGISTIC" else 1
            x = np.log(np.maximum(x, _LEAST_SCORE) / np.maximum(odds, _LEAST_SCORE))
        with np.errstate(over="ignore"):
            return np.where(
                scores > minimum, scale / (1 + np.exp(-slope * x - offset)), self.default
            )


@dataclass(frozen=True)
class Head:
    tensor: Tensor
    operator: str | None = None
    position: int = 0  # among that operator's outputs
    labels: Labels = field(default_factory=dict)
    owns_labels: bool = False  # or else they are the model's, and any output may be theirs
    calibration: Calibration | None = None
    threshold: float | None = None  # the lowest score that the metadata recommends

    @property
    def label_count(self) -> int:
        return max(self.labels, default=-1) + 1

    def calibrated(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return self.calibration(scores, classes) if self.calibration else scores


def producer(graph: Graph, index: int) -> tuple[str | None, int]:
    """The operator that computes a tensor's values, and the position among its outputs."""
    for operator in reversed(graph.operators):
        if index in operator.outputs:
            if operator.name not in _KEEP_MEANING or not operator.inputs:
                return operator.name, operator.outputs.index(index)
            index = operator.inputs[0]
    return None, 0


def labels_by_output(
    metadata: Metadata, export: Export | None, warnings: list[str]
) -> tuple[list[Labels], bool]:
    """For each of the first graph's outputs, and whether the metadata says which has which.

    If it does not, all have those of an Ultralytics export, or of a file that is named for labels.
    """
    if export:
        return [export.names] * len(metadata.outputs), False
    if any(output.label_files for output in metadata.outputs):
        return [_labels(metadata, x.label_files, warnings) for x in metadata.outputs], True
    of_inputs = {name for tensor in metadata.inputs for name in tensor.label_files}
    texts = [name for name in metadata.files if name.endswith(".txt") and name not in of_inputs]
    named = tuple(name for name in texts if "label" in name.lower())
    return [_labels(metadata, named, warnings)] * len(metadata.outputs), False


def _labels(metadata: Metadata, names: tuple[str, ...], warnings: list[str]) -> Labels:
    """The first file that can be read. In these a line's number is its class, whatever it says."""
    for name in names:
        try:
            with naming(name):
                found: list[str] = []
                labels = parse_labels(_zipped(metadata, name), found, may_be_indexed=False)
        except (InputError, ModelError) as error:
            warnings.append(f"the model's labels are ignored: {error}")
        else:
            warnings += [f"the model's {name}: {warning}" for warning in found]
            return labels
    return {}


def calibration_of(
    metadata: Metadata, said: TensorMetadata, warnings: list[str]
) -> Calibration | None:
    if not (said.score_transformation and said.calibration_file):
        return None
    try:
        with naming(said.calibration_file):
            data = _zipped(metadata, said.calibration_file)
            return Calibration.parse(data, said.score_transformation, said.default_score)
    except (InputError, ModelError) as error:
        warnings.append(f"the model's score calibration is ignored: {error}")
        return None


def _zipped(metadata: Metadata, name: str) -> bytes:
    if name not in metadata.files:
        raise ModelError("it is not zipped onto the model")
    return metadata.files[name]
