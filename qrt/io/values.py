"""A tensor's stored values and the real ones that they stand for, by the Executor's own rules."""

from __future__ import annotations

import numpy as np

from qrt.graph import Tensor
from qrt.runtime.values import Outputs


def is_quantized(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.dtype.kind in "iu"


def to_real(stored: np.ndarray, tensor: Tensor) -> np.ndarray:
    return Outputs([stored], [tensor]).real()
