"""Arrays that are decoded when they are first read.

A warm start reads no weights, so there int4 weights and their scales are never widened.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Record = TypeVar("Record")


class Deferred:
    def __init__(self, stored: np.ndarray, decode: Callable[[np.ndarray], np.ndarray]) -> None:
        self.stored, self._decode = stored, decode

    @functools.cached_property
    def values(self) -> np.ndarray:
        values = self._decode(self.stored)
        values.flags.writeable = False
        return values


def allow_deferred(record: type, field: str) -> None:
    """Let a dataclass be given a Deferred for a field. Reading the field then gives its values."""

    def read(instance: object) -> Any:
        given = instance.__dict__[field]
        return given.values if isinstance(given, Deferred) else given

    def write(instance: object, given: Any) -> None:
        instance.__dict__[field] = given

    setattr(record, field, property(read, write))


def replace_unread(instance: Record, **changes: Any) -> Record:
    """As `dataclasses.replace`, but what is deferred stays so."""
    return type(instance)(**vars(instance) | changes)
