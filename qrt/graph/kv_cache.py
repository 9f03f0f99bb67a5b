"""What a decoder's graph shows of its KV cache."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# A masked score, as a share of the type's lowest value. It is finite, as LiteRT-LM's is, since
# a graph may multiply its mask.
_MASKED = 0.7


class KeyAxis(NamedTuple):
    """The axis along which attention meets the positions of a cache."""

    size: int
    caches: tuple[int, ...]  # the outputs that have a slot for each position
    masks: tuple[int, ...]  # the inputs whose last axis it is
    transposed: tuple[int, ...]  # those of the caches that are stored with their last axes swapped


def masked_value(dtype: np.dtype) -> np.generic:
    """What a mask of this type holds for a key that it hides."""
    if dtype.kind == "b":
        return np.False_
    return dtype.type(_MASKED * np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min)
