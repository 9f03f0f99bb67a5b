"""Real values that lie outside a quantized input's range."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.runtime.values import to_real

if TYPE_CHECKING:
    from qrt.io.samples import Sample

MUCH_CLIPPING = 0.05


def clipped(real: np.ndarray, stored: np.ndarray, tensor: Tensor, steps: float = 1.5) -> np.ndarray:
    """Which values are off by more than so many steps.

    The ends of a range often miss by one, as 1.0 does in steps of 1/128.
    """
    assert tensor.quantization
    return np.abs(to_real(stored, tensor) - real) > steps * tensor.quantization.scales.max()


def check_clipping(
    real: np.ndarray, stored: np.ndarray, tensor: Tensor, sample: Sample, may_clip: bool
) -> None:
    """Clipping is the model's own arithmetic. But values far outside are of another scale."""
    if clipped(real, stored, tensor).sum() <= MUCH_CLIPPING * real.size:
        return
    ends = np.iinfo(tensor.dtype)
    far = clipped(real, stored, tensor, steps=ends.max - ends.min)
    low, high = (to_real(np.full_like(stored, end), tensor) for end in (ends.min, ends.max))
    holds = f"input {tensor.name!r} holds {low.min():.4g} to {high.max():.4g}"
    is_of_another_scale = far.sum() > max(1, MUCH_CLIPPING * far.size)  # one may be a spike
    if is_of_another_scale and not may_clip:
        way_out = (
            "leave out --pixels, --mean and --std, or correct them"
            if sample.pixels
            else f"scale them as in training, or give stored {tensor.type} values (--stored)"
        )
        raise InputError(
            f"its values go from {real.min():.4g} to {real.max():.4g}, but {holds}: {way_out}"
        )
    warning = f"over {MUCH_CLIPPING:.0%} of the values clip, as {holds}"
    if warning not in sample.warnings:
        sample.warnings.append(warning)
