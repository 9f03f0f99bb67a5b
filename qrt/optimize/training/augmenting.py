"""Other views of a picture to learn from: its mirror image, and random crops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from qrt.io.inputs import rescaled
from qrt.io.picture_layout import PictureLayout
from qrt.io.samples import Port, Sample

if TYPE_CHECKING:
    from PIL.Image import Image

CROPS = 7  # The frozen layers run once for each view, and what they give is kept.
_LEAST_AREA = 0.6  # of a crop, as a share of the picture


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    crop: bool = False

    def views(self, sample: Sample, ports: Sequence[Port], seed: int) -> Iterator[list[np.ndarray]]:
        """The model's inputs for each view but the plain one. An animation has none."""
        if sample.picture is None or sample.step:
            return
        at = next(iter(sample.pixels))
        layout, size = PictureLayout.of(ports[at].tensor), sample.picture.size
        assert layout
        for picture in self._pictures(sample.picture, np.random.default_rng(seed)):
            # Where the model takes any size, all views need the same.
            is_free = None in (layout.height, layout.width)
            pixels, _ = layout.place(picture.resize(size) if is_free else picture, ports[at].fit)
            yield rescaled(replace(sample, pixels={at: pixels}), ports, {at: ports[at].scale})

    def _pictures(self, picture: Image, rng: np.random.Generator) -> Iterator[Image]:
        from PIL import ImageOps

        for number in range(CROPS if self.crop else int(self.flip)):
            view = _random_crop(picture, rng) if self.crop else picture
            yield ImageOps.mirror(view) if self.flip and number % 2 == 0 else view


def _random_crop(picture: Image, rng: np.random.Generator) -> Image:
    """With the picture's own proportions."""
    side = math.sqrt(rng.uniform(_LEAST_AREA, 1))
    width, height = (math.ceil(side * length) for length in picture.size)
    left, top = rng.integers([picture.width - width + 1, picture.height - height + 1]).tolist()
    return picture.crop((left, top, left + width, top + height))
