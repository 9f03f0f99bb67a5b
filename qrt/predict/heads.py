"""A model's outputs, each with what gives it meaning: its operator, labels and calibration."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qrt.errors import InputError, ModelError, naming
from qrt.format.metadata import LearningTask, Metadata, TensorMetadata
from qrt.format.ultralytics import Export, is_export_file
from qrt.graph import Graph, Operator, Tensor
from qrt.io.labels import class_count, embedded_labels, fit_labels, readings_of
from qrt.predict.predictions import Labels

# What converters put around a model's ends. These are no traits: a warm run loads no registration.
RESHAPES, CONVERSIONS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), ("QUANTIZE", "DEQUANTIZE")
KEEP_MEANING = (*RESHAPES, *CONVERSIONS, "CAST")
_GIVE_LOGITS = ("FULLY_CONNECTED", "CONV_2D", "BATCH_MATMUL", "ADD")
SSD_OPERATOR = "TFLite_Detection_PostProcess"
_BOX_VALUES = 4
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

    def require_classes(self, count: int) -> None:
        if len(self.parameters) > count:
            raise ModelError(
                f"the model has {count} classes, but its score calibration has "
                f"{len(self.parameters)}: give --decoder none for its outputs as they are"
            )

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
class UnreadableCalibration:
    """Only what needs the scores is refused."""

    reason: str

    def __call__(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        raise ModelError(
            f"the model's score calibration cannot be read ({self.reason}): "
            "export the model again, or give --decoder none for its outputs as they are"
        )


@dataclass(frozen=True)
class Head:
    tensor: Tensor
    operator: str | None = None
    position: int = 0  # among that operator's outputs
    class_count: int | None = None  # if the graph shows it, and the output's shape need not
    labels: Labels = field(default_factory=dict)
    owns_labels: bool = False  # or else they are the model's, and any output may be theirs
    calibration: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    threshold: float | None = None  # the lowest score that the metadata recommends
    task: LearningTask | None = None  # if the metadata states it

    @property
    def label_count(self) -> int:
        return class_count(self.labels)

    @property
    def gives_logits(self) -> bool:
        return self.operator in _GIVE_LOGITS

    def has_labels_for(self, count: int) -> bool:
        return any(class_count(reading) == count for reading in readings_of(self.labels))

    def binary_labels(self) -> Labels:
        """For one score, which stands for class 1. A lone label is that class's."""
        return {1: self.labels[0]} if self.labels.keys() == {0} else fit_labels(self.labels, 2)

    def calibrated(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return self.calibration(scores, classes) if self.calibration else scores


def producer(graph: Graph, index: int) -> tuple[str | None, int, int | None]:
    """The operator that computes a tensor's values, the position among its outputs, and the number
    of classes that it chooses from."""
    operator, index = _source(graph, index)
    if operator is None:
        return None, 0, None
    return operator.name, operator.outputs.index(index), _class_count(graph, operator)


def _source(graph: Graph, index: int) -> tuple[Operator | None, int]:
    for operator in reversed(graph.operators):
        if index in operator.outputs:
            if operator.name not in KEEP_MEANING or not operator.inputs:
                return operator, index
            index = operator.inputs[0]
    return None, index


def _class_count(graph: Graph, operator: Operator) -> int | None:
    if operator.name == SSD_OPERATOR:
        return operator.options.get("num_classes")
    if operator.name == "ARG_MAX":
        scores, axis = (graph.tensors[at] for at in operator.inputs)
        rank = len(scores.shape)
        at = rank if axis.data is None else axis.data.item()
        return scores.shape[at] if -rank <= at < rank else None
    if operator.name == "CONCATENATION" and (count := _sigmoids_after_a_box(graph, operator)):
        return count
    if operator.name in ("TRANSPOSE", "CONCATENATION"):  # which leave such a head at the start
        inner, _ = _source(graph, operator.inputs[0])
        is_head = inner is not None and inner.name in ("TRANSPOSE", "CONCATENATION")
        return _class_count(graph, inner) if inner and is_head else None
    return None


def _sigmoids_after_a_box(graph: Graph, join: Operator) -> int | None:
    """A YOLO head joins four values of a box, a sigmoid for each class, and perhaps more."""
    axis, start = join.options.get("axis", 0), 0
    parts = [(graph.tensors[at].shape, _source(graph, at)[0]) for at in join.inputs]
    sigmoids = [source for _, source in parts if source and source.name == "LOGISTIC"]
    for shape, source in parts:
        if len(shape) != 3 or len(sigmoids) != 1:
            return None
        if source is sigmoids[0]:
            return shape[axis] if start == _BOX_VALUES else None
        start += shape[axis]
    return None


def labels_by_output(
    metadata: Metadata, export: Export | None, warnings: list[str]
) -> tuple[list[Labels], bool]:
    """For each of the first graph's outputs, and whether the metadata says which has which.

    If it does not, all have those of an Ultralytics export, or of a file that is named for labels.
    """
    listed = {name for output in metadata.outputs for name in output.label_files}
    if listed and not any(map(is_export_file, listed)):
        return [_labels(metadata, x.label_files, warnings) for x in metadata.outputs], True
    if export:
        return [export.names] * len(metadata.outputs), False
    of_inputs = {name for tensor in metadata.inputs for name in tensor.label_files}
    texts = [name for name in metadata.files if name.endswith(".txt") and name not in of_inputs]
    named = tuple(name for name in texts if "label" in name.lower())
    return [_labels(metadata, named, warnings)] * len(metadata.outputs), False


def _labels(metadata: Metadata, names: tuple[str, ...], warnings: list[str]) -> Labels:
    """The first file that can be read. In these a line's number is its class, whatever it says."""
    for name in names:
        try:
            with naming(name):
                return embedded_labels(name, _zipped(metadata, name))
        except (InputError, ModelError) as error:
            warnings.append(
                f"the model's classes have no names, unless --labels gives them: {error}"
            )
    return {}


def calibration_of(
    metadata: Metadata, said: TensorMetadata
) -> Calibration | UnreadableCalibration | None:
    if not (said.score_transformation and said.calibration_file):
        return None
    try:
        with naming(said.calibration_file):
            data = _zipped(metadata, said.calibration_file)
            return Calibration.parse(data, said.score_transformation, said.default_score)
    except (InputError, ModelError) as error:
        return UnreadableCalibration(str(error))


def _zipped(metadata: Metadata, name: str) -> bytes:
    if name not in metadata.files:
        raise ModelError("it is not zipped onto the model")
    return metadata.files[name]
