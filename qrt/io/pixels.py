"""A picture to the values that an input takes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError
from qrt.format.metadata import Preprocessing
from qrt.graph import Tensor
from qrt.io.images import Layout, Normalization
from qrt.io.samples import Port, Sample

if TYPE_CHECKING:
    from PIL.Image import Image

_VERBS = {"stretch": "", "letterbox": " letterboxed", "crop": " cropped"}


def from_picture(picture: Image, port: Port, position: int, sample: Sample) -> np.ndarray:
    tensor = port.tensor
    layout = Layout.of(tensor)
    if layout is None:
        raise InputError(f"input {tensor.name!r} takes {tensor}, which is not a picture's shape")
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
    layout = Layout.of(tensor)
    assert layout
    values, quantization = scale(pixels), tensor.quantization
    if tensor.dtype.kind != "f" and quantization is None:
        values = np.rint(values)
    elif quantization and tensor.dtype.itemsize == 1 and not scale.is_bgr:
        # Where the scale only restates the range, its rounding would move some pixels by one step.
        lowest = np.iinfo(tensor.dtype).min
        ends = np.array([[0], [255]]).repeat(layout.channels, axis=1)
        steps = scale(ends) / quantization.scale + quantization.zero_point
        if np.abs(steps - (ends + lowest)).max() < 1.01:
            values = (pixels.astype(np.int16) + lowest).astype(tensor.dtype)
    return layout.arrange(values, tensor)
