"""The 16-bit floats that the factors of a product are rounded to, under `precision="half"`."""

from __future__ import annotations

import enum

import numpy as np

_QUIET_NAN = 0x7FC0  # of bfloat16


class Half(enum.Enum):
    BFLOAT16 = "bfloat16"  # the upper half of a float32: its range, with 8 significant bits
    FLOAT16 = "float16"  # 11 significant bits, up to 65,504

    def bits(self, x: np.ndarray) -> np.ndarray:
        """Of the nearest value to each float32, with ties to even, as uint16."""
        if self is Half.FLOAT16:
            return x.astype(np.float16).view(np.uint16)
        words = x.view(np.uint32)
        rounded = (words + (0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)
        rounded[np.isnan(x)] = _QUIET_NAN
        return rounded
