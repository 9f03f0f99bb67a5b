"""A tensor's stored values and the real ones that they stand for, by the Executor's own rules."""

from __future__ import annotations

import numpy as np

from qrt.graph import Tensor, is_quantized
from qrt.runtime.values import Outputs

__all__ = ["is_quantized", "to_real"]


def to_real(stored: np.ndarray, tensor: Tensor) -> np.ndarray:
    return Outputs([stored], [tensor]).real()
