"""Paint a prediction on its picture."""

from __future__ import annotations

import colorsys
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qrt.errors import InputError
from qrt.io.picture_files import WRITTEN_FORMATS as FORMATS
from qrt.predict.predictions import Box, Class, Keypoint, Prediction, name_of
from qrt.writing import writing

Colour = tuple[int, int, int]

_MASK_OPACITY = 140
_GOLDEN_RATIO = 0.618  # as a step in hue, it keeps neighbouring classes far apart
_MOST_CAPTIONS = 12
_SIDES = {"left": (255, 140, 0), "right": (0, 200, 255)}
_WHITE = (255, 255, 255)
_LIMBS = [("nose", "eye", "ear"), ("wrist", "elbow", "shoulder", "hip", "knee", "ankle")]
_BONES = [
    *((f"left {part}", f"right {part}") for part in ("shoulder", "hip")),
    *(
        pair
        for side in _SIDES
        for limb in _LIMBS
        for pair in pairwise(part if part == "nose" else f"{side} {part}" for part in limb)
    ),
]


def draw(picture: Image.Image, prediction: Prediction, threshold: float) -> Image.Image:
    """Keypoints that score less than `threshold` are left out."""
    canvas = picture.copy()
    if prediction.mask is not None:
        overlay = _overlay(prediction.mask).resize(canvas.size, Image.Resampling.NEAREST)
        canvas.paste(overlay, mask=overlay)
    for box, mask in reversed(list(zip(prediction.boxes or [], prediction.masks or []))):
        corner, patch = mask.patch()
        if patch.size:
            canvas.paste(
                _colour(box.index), corner, Image.fromarray(patch * np.uint8(_MASK_OPACITY))
            )
    pen = _Pen(canvas)
    for pose in prediction.poses or []:
        pen.pose([point for point in pose if point.score >= threshold])
    for box in reversed(prediction.boxes or []):  # the best box ends on top
        pen.box(box)
    listed = prediction.classes or [found for found in prediction.segments or [] if found.index]
    top = 0.0
    for found in listed[:_MOST_CAPTIONS]:
        top = pen.caption(found, 0, top)
    return canvas


def save_picture(path: Path, picture: Image.Image) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"cannot write {path}: its name must end in one of {' '.join(FORMATS)}")
    picture.info.clear()  # the source's colour profile and transparency no longer apply
    with writing(path) as file:
        picture.save(file, FORMATS[path.suffix.lower()])


def _colour(index: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.3 + index * _GOLDEN_RATIO) % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _side_colour(keypoint: str) -> Colour:
    return _SIDES.get(keypoint.partition(" ")[0], _WHITE)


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

    def pose(self, points: list[Keypoint]) -> None:
        """The body's left side is orange, and its right side blue."""
        places = np.nan_to_num([(point.x, point.y) for point in points]).reshape(-1, 2)
        pixels = (places.clip(0, 1) * np.subtract(self._size, 1)).tolist()
        named = {point.label: place for point, place in zip(points, pixels)}
        for start, end in _BONES:
            if start in named and end in named:
                is_across = start.startswith("left") and end.startswith("right")
                colour = _WHITE if is_across else _side_colour(end)
                self._draw.line((*named[start], *named[end]), colour, self._line)
        radius = 1.5 * self._line + 1
        for point, (x, y) in zip(points, pixels):
            circle = x - radius, y - radius, x + radius, y + radius
            self._draw.ellipse(circle, _side_colour(point.label or ""), "black")

    def caption(self, found: Box | Class, left: float, top: float) -> float:
        """Returns the caption's lower edge."""
        text = f" {name_of(found)} {found.score:.2f} "
        width = self._font.getlength(text)
        left = max(0, min(left, self._size[0] - width))
        bottom = top + self._caption_height
        self._draw.rectangle((left, top, left + width, bottom), _colour(found.index))
        self._draw.text((left, top), text, "black", self._font)
        return bottom
