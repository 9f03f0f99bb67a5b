"""How a picture lies in a tensor: its axes, its place and its scaling."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import Fit
from qrt.graph import Tensor
from qrt.limits import limits

if TYPE_CHECKING:
    from PIL.Image import Image

CAFFE_MEAN = (103.939, 116.779, 123.68)  # ImageNet's mean blue, green and red

_UNIT_WEIGHT = 1 << 11
_BAND_ROWS = 16  # so that the arrays in between stay in cache
_LETTERBOX_GREY = 114  # what YOLO models are trained with

Region = tuple[float, float, float, float]  # left, top, right and bottom, in pixels
Resize = Callable[["Image", tuple[int, int], Region], np.ndarray]


def resized(picture: Image, size: tuple[int, int], region: Region) -> np.ndarray:
    """That part of the picture, as uint8[height, width, channels]."""
    from PIL import Image

    return np.atleast_3d(np.asarray(picture.resize(size, Image.Resampling.BILINEAR, region)))


@dataclass(frozen=True)
class Placement:
    """Where a picture lies in the model's input. A cropped one reaches past its edges."""

    picture: tuple[int, int]  # its own width and height
    left: float = 0  # these four are fractions of the input's width and height
    top: float = 0
    width: float = 1
    height: float = 1

    def to_picture(self, points: np.ndarray) -> np.ndarray:
        """[..., (x, y)] from fractions of the input to fractions of the picture."""
        return (points - np.array([self.left, self.top])) / np.array([self.width, self.height])

    def to_input(self, points: np.ndarray) -> np.ndarray:
        return points * np.array([self.width, self.height]) + np.array([self.left, self.top])


@dataclass(frozen=True)
class PictureLayout:
    """How a tensor holds a picture. A height or width of None follows the picture."""

    height: int | None
    width: int | None
    channels: int
    channels_first: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> PictureLayout | None:
        """None if the tensor cannot hold one picture."""
        signature = tensor.shape_signature or tensor.shape
        # A free dimension is stored as 1, unless the file suggests a size.
        sizes = [None if (n, free) == (1, -1) else n for n, free in zip(tensor.shape, signature)]
        if tensor.dtype.kind not in "fiu" or 0 in sizes:
            return None
        match sizes:
            case [1 | None, height, width, 1 | 3 as channels]:
                return cls(height, width, channels)
            case [1 | None, 1 | 3 as channels, height, width]:
                return cls(height, width, channels, channels_first=True)
            case [height, width, 1 | 3 as channels] if height != 1:
                return cls(height, width, channels)
            case [3, height, width]:
                return cls(height, width, 3, channels_first=True)
            case [1 | None, int(height), int(width)] if min(height, width) > 1:
                return cls(height, width, 1)
            case [1 | None, int(size)] if size > 1 and math.isqrt(size) ** 2 == size:
                return cls(math.isqrt(size), math.isqrt(size), 1)
        return None

    def place(
        self, picture: Image, fit: Fit, resize: Resize = resized
    ) -> tuple[np.ndarray, Placement]:
        """The picture at this size, as uint8[height, width, channels]."""
        size = self.width or picture.width, self.height or picture.height
        limits.check("image_pixels", math.prod(size), "the model's picture")
        if self.channels == 1:
            picture = picture.convert("L")
        if fit == "letterbox":
            return _letterboxed(np.atleast_3d(np.asarray(picture)), size)
        width, height = own = picture.size
        if fit == "stretch":
            return resize(picture, size, (0, 0, *own)), Placement(own)
        aspect = size[0] / size[1]
        kept = min(width, height * aspect), min(height, width / aspect)
        left, top = (width - kept[0]) / 2, (height - kept[1]) / 2
        fractions = -left / kept[0], -top / kept[1], width / kept[0], height / kept[1]
        region = left, top, width - left, height - top
        return resize(picture, size, region), Placement(own, *fractions)

    def arrange(self, pixels: np.ndarray, tensor: Tensor) -> np.ndarray:
        """From [height, width, channels] to the tensor's axes."""
        if None not in (self.height, self.width):
            shape = tensor.shape
        else:
            order = (2, 0, 1) if self.channels_first else (0, 1, 2)
            shape = (1,) * (len(tensor.shape) - 3) + tuple(pixels.shape[axis] for axis in order)
        return (np.moveaxis(pixels, 2, 0) if self.channels_first else pixels).reshape(shape)


def _letterboxed(pixels: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, Placement]:
    """Whole and centred between grey bars."""
    own = pixels.shape[1], pixels.shape[0]
    scale = min(size[0] / own[0], size[1] / own[1])
    width, height = (max(1, round(side * scale)) for side in own)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    placed = np.full((size[1], size[0], pixels.shape[2]), _LETTERBOX_GREY, np.uint8)
    placed[top : top + height, left : left + width] = _interpolated(pixels, width, height)
    fractions = np.divide((left, top, width, height), size * 2).tolist()
    return placed, Placement(own, *fractions)


def _interpolated(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Bilinear in OpenCV's fixed point, which YOLO is trained through. Pillow smooths first and
    rounds otherwise, and a quantized model shows even that in its scores."""
    if pixels.shape[:2] == (height, width):
        return pixels
    channels = pixels.shape[2]
    # NumPy is slow along an axis of 3, so each row is flat, and the taps are those of its values.
    flat = pixels.reshape(len(pixels), -1)
    columns = [
        ((at[:, None] * channels + np.arange(channels)).ravel(), weights.repeat(channels))
        for at, weights in _taps(pixels.shape[1], width)
    ]
    row_taps, result = _taps(len(pixels), height), np.empty((height, width * channels), np.uint8)
    for top in range(0, height, _BAND_ROWS):
        band, total = slice(top, top + _BAND_ROWS), 2  # which rounds
        for rows, row_weights in row_taps:
            lines = flat[rows[band]]
            left, right = (lines.take(at, axis=1) * weights for at, weights in columns)
            total += (row_weights[band, None] * ((left + right) >> 4)) >> 16
        result[band] = total >> 2  # 4 + 16 + 2 bits undo the two weights
    return result.reshape(height, width, channels)


def _taps(source: int, target: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each target pixel's two neighbours in the source, and their weights."""
    places = ((np.arange(target) + 0.5) * (source / target) - 0.5).astype(np.float32)
    before = np.floor(places).astype(np.int32)
    weights = np.rint((places - before) * _UNIT_WEIGHT).astype(np.int32)
    last = source - 1
    return [(before.clip(0, last), _UNIT_WEIGHT - weights), ((before + 1).clip(0, last), weights)]


@dataclass(frozen=True)
class Normalization:
    """real = (pixel - mean) / std, for pixels from 0 to 255: one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    origin: str = field(default="", compare=False)
    is_stated: bool = field(default=False, compare=False)  # or proven, and so not only inferred

    @cached_property
    def is_bgr(self) -> bool:
        """Caffe's models take blue first. Their means show that, where no metadata could."""
        return len(self.mean) == 3 and bool(np.allclose(self.mean, CAFFE_MEAN, rtol=0, atol=1.5))

    @property
    def ends(self) -> np.ndarray:
        """[(black, white), channels]"""
        return self(np.array([[0], [255]]).repeat(max(len(self.mean), len(self.std)), axis=1))

    @property
    def span(self) -> tuple[float, float]:
        """The least value and the greatest."""
        return float(self.ends.min()), float(self.ends.max())

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        channels = pixels.shape[-1]
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise InputError(f"{self} does not fit pictures of {channels} channels")
        if 0 in self.std or not np.isfinite([*self.mean, *self.std]).all():
            raise InputError(f"{self} has no finite result")
        if self.is_bgr:
            pixels = pixels[..., ::-1]
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    @cached_property
    def formula(self) -> str:
        mean, std = (",".join(f"{x:g}" for x in values) for values in (self.mean, self.std))
        return f"({'BGR ' * self.is_bgr}pixel - {mean}) / {std}"

    def __str__(self) -> str:
        return f"{self.formula} from {self.origin}"
