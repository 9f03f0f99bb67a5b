"""Local response normalization, forward and backward, with oneDNN's names and meanings."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qrt.cker.arguments import checked_axis, floats, require_choice, require_numbers
from qrt.errors import InputError

_ALGS = ("across_channels", "within_channel")


@dataclass(frozen=True, eq=False)
class LRNParams:
    """dst = src * (k + alpha * (the mean of the squares in a window)) ^ -beta.

    The window lies along the channels, or along every axis but the channels and the first. It
    reaches (local_size - 1) // 2 to each side. The mean counts local_size values on each of those
    axes, even at a border.
    """

    alg: str = "across_channels"
    local_size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    axis: int = 1  # of the channels

    def __post_init__(self) -> None:
        require_choice("alg", self.alg, _ALGS)
        require_numbers(alpha=self.alpha, beta=self.beta, k=self.k)
        if not isinstance(self.local_size, (int, np.integer)) or self.local_size < 1:
            raise InputError(f"local_size must be a positive integer, not {self.local_size!r}")


def lrn(params: LRNParams, src: ArrayLike) -> np.ndarray:
    src = floats("src", src)
    return src * _base(params, src) ** -float(params.beta)


def lrn_backward(params: LRNParams, src: ArrayLike, diff_dst: ArrayLike) -> np.ndarray:
    """The gradient of the source, from the source and the gradient of the result."""
    src = floats("src", src)
    base = _base(params, src)
    direct = floats("diff_dst", diff_dst, src.shape) * base ** -float(params.beta)
    through_windows = _window_mean(params, direct * src / base)
    return direct - float(2 * params.alpha * params.beta) * src * through_windows


def _base(params: LRNParams, src: np.ndarray) -> np.ndarray:
    return float(params.k) + float(params.alpha) * _window_mean(params, src * src)


def _window_mean(params: LRNParams, x: np.ndarray) -> np.ndarray:
    channels = checked_axis("src", x, params.axis)
    spatial = [axis for axis in range(1, x.ndim) if axis != channels]
    for axis in [channels] if params.alg == "across_channels" else spatial:
        terms = np.moveaxis(x, axis, 0)
        total = terms.copy(order="K")
        for offset in range(1, min((params.local_size + 1) // 2, len(terms))):
            total[offset:] += terms[:-offset]
            total[:-offset] += terms[offset:]
        x = np.moveaxis(total / float(params.local_size), 0, axis)
    return x
