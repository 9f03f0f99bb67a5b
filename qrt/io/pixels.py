"""A picture to the values that an input takes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.errors import InputError, OptionError
from qrt.format.metadata import Preprocessing
from qrt.graph import Tensor, is_quantized
from qrt.io.clipping import MUCH_CLIPPING, clipped
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.io.samples import Port, Sample
from qrt.runtime.values import as_input

if TYPE_CHECKING:
    from PIL.Image import Image

_LEVELS = 256
_VERBS = {"stretch": "", "letterbox": " letterboxed", "crop": " cropped"}
_NOTED_SCALE = re.compile(r"\d+x\d+ picture[^;]*; (.+?)(?: from |, by )")
_NOTED_VERB = re.compile(r"\d+x\d+ picture( \w+|) to \d")
_UNSCALED = "pixels as they are", "pixel - 128"  # in stored results, for an 8-bit input


def from_picture(picture: Image, port: Port, position: int, sample: Sample) -> np.ndarray:
    tensor = port.tensor
    layout = PictureLayout.of(tensor)
    if layout is None:
        raise InputError(f"input {tensor.name!r} takes {tensor}, which is not a picture's shape")
    if port.damage and not port.scale.is_stated:
        raise OptionError(f"{port.damage}. It may state the pixel scale: give that as --pixels")
    pixels, placement = layout.place(picture, port.fit)
    is_later_frame = position in sample.pixels
    sample.pixels = sample.pixels | {position: pixels}  # earlier steps keep their own
    if position == next(iter(sample.pixels)):
        sample.picture, sample.placement = picture, placement
    if not is_later_frame:
        _note(picture, pixels, port, position, sample)
    return scaled(pixels, port.scale, tensor)


def _note(picture: Image, pixels: np.ndarray, port: Port, position: int, sample: Sample) -> None:
    sample.preprocessing[position] = Preprocessing(port.scale.mean, port.scale.std, port.fit)
    height, width, channels = pixels.shape
    rule = f"{port.scale}, the likeliest of {len(port.scales)}" if port.rivals else port.scale
    sample.assumptions.append(f"pictures are scaled as: {rule}")
    sample.notes.append(
        f"{picture.width}x{picture.height} picture{_VERBS[port.fit]} to {width}x{height} "
        f"{'grey' if channels == 1 else 'RGB'}; {rule}"
    )


def scaled(pixels: np.ndarray, scale: Normalization, tensor: Tensor) -> np.ndarray:
    """From uint8[height, width, channels] to real or stored values, along the tensor's axes."""
    layout = PictureLayout.of(tensor)
    assert layout
    height, width, channels = pixels.shape
    levels = _levels(scale, tensor, channels)
    if levels.are_kept:
        return layout.arrange(pixels, tensor)
    places = (pixels[..., ::-1] if scale.is_bgr else pixels).reshape(height, -1)
    if levels.differ_by_channel:
        places = places + np.tile(np.arange(channels, dtype=np.uint16) * _LEVELS, width)
    # Real values go on to the check of clipping, which would only pass the others.
    clips_much = levels.clips.any() and levels.clips.take(places).mean() > MUCH_CLIPPING
    values = (levels.real if clips_much else levels.stored).take(places)
    return layout.arrange(values.reshape(pixels.shape), tensor)


class _Levels(NamedTuple):
    """What each level of each channel becomes, as [channels, 256]."""

    real: np.ndarray
    stored: np.ndarray
    clips: np.ndarray
    differ_by_channel: bool
    are_kept: bool


@functools.lru_cache(maxsize=32)
def _levels(scale: Normalization, tensor: Tensor, channels: int) -> _Levels:
    greys = np.arange(_LEVELS, dtype=np.uint8)[:, None].repeat(channels, axis=1)
    stored = real = np.ascontiguousarray(scale(greys).T)
    clips = np.zeros(real.shape, bool)
    if restates_range(scale, tensor):  # where its rounding would move some pixels by one step
        stored = (greys.T.astype(np.int16) + np.iinfo(tensor.dtype).min).astype(tensor.dtype, "C")
    elif tensor.quantization is None and tensor.dtype.kind != "f":
        stored = np.rint(real)
    elif is_quantized(tensor) and tensor.quantization and tensor.quantization.scales.size == 1:
        table = replace(tensor, shape=real.shape, shape_signature=None)
        stored = as_input(real, table)
        clips = clipped(real, stored, table)
    are_kept = stored.dtype == np.uint8 and np.array_equal(stored, greys.T) and not scale.is_bgr
    return _Levels(real, stored, clips, bool((real != real[0]).any()), are_kept)


def restates_range(scale: Normalization, tensor: Tensor) -> bool:
    """Whether black and white fall on the ends of an 8-bit quantized input, to within a step."""
    quantization = tensor.quantization
    if quantization is None or tensor.dtype.itemsize > 1 or scale.is_bgr:
        return False
    steps, ends = scale.ends / quantization.scale + quantization.zero_point, np.iinfo(tensor.dtype)
    return bool(np.abs(steps - [[ends.min], [ends.max]]).max() < 1.01)


def noted_scales(notes: Iterable[str]) -> set[str]:
    """The formulas in the notes of a stored result."""
    return {match[1] for match in map(_NOTED_SCALE.match, notes) if match}


def noted_fits(notes: Iterable[str]) -> set[str]:
    verbs = {match[1] for match in map(_NOTED_VERB.match, notes) if match}
    return {fit for fit, verb in _VERBS.items() if verb in verbs}


def formulas_of(port: Port) -> set[str]:
    """The ways in which a note may give this input's scale."""
    is_plain = port.tensor.dtype.kind != "f" and port.tensor.quantization is None
    keeps_pixels = is_plain or restates_range(port.scale, port.tensor)
    return {port.scale.formula, *(_UNSCALED if keeps_pixels else ())}
