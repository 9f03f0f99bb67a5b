"""From a spectrum to features: energies, channels, noise reduction, gain control and logarithms.

All of it is in unsigned integers, which wrap.
"""

from __future__ import annotations

import math

import numpy as np

from qrt.on_demand import dataclass

U32, U64 = np.uint32, np.uint64


@dataclass(frozen=True)
class EnergyParams:
    start: int
    end: int


def energy(params: EnergyParams, spectrum: np.ndarray) -> np.ndarray:
    """Of the bins from `start` to `end`. The others, which Micro leaves unset, are zero."""
    bins = spectrum.reshape(-1, 2).astype(np.int64)
    energies = np.square(bins[params.start : params.end]).sum(1).astype(U32)
    return np.pad(energies, (params.start, len(bins) - params.end))


@dataclass(frozen=True, eq=False)
class FilterBankParams:
    weights: np.ndarray  # int32 [channel, bin]


def filter_bank(params: FilterBankParams, energies: np.ndarray) -> np.ndarray:
    return params.weights.astype(U64) @ energies.astype(U64)


def square_root(x: np.ndarray, scale_bits: np.ndarray) -> np.ndarray:
    """To the nearest integer that has half the bits of x, taken as a uint32 if it fits one."""
    largest = np.where(x >> U64(32), U64(2**32 - 1), U64(2**16 - 1))
    # This is one off only next to a square, where the rounding comes out the same.
    root = np.minimum(np.sqrt(x).astype(U64), largest)
    nearest = np.minimum(root + (x > root * root + root), largest)
    return nearest.astype(U32) >> (scale_bits.item() % 32)


@dataclass(frozen=True, eq=False)
class SubtractionParams:
    signal_weights: np.ndarray  # uint32, for each channel
    noise_weights: np.ndarray
    least_share: int  # of the signal, which remains however loud the noise is
    weight_bits: int  # the fraction bits of those three
    noise_bits: int  # the fraction bits of the estimate
    clamps: bool  # the estimate to the signal


def spectral_subtraction(
    params: SubtractionParams, noise: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The signal less its noise, which is its moving average. That is a result and the state."""
    signal = x << params.noise_bits
    mixed = signal.astype(U64) * params.signal_weights + noise.astype(U64) * params.noise_weights
    noise = (mixed >> params.weight_bits).astype(U32)
    removed = np.minimum(noise, signal)
    noise = removed if params.clamps else noise
    least = (x.astype(U64) * params.least_share >> params.weight_bits).astype(U32)
    return np.maximum((signal - removed) >> params.noise_bits, least), noise, noise


def _octave_and_fraction(x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """x = 2^octave * (1 + fraction / 2^bits), rounded down."""
    mantissa, exponent = np.frexp(np.maximum(x, 1))
    return exponent - 1, np.ldexp(2 * mantissa - 1, bits).astype(np.int32)


GAIN_ENTRIES = 125
GAIN_FRACTION_BITS = 10
LAST_LISTED_NOISE = 2  # Up to here the table has gains. Then it has a parabola for each octave.
SNR_BITS, PCAN_BITS = 12, 6  # the fraction bits of the ratio and of the result


@dataclass(frozen=True, eq=False)
class PCANParams:
    gains: np.ndarray  # int16 [GAIN_ENTRIES]
    snr_shift: int

    @property
    def parabolas(self) -> np.ndarray:
        """[3, octave]: the constant, linear and square terms. Octave 0 needs none."""
        starts = np.maximum(4 * np.arange(32) - 2, 0)
        return self.gains[starts + np.arange(3)[:, None]]


def pcan(params: PCANParams, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Per-channel amplitude normalization: a gain that falls with the noise, then a soft knee."""
    octave, t = _octave_and_fraction(noise, GAIN_FRACTION_BITS)
    constant, linear, square = params.parabolas[:, octave].astype(np.int32)
    curve = constant + ((((square * t >> 5) + (linear << 5)) * t + (1 << 14)) >> 15)
    listed = params.gains[np.minimum(noise, LAST_LISTED_NOISE)]
    gain = np.where(noise <= LAST_LISTED_NOISE, listed, curve.astype(np.int16)).astype(U32)
    snr = (x.astype(U64) * gain >> params.snr_shift).astype(U32)
    # snr^2 / 4 up to 2, and snr - 1 from there.
    below = snr * snr >> 2 * SNR_BITS + 2 - PCAN_BITS
    above = (snr >> SNR_BITS - PCAN_BITS) - (1 << PCAN_BITS)
    return np.where(snr < 2 << SNR_BITS, below, above)


LOG_BITS = 16  # the fraction bits of a logarithm
LOG_SEGMENT_BITS = 9  # of a fraction, the lowest: its place between two corrections
LN_2 = round(math.log(2) * 2**LOG_BITS)
LARGEST_LOG = 2**15 - 1
LOG_CORRECTIONS = np.array(
    [
        round((math.log2(1 + t) - t) * 2**LOG_BITS)
        for t in np.linspace(0, 1, 2 ** (LOG_BITS - LOG_SEGMENT_BITS) + 1)
    ],
    np.int16,
)
"""log2(1 + t) - t, at even steps of t."""


@dataclass(frozen=True)
class LogParams:
    input_shift: int
    output_scale: int


def log(params: LogParams, x: np.ndarray) -> np.ndarray:
    """output_scale * ln(x * 2^input_shift), where zero counts as one."""
    octave, t = _octave_and_fraction(x << params.input_shift, LOG_BITS)
    segment, place = np.divmod(t, 1 << LOG_SEGMENT_BITS)
    low, high = LOG_CORRECTIONS[segment], LOG_CORRECTIONS[segment + 1]
    # Micro scales the slope as if a segment were a whole octave.
    log2 = (octave << LOG_BITS) + t + low + ((high - low) * place >> LOG_BITS)
    half = 1 << LOG_BITS - 1
    ln = ((log2.astype(U64) * LN_2 + half) >> LOG_BITS).astype(U32)
    scaled = (ln * U32(params.output_scale) + half) >> LOG_BITS
    return np.minimum(scaled, LARGEST_LOG).astype(np.int16)
