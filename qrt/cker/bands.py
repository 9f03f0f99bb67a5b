"""Large results are computed in bands, so that a kernel's temporary arrays stay small.

Those arrays are several times the size of the result: a byte is rescaled in 64 bits, and a
convolution copies each input once for every tap.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Band = tuple[slice, ...]

BAND_VALUES = 1 << 19
"""The size of a band's largest temporary: long enough to hide the cost of NumPy's calls."""


def in_bands(
    compute: Callable[[Band], np.ndarray], shape: Sequence[int], values_each: int = 1
) -> np.ndarray:
    """The array whose leading axes have this shape, and of which `compute` gives any band.

    Each position on those axes takes `values_each` values of temporary memory.
    """
    bands = _bands(shape, max(BAND_VALUES // max(values_each, 1), 1))
    first = next(bands)
    part = compute(first)
    if part.shape[: len(shape)] == tuple(shape):
        return part
    result = np.empty((*shape, *part.shape[len(shape) :]), part.dtype)
    result[first] = part
    for band in bands:
        result[band] = compute(band)
    return result


def banded(kernel: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """For an elementwise kernel(params, *operands) whose Params are the same for all positions."""

    @functools.wraps(kernel)
    def run(params: Any, *operands: np.ndarray) -> np.ndarray:
        if np.broadcast(*operands).size <= BAND_VALUES:
            return kernel(params, *operands)
        whole = np.broadcast_arrays(*operands)
        return in_bands(lambda band: kernel(params, *(x[band] for x in whole)), whole[0].shape)

    return run


def _bands(shape: Sequence[int], most: int) -> Iterator[Band]:
    """Boxes of at most `most` positions that tile the shape, with trailing axes kept whole."""
    if math.prod(shape) <= most:
        return iter([tuple(slice(0, extent) for extent in shape)])
    cuts = []
    for axis, extent in enumerate(shape):
        step = max(most // math.prod(shape[axis + 1 :]), 1)
        cuts.append([slice(start, min(start + step, extent)) for start in range(0, extent, step)])
    return itertools.product(*cuts)
