"""How far one tensor strays from the float model's, over many runs: as a whole, and by channel."""

from __future__ import annotations

import math

import numpy as np

# Up to this many channels, each is a quantity in its own right, and the worst one counts. Among
# more, a few are always nearly idle, so the figure is the one that a quarter of them fall short of.
FEW_CHANNELS = 16
_COUNTED_QUANTILE = 0.75
_FEWEST_VALUES = 8  # of a channel, to tell its variance
_CONSTANT = 1e-10  # a variance below this share of a channel's power is float32's own rounding
_UNLIKE = 16  # a channel that varies this many times less than another is of another kind


def decibels(noise: float) -> float:
    """The signal-to-noise ratio, from the noise as a share of the signal's power."""
    return math.inf if noise == 0 else -10 * math.log10(noise)


class Deviation:
    """Noise is given as a share of the signal's power, and as None where there is no signal."""

    def __init__(self) -> None:
        self.largest_error = 0.0
        self._signal = self._noise = 0.0
        self._cosines: list[float] = []
        # Channels lie along the last axis or along the second, and a file does not say which.
        self._channels = {-1: _Channels(), 1: _Channels()}

    def add(self, expected: np.ndarray, found: np.ndarray) -> None:
        """A result of another shape is all noise. An infinity, as in a mask, has no size."""
        finite = np.isfinite(expected)
        wanted = np.where(finite, expected, 0).astype(float)
        got = np.zeros_like(wanted)
        if found.shape == expected.shape:
            got = np.where(finite, np.nan_to_num(found), got)
        error = got - wanted
        signal = float(np.vdot(wanted, wanted))
        self._signal += signal
        self._noise += float(np.vdot(error, error))
        self.largest_error = max(self.largest_error, float(np.abs(error).max(initial=0)))
        if signal and wanted.size > FEW_CHANNELS:
            lengths = math.sqrt(signal * np.vdot(got, got))
            self._cosines.append(float(np.vdot(wanted, got) / lengths) if lengths else 0)
        for axis in (-1, 1) if wanted.ndim > 2 else (-1,):
            if wanted.size:
                self._channels[axis].add(_rows(wanted, axis), _rows(error, axis))

    @property
    def noise(self) -> float | None:
        return self._noise / self._signal if self._signal else None

    @property
    def cosine(self) -> float | None:
        """The mean over the runs, so that a quiet one counts as much as a loud one."""
        return float(np.mean(self._cosines)) if self._cosines else None

    @property
    def centred_noise(self) -> float | None:
        """Against what varies. A channel's mean tells the next layer nothing."""
        variances, noises = self._channels[-1].varying()
        return float(noises.sum() / variances.sum()) if variances.size else self.noise

    def channel_noise(self, most_counted: int, *, are_measurements: bool) -> float | None:
        """Of the poorer channels. One that another dwarfs is held against its own variance.

        So is each of a few measurements. Other channels are read against each other, however
        little the samples move them, so they are held against the variance of the whole.
        Among up to `most_counted` channels, the very worst is taken.
        """
        figures = []
        for axis, channels in self._channels.items():
            variances, noises = channels.varying()
            if not variances.size or channels.count < _FEWEST_VALUES:
                continue
            if not (are_measurements and channels.size <= FEW_CHANNELS and axis == -1):
                is_dwarfed = variances * _UNLIKE**2 < variances.max()
                variances = np.where(is_dwarfed, variances, channels.whole_variance())
            quantile = 1 if channels.size <= most_counted else _COUNTED_QUANTILE
            figures.append(float(np.quantile(noises / variances, quantile)))
        return max(figures, default=None)


class _Channels:
    """Sums for each position along one axis. An axis whose length changes holds no channels."""

    def __init__(self) -> None:
        self.count = 0
        self._sums = np.zeros((3, 0))

    def add(self, wanted: np.ndarray, error: np.ndarray) -> None:
        sums = np.array([wanted.sum(0), np.square(wanted).sum(0), np.square(error).sum(0)])
        if not self.count:
            self._sums = sums
        elif sums.shape == self._sums.shape:
            self._sums += sums
        else:
            self._sums = np.zeros((3, 0))
        self.count += len(wanted)

    @property
    def size(self) -> int:
        return self._sums.shape[1]

    def whole_variance(self) -> float:
        means, powers, _ = self._sums / self.count
        return float(np.mean(powers - means**2) + means.var())

    def varying(self) -> tuple[np.ndarray, np.ndarray]:
        """The variance and the noise power of each channel that is not constant."""
        means, powers, noises = self._sums / max(self.count, 1)
        variances = powers - means**2
        varies = variances > _CONSTANT * powers
        return variances[varies], noises[varies]


def _rows(values: np.ndarray, axis: int) -> np.ndarray:
    moved = np.moveaxis(np.atleast_1d(values), axis, -1)
    return moved.reshape(-1, moved.shape[-1])
