"""Fourier and Hadamard transforms, and the audio features made from them."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qrt.errors import InputError
from qrt.on_demand import dataclass

LEAST_ENERGY = 1e-12  # of a mel band, before its logarithm


@dataclass(frozen=True, eq=False)
class FFTParams:
    lengths: tuple[int, ...]  # to which the last two axes are cut or padded


def rfft2d(params: FFTParams, x: np.ndarray) -> np.ndarray:
    return np.fft.rfft2(x.astype(np.float64), params.lengths).astype(np.complex64)


@dataclass(frozen=True, eq=False)
class SpectrogramParams:
    window_size: int
    stride: int
    fft_length: int
    squared: bool


def hann(size: int) -> np.ndarray:
    """The periodic window."""
    return np.hanning(size + 1)[:-1]


def spectrogram(params: SpectrogramParams, samples: np.ndarray) -> np.ndarray:
    """From [time, channel] to [channel, frame, frequency], through a Hann window."""
    size = params.window_size
    if len(samples) < size or not samples.size:
        return np.empty(0, np.float32)
    frames = sliding_window_view(samples.T, size, axis=1)[:, :: params.stride]
    spectrum = np.fft.rfft(frames * hann(size), params.fft_length)
    power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
    return power if params.squared else np.sqrt(power)


@dataclass(frozen=True, eq=False)
class MfccParams:
    low_hertz: int
    high_hertz: int
    cosines: np.ndarray  # the DCT-II, as [band, coefficient]


def mfcc(params: MfccParams, power: np.ndarray, sample_rate: np.ndarray) -> np.ndarray:
    """Cepstral coefficients of a squared spectrogram, through triangular bands in mel."""
    bins, rate = power.shape[-1], sample_rate.item()
    if not reaches_mel_bands(params, bins, rate):
        raise InputError(f"a sample rate of {rate} does not reach {params.high_hertz} Hz")
    used, triangles = mel_filters(params, bins, rate)
    energies = np.sqrt(power[..., used], dtype=np.float64) @ triangles
    return (np.log(np.maximum(energies, LEAST_ENERGY)) @ params.cosines).astype(np.float32)


def reaches_mel_bands(params: MfccParams, bins: int, rate: int) -> bool:
    return rate > 0 and params.high_hertz / _hertz_per_bin(bins, rate) < bins


def mel_filters(params: MfccParams, bins: int, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """The range of bins that count, and their weights as [bin, band]."""
    step = _hertz_per_bin(bins, rate)
    used = np.arange(int(params.low_hertz / step + 1.5), int(params.high_hertz / step) + 1)
    low, high, bands = _mel(params.low_hertz), _mel(params.high_hertz), len(params.cosines)
    places = (_mel(used * step) - low) / (high - low) * (bands + 1)
    return used, np.maximum(0, 1 - np.abs(places[:, None] - np.arange(1, bands + 1)))


def _hertz_per_bin(bins: int, rate: int) -> float:
    return rate / 2 / (bins - 1)


def dct_matrix(inputs: int, outputs: int) -> np.ndarray:
    angles = np.outer(np.arange(inputs) + 0.5, np.arange(outputs)) * (np.pi / inputs)
    return np.sqrt(2 / inputs) * np.cos(angles)


def _mel(hertz: np.ndarray | int) -> np.ndarray:
    return 1127 * np.log1p(hertz / 700)


@dataclass(frozen=True, eq=False)
class HadamardParams:
    size: int  # a power of two


def hadamard(params: HadamardParams, x: np.ndarray) -> np.ndarray:
    """The orthonormal Walsh-Hadamard transform of each run of `size` values."""
    for level in range(params.size.bit_length() - 1):
        pairs = x.reshape(-1, 2, 1 << level)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return x * np.float32(params.size**-0.5)
