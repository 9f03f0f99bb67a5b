"""Which operators exist, for which types, and how each becomes a Layer."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from qrt.backend_cpu.layer import Layer, Node

Configure = Callable[[Node], Layer]

FLOAT = ("float32",)
FLOATS = (*FLOAT, "float16", "bfloat16")
BYTES = ("uint8", "int8")
QUANTIZED = (*BYTES, "int16")
INTEGERS = ("int32", "int64")
NUMBERS = (
    *("float16", "float32", "float64"),
    *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")),
)
ANY = ("any",)

_COMMON_FAMILIES = (
    *("binary", "concatenation", "conversion", "convolution", "matmul", "padding", "pool"),
    *("reduce", "softmax", "unary", "views"),
)


@dataclass(frozen=True)
class Registration:
    configure: Configure
    types: tuple[str, ...]  # that the input at `typed_input` may have
    typed_input: int = 0

    def accepts(self, type_name: str) -> bool:
        return self.types == ANY or type_name in self.types


_registrations: dict[str, Registration] = {}


def operator(
    name: str, types: Iterable[str] = ANY, *, typed_input: int = 0
) -> Callable[[Configure], Configure]:
    """Register the decorated function as the way to configure an operator."""

    def register(configure: Configure) -> Configure:
        _registrations[name] = Registration(configure, tuple(types), typed_input)
        return configure

    return register


def registration(name: str) -> Registration | None:
    """Importing every family takes a tenth of the start-up, and most models need only a few."""
    return (_registrations if name in _common_operators() else registrations()).get(name)


@functools.cache
def _common_operators() -> frozenset[str]:
    for family in _COMMON_FAMILIES:
        importlib.import_module(f"{__package__}.{family}")
    return frozenset(_registrations)


@functools.cache
def registrations() -> Mapping[str, Registration]:
    """Every module of this package registers its operators on import."""
    package = importlib.import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    return _registrations
