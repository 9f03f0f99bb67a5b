"""A picture to the values that an input takes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError, OptionError
from qrt.format.metadata import Fit, Preprocessing
from qrt.io.files import Frame
from qrt.io.picture_files import from_array
from qrt.io.picture_layout import Resize, resized
from qrt.io.pixel_table import restates_range
from qrt.io.samples import Port, Sample

if TYPE_CHECKING:
    from PIL.Image import Image

_VERBS: dict[Fit, str] = {"stretch": "", "letterbox": " letterboxed", "crop": " cropped"}
_NOTED_SCALE = re.compile(r"\d+x\d+ picture[^;]*; (.+?)(?: from |, by )")
_NOTED_VERB = re.compile(r"\d+x\d+ picture( \w+|) to \d")
_UNSCALED = "pixels as they are", "pixel - 128"  # in stored results, for an 8-bit input


def from_picture(source: Image | Frame, port: Port, position: int, sample: Sample) -> np.ndarray:
    tensor, layout = port.tensor, port.layout
    if layout is None:
        raise InputError(f"input {tensor.name!r} takes {tensor}, which is not a picture's shape")
    if port.damage and not port.scale.is_stated:
        raise OptionError(f"{port.damage}. It may state the pixel scale: give that as --pixels")
    picture = from_array(source.pixels) if isinstance(source, Frame) else source
    resize: Resize = resized
    if isinstance(source, Frame) and source.is_rgb and layout.channels == 3 and port.resizer:
        resize = partial(port.resizer, source.pixels)
    pixels, placement = layout.place(picture, port.fit, resize)
    is_later_frame = position in sample.pixels
    sample.pixels = sample.pixels | {position: pixels}  # earlier steps keep their own
    if position == next(iter(sample.pixels)):
        sample.picture, sample.placement = picture, placement
    if not is_later_frame:
        _note(picture, pixels, port, position, sample)
    return port.pixel_table(pixels)


def _note(picture: Image, pixels: np.ndarray, port: Port, position: int, sample: Sample) -> None:
    sample.preprocessing[position] = Preprocessing(port.scale.mean, port.scale.std, port.fit)
    height, width, channels = pixels.shape
    rule = f"{port.scale}, the likeliest of {len(port.scales)}" if port.rivals else port.scale
    sample.assumptions.append(f"pictures are scaled as: {rule}")
    sample.notes.append(
        f"{picture.width}x{picture.height} picture{_VERBS[port.fit]} to {width}x{height} "
        f"{'grey' if channels == 1 else 'RGB'}; {rule}"
    )


def noted_scales(notes: Iterable[str]) -> set[str]:
    """The formulas in the notes of a stored result."""
    return {match[1] for match in map(_NOTED_SCALE.match, notes) if match}


def noted_fits(notes: Iterable[str]) -> set[Fit]:
    verbs = {match[1] for match in map(_NOTED_VERB.match, notes) if match}
    return {fit for fit, verb in _VERBS.items() if verb in verbs}


def formulas_of(port: Port) -> set[str]:
    """The ways in which a note may give this input's scale."""
    is_plain = port.tensor.dtype.kind != "f" and port.tensor.quantization is None
    keeps_pixels = is_plain or restates_range(port.scale, port.tensor)
    return {port.scale.formula, *(_UNSCALED if keeps_pixels else ())}
