"""The usual ways to scale pixels, and which of them an input's type and range allow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from qrt.graph import Tensor, is_quantized
from qrt.io.picture_layout import CAFFE_MEAN, Normalization

USUAL_SCALES = {
    "-1..1": Normalization((127.5,), (127.5,)),
    "0..1": Normalization((0,), (255,)),
    "imagenet": Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0..255": Normalization((0,), (1,)),
    "caffe": Normalization(CAFFE_MEAN, (1,)),
}

_RANGE_ORIGIN = "the quantized input's range"
_SLACK = 1.5 / 255  # of a span: a range's ends are moved so that 0 is one of its steps
# Calibration may have seen no black or no white, so a range may be only this share of its scale's.
_LEAST_COVERAGE, _FULL_COVERAGE = 0.55, 0.9


def usual_scales(channels: int) -> list[Normalization]:
    return [scale for scale in USUAL_SCALES.values() if len(scale.mean) in (1, channels)]


def _name(scale: Normalization) -> str | None:
    return next((name for name, usual in USUAL_SCALES.items() if usual == scale), None)


def _numbers(scale: Normalization) -> str:
    mean, std = (",".join(f"{x:g}" for x in values) for values in (scale.mean, scale.std))
    return f"--mean {mean} --std {std}"


def names_of(scales: Iterable[Normalization]) -> str:
    return " and ".join(_name(scale) or _numbers(scale) for scale in scales)


def flags_of(scale: Normalization) -> str:
    """The options that choose it."""
    name = _name(scale)
    return f"--pixels {name}, or {_numbers(scale)}" if name else _numbers(scale)


def scales_of_type(tensor: Tensor, channels: int) -> list[Normalization]:
    """Those that fit what the tensor can hold, the likeliest first."""
    if is_quantized(tensor):
        scales = _scales_of_range(tensor, channels)
        return [replace(scale, origin=_RANGE_ORIGIN) for scale in scales]
    if tensor.dtype.kind in "iu":
        return [Normalization((128 if tensor.dtype == np.int8 else 0,), (1,), "the input's type")]
    return [replace(scale, origin="qrt's default") for scale in usual_scales(channels)]


def fits_range(scale: Normalization, tensor: Tensor) -> bool:
    """Whether pixels of this scale take up a fair part of a quantized tensor, and not far more."""
    (low, high), (black, white) = _range(tensor), scale.span
    shared = min(high, white) - max(low, black)
    return shared >= max(high - low, white - black) / 4


def _scales_of_range(tensor: Tensor, channels: int) -> list[Normalization]:
    assert tensor.quantization
    low, high = _range(tensor)
    usual = usual_scales(channels)
    if tensor.dtype.itemsize > 1:  # always symmetric, so the range shows only the largest value
        return [x for x in usual if _reach(x, high) >= _LEAST_COVERAGE] or usual
    if exact := [x for x in usual if _coverage(x, low, high) >= _FULL_COVERAGE]:
        return exact
    is_symmetric = abs(low + high) <= 2 * tensor.quantization.scale
    is_pixel_less_128 = tensor.quantization.scale == 1
    reaching = [x for x in usual if _reach(x, high) >= 1 - 2 * _SLACK]
    if is_symmetric and not is_pixel_less_128 and reaching:
        return reaching
    whole = Normalization((255 * abs(low) / (high - low),), (255 / (high - low),))
    partial = [x for x in usual if _coverage(x, low, high) >= _LEAST_COVERAGE]
    if partial and not is_symmetric and low < 0:  # lopsided, as a mean and a deviation make it
        return partial
    return [*partial, whole]


def _range(tensor: Tensor) -> tuple[float, float]:
    assert tensor.quantization
    ends, scale = np.iinfo(tensor.dtype), tensor.quantization.scale
    zero_point = tensor.quantization.zero_point
    return (ends.min - zero_point) * scale, (ends.max - zero_point) * scale


def _coverage(scale: Normalization, low: float, high: float) -> float:
    """The share of the scale's span that a range takes up, or 0 if it reaches beyond it."""
    black, white = scale.span
    slack = _SLACK * (white - black)
    return (high - low) / (white - black) if black - slack <= low and high <= white + slack else 0


def _reach(scale: Normalization, high: float) -> float:
    """The same for a symmetric range, against the scale's largest magnitude."""
    share = high / max(map(abs, scale.span))
    return share if share <= 1 + 2 * _SLACK else 0
