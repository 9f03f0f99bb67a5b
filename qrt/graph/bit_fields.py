"""Values of 2 or 4 bits, several to a byte, from its lowest bits up."""

from __future__ import annotations

from functools import reduce

import numpy as np


def packed(values: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, which must fill whole bytes."""
    fields, per_byte = values.view(np.uint8) & (2**bits - 1), 8 // bits
    return reduce(np.bitwise_or, (fields[..., n::per_byte] << n * bits for n in range(per_byte)))


def unpacked(stored: np.ndarray, bits: int, dtype: np.dtype) -> np.ndarray:
    """Each value goes to the top of a byte, and comes down with the sign of `dtype`."""
    per_byte, spare = 8 // bits, 8 - bits
    words = stored.view(np.uint8).astype(f"<u{per_byte}", order="C")
    spread = words << spare
    for at in range(2, per_byte + 1):
        spread |= words << (at * spare)
    values = spread.view(dtype)
    values >>= spare
    return values
