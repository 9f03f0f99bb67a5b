"""What a model's outputs mean: classes, boxes, poses, a mask, or just numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError
from qrt.graph import Shape, Tensor
from qrt.runtime.values import Outputs, to_real

if TYPE_CHECKING:
    from PIL.Image import Image

    from qrt.predict.masks import Mask

Labels = Mapping[int, str]
ClassNames = tuple[str | None, ...]  # for each of a model's classes, its label if it has one

_SHOWN_VALUES = 8


@dataclass(frozen=True)
class Class:
    """The score of a class in a mask is its share of the pixels."""

    index: int
    label: str | None
    score: float


@dataclass(frozen=True)
class Value:
    """A quantity that a regressor predicts."""

    index: int
    label: str | None
    value: float


@dataclass(frozen=True)
class Ranking:
    """The top classes of one output."""

    output: str
    classes: list[Class]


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
    pixels: tuple[float, ...] | None = None  # the same four edges, if a picture was given


@dataclass(frozen=True)
class Keypoint:
    """At fractions of the picture's width and height."""

    index: int
    label: str | None
    score: float
    x: float
    y: float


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
    rankings: list[Ranking] | None = None  # if several outputs have labels of their own
    boxes: list[Box] | None = None
    poses: list[list[Keypoint]] | None = None  # in the order of the boxes, if there are any
    masks: list[Mask] | None = field(default=None, compare=False)  # in the order of the boxes
    segments: list[Class] | None = None
    mask: np.ndarray | None = field(default=None, repr=False, compare=False)  # each pixel's class
    values: list[Value] | None = None
    class_names: ClassNames | None = field(default=None, repr=False)  # if a detector shows them

    # The rest is about the run, and is added after decoding.
    step: int | None = None  # the number of the frame or window
    start: float | None = None  # in seconds
    end: float | None = None
    outputs: Outputs | None = field(default=None, compare=False)
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)  # how inputs were read
    warnings: tuple[str, ...] = ()
    picture: Image | None = field(default=None, repr=False, compare=False)  # upright, full size
    threshold: float = field(default=0.0, repr=False)  # the least score of a box or a keypoint

    def draw(self) -> Image:
        """A copy of the picture, with the boxes, keypoints, mask or top classes painted on it."""
        from qrt.predict.drawing import draw

        if self.picture is None:
            raise InputError("drawing needs a picture among the inputs")
        if (self.classes, self.boxes, self.poses, self.segments) == (None,) * 4:
            raise InputError(
                "there is nothing to draw: the outputs are no classes, boxes, pose or mask"
            )
        return draw(self.picture, self, self.threshold)


def name_of(found: Class | Box) -> str:
    return found.label or f"class {found.index}"


def summarize(tensor: Tensor, stored: np.ndarray, *, all_values: bool) -> Summary:
    real = to_real(stored, tensor)
    low = high = mean = None
    if real.size and real.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            low, high, mean = float(real.min()), float(real.max()), real.mean(dtype=float).item()
    values = real if all_values else real.flat[:_SHOWN_VALUES]
    return Summary(tensor.name, tensor.type, real.shape, low, high, mean, values)
