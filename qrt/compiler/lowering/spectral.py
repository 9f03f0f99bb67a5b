"""Fourier and Hadamard transforms, and the audio features made from them."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn import spectral
from qrt.compiler.ir import complex_numbers, costs, functions
from qrt.compiler.ir.complex_numbers import C64
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, Value
from qrt.compiler.kernels.fft import fft
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.indexing import contiguous_rows
from qrt.compiler.lowering.products import dense
from qrt.compiler.lowering.rules import constant, lowers, require
from qrt.compiler.memory.views import View

_LONGEST_TRANSFORM = 2**18  # which takes 32 MB of each thread's scratch memory with AVX-512
_HADAMARD_MATRIX_SIZE = 32  # Within this many neighbours, a product beats the butterflies.


def _transformed(lower: Lowering, x: View, window: np.ndarray | None = None) -> View:
    """Along the last axis. Like TFLite, the kernel takes only powers of two."""
    *outer, length = x.shape
    require(2 <= length <= _LONGEST_TRANSFORM and length.bit_count() == 1)
    rows = contiguous_rows(lower, x)
    bins = length // 2 + 1 if x.dtype == F32 else length
    result = lower.new(C64, (rows.shape[0], bins))
    lower.routine(functools.partial(fft, window), [rows], [result])
    return lower.reshape(result, *outer, bins)


def _cut_or_padded(lower: Lowering, x: View, axis: int, length: int) -> View:
    if x.shape[axis] >= length:
        return x.narrow(axis, 0, length)
    widths = [(0, length - size if at == axis else 0) for at, size in enumerate(x.shape)]
    return lower.pad(x, widths, 0)


@lowers(spectral.rfft2d, live=True)
def _rfft2d(lower: Lowering, params: spectral.FFTParams, x: View) -> View:
    """The rows, and then the columns. Audio models have a height of one, and skip the second."""
    height, width = params.lengths
    x = lower.reshape(x, math.prod(x.shape[:-2]), *x.shape[-2:])
    x = x.narrow(1, 0, min(x.shape[1], height))
    rows = _transformed(lower, _cut_or_padded(lower, x, 2, width))
    if height == 1:
        return rows
    columns = _cut_or_padded(lower, rows, 1, height).transpose((0, 2, 1))
    return _transformed(lower, columns).transpose((0, 2, 1))


@lowers(spectral.spectrogram, live=True)
def _spectrogram(lower: Lowering, params: spectral.SpectrogramParams, samples: View) -> View:
    channels, count, _ = lower.output.shape
    signals = lower.dense(samples.transpose((1, 0)))
    overlapping = replace(
        signals,
        shape=(channels, count, params.window_size),
        strides=(signals.strides[0], params.stride, 1),
    )
    require(overlapping.fits)
    frames = _cut_or_padded(lower, overlapping, 2, params.fft_length)
    window = np.pad(spectral.hann(params.window_size), (0, params.fft_length - params.window_size))

    def power(k: Kernel, z: Value) -> Value:
        re, im = complex_numbers.real(z), complex_numbers.imaginary(z)
        squared = re.multiply_add(re, im * im)
        return squared if params.squared else squared.apply("sqrt")

    return lower.map(power, F32, _transformed(lower, frames, window), cost=costs.DIVIDE)


@lowers(spectral.mfcc, live=True)
def _mfcc(lower: Lowering, params: spectral.MfccParams, power: View, sample_rate: View) -> View:
    """Two products, with the mel filter bank and with the cosine transform."""

    def times(x: View, matrix: np.ndarray) -> View:
        weights = View.of(matrix.T.astype(F32))
        return dense(lower, FloatArithmetic(-np.inf, np.inf), x, weights, None, F32)

    def log(k: Kernel, energy: Value) -> Value:
        return functions.log(energy.maximum(spectral.LEAST_ENERGY))

    bins, rate = int(power.shape[-1]), constant(sample_rate).item()
    require(spectral.reaches_mel_bands(params, bins, rate))
    used, triangles = spectral.mel_filters(params, bins, rate)
    require(len(used))
    power = lower.reshape(power, -1, bins).narrow(1, int(used[0]), len(used))
    magnitudes = lower.map(lambda k, x: x.apply("sqrt"), F32, power, cost=costs.DIVIDE)
    logs = lower.map(log, F32, times(magnitudes, triangles), cost=costs.TRANSCENDENTAL)
    return times(logs, params.cosines)


@lowers(spectral.hadamard, live=True)
def _hadamard(lower: Lowering, params: spectral.HadamardParams, x: View) -> View:
    """A product does the levels between near neighbours, and one map each of the others."""
    size = min(params.size, _HADAMARD_MATRIX_SIZE)
    signs = np.sign(spectral.hadamard(spectral.HadamardParams(size), np.eye(size, dtype=F32)))
    matrix = View.of(signs.reshape(size, size) * np.float32(params.size**-0.5))
    x = dense(
        lower, FloatArithmetic(-np.inf, np.inf), lower.reshape(x, -1, size), matrix, None, F32
    )
    plus_then_minus = View.of(np.array([[1], [-1]], F32))
    while size < params.size:
        pairs = lower.reshape(x, -1, 2, size)
        halves = pairs.narrow(1, 0, 1), pairs.narrow(1, 1, 1)
        x = lower.map(lambda k, a, b, sign: b.multiply_add(sign, a), F32, *halves, plus_then_minus)
        size *= 2
    return x
