"""What a model's outputs mean: classes, boxes, a mask, or just numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qrt.graph import Graph, Shape, Tensor
from qrt.runtime.values import to_real

Labels = Mapping[int, str]

_DETECTOR = "TFLite_Detection_PostProcess"
_SCORERS = ("SOFTMAX", "LOG_SOFTMAX")
_KEEP_MEANING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "CAST")
_SHOWN_VALUES = 8


@dataclass(frozen=True)
class Class:
    """The score of a class in a mask is its share of the pixels."""

    index: int
    label: str | None
    score: float


@dataclass(frozen=True)
class Box:
    """Edges are fractions of the picture's width and height."""

    index: int
    label: str | None
    score: float
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Summary:
    """Of real values. The statistics are None for what has no order, or no values."""

    name: str
    type: str
    shape: Shape
    min: float | None
    max: float | None
    mean: float | None
    values: np.ndarray  # the first few, flattened, unless all were asked for


@dataclass
class Prediction:
    """For one sample of a batch. What the model does not predict is None."""

    classes: list[Class] | None = None
    boxes: list[Box] | None = None
    segments: list[Class] | None = None
    mask: np.ndarray | None = field(default=None, repr=False)  # each pixel's class


@dataclass(frozen=True)
class Head:
    """An output, with the operator that gives it its meaning."""

    tensor: Tensor
    operator: str | None
    position: int  # among that operator's outputs

    @classmethod
    def of(cls, graph: Graph, index: int, tensor: Tensor) -> Head:
        for operator in reversed(graph.operators):
            if index in operator.outputs:
                if operator.name not in _KEEP_MEANING or not operator.inputs:
                    return cls(tensor, operator.name, operator.outputs.index(index))
                index = operator.inputs[0]
        return cls(tensor, None, 0)


def summarize(tensor: Tensor, stored: np.ndarray, *, all_values: bool) -> Summary:
    real = to_real(stored, tensor)
    low = high = mean = None
    if real.size and real.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            low, high, mean = float(real.min()), float(real.max()), real.mean(dtype=float).item()
    values = real if all_values else real.flat[:_SHOWN_VALUES]
    return Summary(tensor.name, tensor.type, real.shape, low, high, mean, values)


@dataclass(frozen=True)
class Predictor:
    heads: Sequence[Head]
    labels: Labels
    top: int
    threshold: float

    def __call__(
        self, outputs: Sequence[np.ndarray], picture: tuple[int, int] | None
    ) -> tuple[list[Prediction], list[str]]:
        """A Prediction for each sample, and warnings. `picture` is the model's picture size."""
        pairs = [(head, to_real(array, head.tensor)) for head, array in zip(self.heads, outputs)]
        detected = {head.position: real for head, real in pairs if head.operator == _DETECTOR}
        if detected.keys() >= {0, 1, 2, 3}:
            parts = (detected[position] for position in range(4))
            return [Prediction(boxes=self._boxes(*sample)) for sample in zip(*parts)], []
        pairs = [(head, real) for head, real in pairs if real.size and real.dtype.kind in "iuf"]
        for head, real in pairs:
            if picture and (masks := self._masks(head, real, picture)) is not None:
                return [Prediction(segments=self._segments(m), mask=m) for m in masks], []
        # Of several outputs, prefer one that fits the labels, then one that holds probabilities.
        rows = [(head, scores) for head, real in pairs if (scores := _as_rows(real)) is not None]
        chosen = (
            [scores for _, scores in rows if scores.shape[1] == self._label_count]
            or [scores for head, scores in rows if head.operator in _SCORERS]
            or [scores for _, scores in rows if len(outputs) == 1 and (picture or self.labels)]
        )
        if not chosen:
            return [], []
        count, warnings = chosen[0].shape[1], []
        if self.labels and count != self._label_count:
            warnings.append(
                f"the model has {count} classes but the labels cover {self._label_count}, "
                "so names may be shifted or wrong"
            )
        return [Prediction(classes=self._classes(row, self.top)) for row in chosen[0]], warnings

    @property
    def _label_count(self) -> int:
        return max(self.labels, default=-1) + 1

    def _classes(self, scores: np.ndarray, count: int) -> list[Class]:
        best = np.argsort(-scores.astype(float), kind="stable")[:count].tolist()
        return [Class(index, self.labels.get(index), float(scores[index])) for index in best]

    def _boxes(
        self, edges: np.ndarray, classes: np.ndarray, scores: np.ndarray, count: np.ndarray
    ) -> list[Box]:
        found = zip(edges.reshape(-1, 4).tolist(), classes.ravel().tolist(), scores.flat)
        return [
            Box(int(index), self.labels.get(int(index)), float(score), left, top, right, bottom)
            for at, ((top, left, bottom, right), index, score) in enumerate(found)
            if at < count.sum() and score >= self.threshold
        ]

    def _masks(self, head: Head, real: np.ndarray, picture: tuple[int, int]) -> np.ndarray | None:
        """Classes as [batch, height, width], if the output has a class or scores for each pixel."""
        if head.operator == "ARG_MAX":
            masks = real[..., 0] if real.shape[3:] == (1,) else real
            return masks.astype(int) if masks.ndim == 3 and min(masks.shape[1:]) > 1 else None
        if real.ndim != 4 or picture not in (real.shape[1:3], real.shape[2:]):
            return None
        scores = real if real.shape[1:3] == picture else np.moveaxis(real, 1, -1)
        classes = scores.shape[-1]
        # One channel or three may as well be a picture, unless something says otherwise.
        if classes in (1, 3) and not self.labels and head.operator not in (*_SCORERS, "LOGISTIC"):
            return None
        return scores.argmax(-1) if classes > 1 else (scores[..., 0] >= 0.5).astype(int)

    def _segments(self, mask: np.ndarray) -> list[Class]:
        indices, counts = np.unique(mask, return_counts=True)
        by_area = sorted(zip(indices.tolist(), counts.tolist()), key=lambda pair: -pair[1])
        return [Class(index, self.labels.get(index), n / mask.size) for index, n in by_area]


def _as_rows(real: np.ndarray) -> np.ndarray | None:
    """[batch, classes], if the output has one vector for each sample."""
    rows = np.atleast_2d(real)
    rows = rows.reshape(len(rows), -1)
    return rows if rows.shape[1] > 1 and rows.shape[1] in real.shape[-3:] else None
