"""A cache for plans, which are too large to keep them all."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

PLANS_KEPT = 8


class Recent(Generic[Value]):
    """The few values that were last asked for."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def find(self, key: Hashable) -> Value | None:
        if (value := self._values.pop(key, None)) is not None:
            self._values[key] = value
        return value

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        if len(self._values) > PLANS_KEPT:
            del self._values[next(iter(self._values))]
        return value
