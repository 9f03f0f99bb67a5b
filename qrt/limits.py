"""How much a file from anywhere may ask of this process."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, fields

from qrt.errors import InputError, LimitError

GIB = 1 << 30


@dataclass(slots=True)
class Limits:
    """Assign to a field to change it. QRT_MAX_<FIELD> in the environment takes precedence."""

    # No array is larger than sys.maxsize, which is below both on a 32-bit Python.
    tensor_bytes: int = min(2 * GIB, sys.maxsize)
    arena_bytes: int = min(8 * GIB, sys.maxsize)
    operators: int = 200_000
    tensors: int = 1_000_000
    nesting: int = 32
    work: int = 5_000_000_000
    loop_seconds: int = 8
    archive_bytes: int = 2 * GIB
    image_pixels: int = 250_000_000
    cache_bytes: int = 4 * GIB  # of the cache on disk; 0 turns it off

    def value(self, field: str) -> int:
        variable = f"QRT_MAX_{field.upper()}"
        setting = os.environ.get(variable)
        if setting and not setting.isdecimal():
            raise InputError(f"{variable} must be a whole number, not {setting!r}")
        return int(setting) if setting else getattr(self, field)

    def on_models(self) -> list[int]:
        """The values that could decide whether a plan is made."""
        return [self.value(field.name) for field in fields(self) if field.name != "cache_bytes"]

    def check(self, field: str, value: int, what: str = "its result") -> None:
        """Refuse a `value` past the limit in `field`. `what` is a noun, such as "tensor 'x'"."""
        if value > (limit := self.value(field)):
            raise LimitError(
                f"{what} is past the limit on {field.replace('_', ' ')}: {value:,} > {limit:,}. "
                f"If you trust the file, raise qrt.limits.{field}, "
                f"or set QRT_MAX_{field.upper()} in the environment"
            )


limits = Limits()  # users know it as qrt.limits


def out_of_memory(error: MemoryError) -> LimitError:
    detail = f" ({error})" if str(error) else ""
    return LimitError(
        f"there is not enough memory{detail}. If the model is not damaged, "
        "give it smaller inputs, or give the process more memory"
    )
