"""Pixels to an input's values, by looking up what each of their 256 levels becomes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qrt.graph import Tensor, is_quantized
from qrt.io.clipping import MUCH_CLIPPING, clipped
from qrt.io.picture_layout import Normalization, PictureLayout
from qrt.runtime.values import as_input

_LEVELS = 256


class PixelTable:
    def __init__(self, scale: Normalization, tensor: Tensor) -> None:
        layout, quantization = PictureLayout.of(tensor), tensor.quantization
        assert layout
        self._scale, self._tensor, self._layout = scale, tensor, layout
        # Each table is [channels, levels].
        levels = np.tile(np.arange(_LEVELS, dtype=np.int16), (layout.channels, 1))
        stored = real = scale(levels.T).T.copy()
        self._clips = np.zeros(real.shape, bool)
        if restates_range(scale, tensor):  # where its rounding would move some pixels by one step
            stored = (levels + np.iinfo(tensor.dtype).min).astype(tensor.dtype)
        elif quantization is None and tensor.dtype.kind != "f":
            stored = np.rint(real)
        elif quantization and is_quantized(tensor) and quantization.per_tensor:
            table = replace(tensor, shape=real.shape, shape_signature=None)
            stored = as_input(real, table)
            self._clips = clipped(real, stored, table)
        self._real, self._stored = real, stored
        self._differs_by_channel = bool((real != real[0]).any())
        self._keeps_levels = tensor.dtype == np.uint8 and np.array_equal(stored, levels)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """From uint8[height, width, channels] to real or stored values, along the tensor's axes."""
        pixels = pixels[..., ::-1] if self._scale.is_bgr else pixels
        values = pixels if self._keeps_levels else self._looked_up(pixels)
        return self._layout.arrange(values, self._tensor)

    def _looked_up(self, pixels: np.ndarray) -> np.ndarray:
        height, width, channels = pixels.shape
        places = pixels.reshape(height, -1)
        if self._differs_by_channel:
            places = places + np.tile(np.arange(channels, dtype=np.uint16) * _LEVELS, width)
        # Real values go on to `check_clipping`, which is slow, and has nothing to say of the rest.
        clips_much = self._clips.any() and self._clips.take(places).mean() > MUCH_CLIPPING
        return (self._real if clips_much else self._stored).take(places).reshape(pixels.shape)


def restates_range(scale: Normalization, tensor: Tensor) -> bool:
    """Whether black and white fall on the ends of an 8-bit quantized input, to within a step."""
    quantization = tensor.quantization
    if quantization is None or tensor.dtype.itemsize > 1 or scale.is_bgr:
        return False
    steps, ends = scale.ends / quantization.scale + quantization.zero_point, np.iinfo(tensor.dtype)
    return bool(np.abs(steps - [[ends.min], [ends.max]]).max() < 1.01)
