"""Checks on what callers give to the public kernels."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from qrt.errors import InputError


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in tuple(choices):
        raise InputError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")


def require_numbers(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real):
            raise InputError(f"{name} must be a number, not {value!r}")


def as_array(name: str, value: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is no array: {error}") from error


def floats(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind != "f":
        raise InputError(f"{name} must hold floats, not {array.dtype}: convert it with astype")
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, expected {shape}")
    return array


def checked_axis(name: str, array: np.ndarray, axis: int) -> int:
    """The axis counted from the front."""
    if not (isinstance(axis, (int, np.integer)) and -array.ndim <= axis < array.ndim):
        raise InputError(f"{name} has shape {array.shape}, expected one with an axis {axis!r}")
    return axis % array.ndim
