"""A picture to the values that an input takes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError
from qrt.graph import is_quantized
from qrt.io.images import Layout, Normalization
from qrt.io.samples import Port, Sample

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_NORMALIZATION = Normalization((127.5,), (127.5,), "qrt's default")

_VERBS = {"stretch": "", "letterbox": " letterboxed", "crop": " cropped"}


def from_picture(picture: Image, port: Port, sample: Sample) -> np.ndarray:
    tensor = port.tensor
    layout = Layout.of(tensor)
    if layout is None:
        raise InputError(f"input {tensor.name!r} takes {tensor}, which is not a picture's shape")
    pixels, placement = layout.place(picture, port.fit)
    if sample.picture is None:
        sample.picture, sample.placement = picture, placement
    values, rule = _pixel_values(pixels, port)
    height, width, channels = pixels.shape
    advice = "" if port.normalization else " (a guess: see --mean and --std)"
    sample.assumptions.append(f"pictures are scaled as: {rule}{advice}")
    sample.notes.append(
        f"{picture.width}x{picture.height} picture{_VERBS[port.fit]} to {width}x{height} "
        f"{'grey' if channels == 1 else 'RGB'}; {rule}{advice}"
    )
    return layout.arrange(values, tensor)


def _pixel_values(pixels: np.ndarray, port: Port) -> tuple[np.ndarray, str]:
    """Real or stored values, and the rule that made them."""
    tensor, normalization = port.tensor, port.normalization
    if tensor.dtype.kind == "f" or (is_quantized(tensor) and tensor.dtype.itemsize > 1):
        normalization = normalization or DEFAULT_NORMALIZATION
        return normalization(pixels), str(normalization)
    # An 8-bit input was calibrated on the range of its pictures, however they were normalized.
    offset = 128 if tensor.dtype == np.int8 else 0
    shifted = (pixels.astype(np.int16) - offset).astype(tensor.dtype)
    if normalization is None:
        return shifted, f"{'pixel - 128' if offset else 'pixels as they are'}, by qrt's default"
    quantization = tensor.quantization
    if quantization is None:
        return np.rint(normalization(pixels)), str(normalization)
    # Where the rule only restates that, its rounding would move some pixels by one step.
    ends = np.array([[0], [255]]).repeat(pixels.shape[-1], axis=1)
    steps = normalization(ends) / quantization.scale + quantization.zero_point
    if np.abs(steps - (ends - offset)).max() < 1.01:
        return shifted, str(normalization)
    return normalization(pixels), str(normalization)
