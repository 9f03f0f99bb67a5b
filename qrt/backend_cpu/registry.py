"""Which operators exist, for which types, and how each becomes a Layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qrt import on_demand
from qrt.backend_cpu.layer import Layer, Node

if TYPE_CHECKING:
    from qrt.backend_cpu import operators  # noqa: F401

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

INTERNAL = "qrt."
"""Starts the name of an operator that only qrt's own graphs can hold."""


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
    return registrations().get(name)


def registrations() -> Mapping[str, Registration]:
    on_demand.module("qrt.backend_cpu.operators")
    return _registrations
