"""Fourier and Hadamard transforms, and the audio features made from them."""

from __future__ import annotations

import math

from qrt.backend_cpu.checks import (
    count_option,
    index_input,
    integers_of,
    moved_input,
    require_outputs,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import FLOAT, Trait, operator
from qrt.cker.nn import spectral
from qrt.graph import extents
from qrt.limits import limits


@operator("RFFT2D", FLOAT, Trait.FOURIER)
def configure_rfft2d(node: Node) -> Layer:
    require_outputs(node, "complex64")
    shape, (height, width) = node.input().shape, integers_of(node, 1, 2)
    node.require(len(shape) >= 2, "the input needs two axes")
    node.require(min(height, width) > 0, f"a transform cannot be {height} by {width}")
    spectrum = valid_shape(node, (*shape[:-2], height, width // 2 + 1))
    # The rows are transformed before any are cut.
    limits.check("tensor_bytes", 8 * math.prod((*shape[:-1], spectrum[-1])), "the transform")
    return Layer(spectral.rfft2d, [spectrum], spectral.FFTParams((height, width)))


@operator("AudioSpectrogram", FLOAT, Trait.FOURIER)
def configure_audio_spectrogram(node: Node) -> Layer:
    samples, channels = moved_input(node, rank=2).shape
    size, stride = count_option(node, "window_size", 2), count_option(node, "stride", 1)
    length, squared = 1 << (size - 1).bit_length(), bool(node.options.get("magnitude_squared"))
    shape = valid_shape(
        node, (channels, extents.maximum(0, (samples - size) // stride + 1), length // 2 + 1)
    )
    params = spectral.SpectrogramParams(size, stride, length, squared)
    return Layer(spectral.spectrogram, [shape], params)


@operator("Mfcc", FLOAT, Trait.FOURIER)
def configure_mfcc(node: Node) -> Layer:
    channels, frames, bins = moved_input(node, rank=3).shape
    node.require(bins >= 2, "the spectrogram needs at least two frequencies")
    node.require(index_input(node, 1).size == 1, "it needs one sample rate")
    low, count = (
        count_option(node, "lower_frequency_limit", 0, default=0),
        count_option(node, "dct_coefficient_count", 1),
    )
    high = count_option(node, "upper_frequency_limit", low + 1)
    bands = count_option(node, "filterbank_channel_count", count)
    limits.check(
        "tensor_bytes",
        8 * bands * max(bins, count, extents.capacity(channels * frames)),
        "the filter bank",
    )
    params = spectral.MfccParams(low, high, spectral.dct_matrix(bands, count))
    return Layer(spectral.mfcc, [(channels, frames, count)], params, (0, 1))


@operator("aeq.hadamard_rotation", FLOAT)
def configure_hadamard_rotation(node: Node) -> Layer:
    shape, size = moved_input(node).shape, count_option(node, "hadamard_size", 1)
    fits = size.bit_count() == 1 and shape and shape[-1] % size == 0
    node.require(fits, f"size {size} must be a power of two that divides the last axis")
    return Layer(spectral.hadamard, [shape], spectral.HadamardParams(size))
