"""Pictures with their objects, and where those lie in a picture as a viewer shows it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from qrt.errors import InputError
from qrt.io.files import File
from qrt.io.picture_files import orientation_of
from qrt.io.splits import Split

Size = tuple[float, float]  # a width and a height

# Of EXIF's orientations that swap the axes: whether x and y are then mirrored.
_MIRRORS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
_SLACK = 0.02  # of a side: sizes are rounded, and boxes are drawn a little over the edge


class Annotation(NamedTuple):
    category: int
    left: float
    top: float
    width: float
    height: float
    area: float | None = None  # of the object itself, if that is known
    is_crowd: bool = False


@dataclass(frozen=True, eq=False)
class Picture:
    path: Path
    objects: Sequence[Annotation]  # in pixels
    size: Size | None = None  # at which it was annotated, if the data says
    in_fractions: bool = False  # of the picture, and not pixels

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self) -> list[tuple[int, File]]:
        return [(0, File(self.path))]


@dataclass(frozen=True, eq=False)
class DetectionData:
    pictures: Sequence[Picture]
    names: Mapping[int, str | None]  # of every category that the data declares
    counts_from_zero: bool = False  # as a model's classes do, where COCO's ids are arbitrary
    files: Sequence[Path] = ()  # beside the pictures
    notes: list[str] = field(default_factory=list)

    @cached_property
    def used(self) -> list[int]:
        """The categories that have objects, sorted."""
        return sorted({one.category for picture in self.pictures for one in picture.objects})

    def name_of(self, category: int) -> str:
        return self.names.get(category) or str(category)


Readers = dict[Split | None, Callable[[], DetectionData]]  # without splits, the one key is None


def plain_name(name: str) -> str:
    """Tools spell one class as "Potted plant", "potted_plant" and "pottedplant"."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())


def as_shown(
    sizes: Mapping[Picture, Size],
) -> tuple[dict[Picture, Picture], dict[Picture, InputError]]:
    """Each picture upright, with a size and its objects in pixels, or else why that cannot be.

    `sizes` are those that a viewer shows. Data that states a turned photo's size as it is stored
    has its boxes so too, unless some of them fit only the upright photo.
    """
    are_upright = any(
        _is_sideways(x, size) and x.size and not _fits(x, x.size) and _fits(x, x.size[::-1])
        for x, size in sizes.items()
    )
    shown, errors = {}, {}
    for picture, size in sizes.items():
        try:
            shown[picture] = _as_shown(picture, size, are_upright)
        except InputError as error:
            errors[picture] = error
    return shown, errors


def _as_shown(picture: Picture, size: Size, are_upright: bool) -> Picture:
    if picture.in_fractions:
        x, y = size
        objects = [
            Annotation(one.category, one.left * x, one.top * y, one.width * x, one.height * y)
            for one in picture.objects
        ]
        return Picture(picture.path, objects, size)
    if picture.size is None or _are_alike(picture.size, size):
        return replace(picture, size=picture.size or size)
    mirrors = _MIRRORS.get(orientation_of(picture.path.read_bytes()))
    if not (mirrors and _is_sideways(picture, size)):
        raise InputError(
            f"it is {size[0]}x{size[1]}, but was annotated at {picture.size[0]:g}x"
            f"{picture.size[1]:g}: use the pictures that were annotated"
        )
    upright = picture.size[::-1]
    turned = [_turned(one, upright, *mirrors) for one in picture.objects]
    return Picture(picture.path, picture.objects if are_upright else turned, upright)


def _turned(one: Annotation, upright: Size, mirror_x: bool, mirror_y: bool) -> Annotation:
    left = upright[0] - one.top - one.height if mirror_x else one.top
    top = upright[1] - one.left - one.width if mirror_y else one.left
    return one._replace(left=left, top=top, width=one.height, height=one.width)


def _are_alike(a: Size, b: Size) -> bool:
    """In their proportions, since the pictures may have been made smaller."""
    return abs(a[0] * b[1] / (a[1] * b[0]) - 1) <= _SLACK


def _is_sideways(picture: Picture, size: Size) -> bool:
    stated = picture.size
    return stated is not None and _are_alike(stated[::-1], size) and not _are_alike(stated, size)


def _fits(picture: Picture, size: Size) -> bool:
    right, bottom = (side * (1 + _SLACK) for side in size)
    return all(x.left + x.width <= right and x.top + x.height <= bottom for x in picture.objects)
