"""Paint a prediction on its picture."""

from __future__ import annotations

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qrt.errors import InputError
from qrt.io.files import writing
from qrt.io.images import FORMATS
from qrt.predict.predictions import Box, Class, Prediction

Colour = tuple[int, int, int]

_MASK_OPACITY = 140
_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes far apart
_MOST_CAPTIONS = 12


def draw(picture: Image.Image, prediction: Prediction) -> Image.Image:
    canvas = picture.copy()
    if prediction.mask is not None:
        overlay = _overlay(prediction.mask).resize(canvas.size, Image.Resampling.NEAREST)
        canvas.paste(overlay, mask=overlay)
    pen = _Pen(canvas)
    for box in reversed(prediction.boxes or []):  # the best box ends on top
        pen.box(box)
    listed = prediction.classes or [found for found in prediction.segments or [] if found.index]
    top = 0.0
    for found in listed[:_MOST_CAPTIONS]:
        top = pen.caption(found, 0, top)
    return canvas


def picture_format(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"cannot write {path}: its name must end in one of {' '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def save_picture(path: Path, picture: Image.Image) -> None:
    picture.info.clear()  # the source's colour profile and transparency no longer apply
    with writing(path) as file:
        picture.save(file, picture_format(path))


def _colour(index: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.3 + index * _GOLDEN_RATIO) % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _overlay(mask: np.ndarray) -> Image.Image:
    """Class 0 is the background, and stays clear."""
    indices, places = np.unique(mask, return_inverse=True)
    palette = [(*_colour(index), _MASK_OPACITY if index else 0) for index in indices.tolist()]
    return Image.fromarray(np.array(palette, np.uint8)[places.reshape(mask.shape)])


class _Pen:
    """Lines and text in proportion to the picture."""

    def __init__(self, canvas: Image.Image) -> None:
        self._size = canvas.size
        self._draw = ImageDraw.Draw(canvas)
        self._line = max(1, round(max(canvas.size) / 300))
        text_size = max(10, round(max(canvas.size) / 40))
        self._font = ImageFont.load_default(text_size)
        self._caption_height = round(1.3 * text_size)

    def box(self, box: Box) -> None:
        corners = np.nan_to_num([[box.left, box.top], [box.right, box.bottom]]).clip(0, 1)
        (left, top), (right, bottom) = np.sort(corners, axis=0) * np.subtract(self._size, 1)
        self._draw.rectangle((left, top, right, bottom), None, _colour(box.index), self._line)
        self.caption(box, left, max(0, top - self._caption_height))

    def caption(self, found: Box | Class, left: float, top: float) -> float:
        """Returns the caption's lower edge."""
        text = f" {found.label or f'class {found.index}'} {found.score:.2f} "
        width = self._font.getlength(text)
        left = max(0, min(left, self._size[0] - width))
        bottom = top + self._caption_height
        self._draw.rectangle((left, top, left + width, bottom), _colour(found.index))
        self._draw.text((left, top), text, "black", self._font)
        return bottom
