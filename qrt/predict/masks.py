"""The pixels of one object that a segmenter has found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.io.picture_layout import Placement

if TYPE_CHECKING:
    from PIL.Image import Image

_DIVISIONS = 1, 2, 4  # of a prototype's cell, which is 4 of the input's pixels wide
_DIGIT_BITS = 5  # of a count, in each character of COCO's run-length text
_FIRST_CHARACTER = ord("0")


@dataclass(frozen=True, eq=False)
class Mask:
    """`numpy.asarray(mask)` is bool[height, width], of the picture.

    It is computed when it is asked for, since there may be hundreds, each as large as a photo.
    """

    prototypes: np.ndarray = field(repr=False)  # [height, width, channels], over the model's input
    coefficients: np.ndarray = field(repr=False)  # one for each channel
    corners: np.ndarray = field(repr=False)  # of the object's box, in fractions of the picture
    placement: Placement = field(repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        (left, top), patch = self.patch()
        whole = np.zeros(self.placement.picture[::-1], dtype or bool)
        whole[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
        return whole

    def patch(self) -> tuple[tuple[int, int], np.ndarray]:
        """The box's left and top in pixels, and which of its pixels are the object's."""
        from PIL import Image

        place = self.placement
        edges = np.ceil(np.nan_to_num(self.corners) * place.picture).astype(int)
        (left, top), (right, bottom) = edges.tolist()
        if right <= left or bottom <= top:
            return (0, 0), np.zeros((0, 0), bool)
        logits, start, end = self._logits()
        extent = (place.to_input(edges / place.picture) - start) / (end - start) * logits.size
        # What the model did not see of a cropped picture becomes 0, which is no object.
        enlarged = logits.transform(
            (right - left, bottom - top),
            Image.Transform.EXTENT,
            extent.ravel().tolist(),
            Image.Resampling.BILINEAR,
        )
        return (left, top), np.asarray(enlarged) > 0

    def _logits(self) -> tuple[Image, np.ndarray, np.ndarray]:
        """Without a letterbox's bars, which would eat into an object at the edge, and the corners
        of what is left, in fractions of the input.

        Where a bar ends inside a cell, the cells are first divided, as Ultralytics divides them.
        """
        from PIL import Image

        seen = self.placement.to_input(np.array([[0, 0], [1, 1]])).clip(0, 1)
        cells = (seen * self.prototypes.shape[1::-1]).round(3)
        parts = next((n for n in _DIVISIONS if not (cells * n % 1).any()), _DIVISIONS[-1])
        size = np.ceil((cells[1] - cells[0]) * parts).astype(int).tolist()
        whole = Image.fromarray(np.asarray(self.prototypes @ self.coefficients, np.float32))
        logits = whole.resize(size, Image.Resampling.BILINEAR, cells.ravel().tolist())
        return logits, seen[0], seen[1]

    def record(self) -> dict[str, Any]:
        """In COCO's run-length encoding, which goes down the columns and starts outside."""
        (width, height), ((left, top), patch) = self.placement.picture, self.patch()
        columns, rows = np.nonzero(np.diff(patch.T, prepend=False, append=False))
        # A run that ends at the bottom goes on if another starts at the top of the next column.
        changes, uses = np.unique((left + columns) * height + top + rows, return_counts=True)
        changes = changes[(uses == 1) & (changes < width * height)]
        counts = np.diff(changes, prepend=0, append=width * height)
        return {"size": [height, width], "counts": _as_text(counts), "area": int(patch.sum())}


def _as_text(counts: np.ndarray) -> str:
    """From the fourth on, a count is given as its difference from the last one of its kind.

    Each is written in two's complement, lowest digit first. A sixth bit says that more follow.
    """
    differences = np.concatenate([counts[:3], counts[3:] - counts[1:-2]])
    base, characters = 1 << _DIGIT_BITS, []
    for value in differences.tolist():
        digits = math.ceil((max(value, ~value).bit_length() + 1) / _DIGIT_BITS)
        for at in range(digits):
            digit = (value >> (at * _DIGIT_BITS)) % base
            characters.append(chr(_FIRST_CHARACTER + digit + base * (at < digits - 1)))
    return "".join(characters)
