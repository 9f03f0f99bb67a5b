"""Copies into a plan and out of it.

NumPy takes longer for them than a small model does to run. So once the process has a driver,
`fill` and `copy` are its builtins. Call them through this module.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def fill_in_python(targets: tuple[np.ndarray, ...], values: tuple[Any, ...]) -> bool:
    """Copy each value into its target, until two are not plain arrays of one shape and type."""
    if len(values) != len(targets):
        return False
    for target, x in zip(targets, values):
        are_arrays = type(x) is type(target) is np.ndarray
        if not are_arrays or x.shape != target.shape or x.dtype != target.dtype:
            return False
        target[...] = x
    return True


def copy_in_python(result: Any) -> np.ndarray:
    """Of an array or a LiveArray."""
    return result.copy()


fill: Callable[[tuple[np.ndarray, ...], tuple[Any, ...]], bool] = fill_in_python
copy: Callable[[Any], np.ndarray] = copy_in_python
