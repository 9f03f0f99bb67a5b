"""Which operators exist, for which types, with which traits, and how each becomes a Layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from qrt import on_demand
from qrt.backend_cpu.layer import Layer, Node
from qrt.graph import Operator

if TYPE_CHECKING:
    from qrt.backend_cpu import common_operators, operators  # noqa: F401

Configure = Callable[[Node], Layer]
Range = tuple[float, float]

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


class Trait(Flag):
    """What the quantizer and the trainer may assume. With none, an operator stays float."""

    NONE = 0

    # How it quantizes. A builtin has a type only if LiteRT's default and reference kernels do.
    INT8 = auto()
    INT16 = auto()
    DYNAMIC_RANGE = auto()  # its weights may be integers while its activations are float
    SAME_SCALE = auto()  # its outputs have the scale and zero point of its inputs
    INDEXING = auto()  # it reads any scale, and gives integers that are no real values

    # With constant weights, these are the layers of a network.
    CONVOLUTION = auto()
    MATMUL = auto()
    RECURRENT = auto()
    LOOKUP = auto()  # in the table that is its data input

    ACTIVATION = auto()
    LINEAR = auto()  # it adds, scales or picks values, so that a huge one stays huge
    SCALE_EQUIVARIANT = auto()  # f(x * s) = f(x) * s, with a positive s for each channel
    COMPRESSES = auto()  # it magnifies small values, and with them any rounding error
    NORMALIZES = auto()  # it divides by values that may be small
    RANKS = auto()  # its largest inputs matter most, so they must not be clipped
    SELECTS = auto()  # it picks the best few of many
    FOURIER = auto()
    DECODES = auto()  # behind it, a file stores a constant in a smaller form
    SHAPE_ONLY = auto()  # it reads no values

    QUANTIZES = INT8 | INT16
    MOVES_DATA = QUANTIZES | SAME_SCALE
    RESAMPLES = QUANTIZES | SAME_SCALE | SCALE_EQUIVARIANT  # as a pool or a resize does


MULTIPLYING = Trait.CONVOLUTION | Trait.MATMUL | Trait.RECURRENT


class Weights(NamedTuple):
    """Of a product whose weights get a scale for each output channel."""

    position: int = 1  # among its inputs
    bias_position: int = 2
    channel_axis: int = 0
    int4_with: tuple[str, ...] = ()  # the types of activations with which they may have 4 bits


@dataclass(frozen=True)
class Registration:
    configure: Configure
    types: tuple[str, ...]  # that its data input may have
    traits: Trait
    data_input: int = 0  # its position
    weights: Weights | None = None
    output_range: Range | None = None  # which fixes its output's scale and zero point
    saturation: Range | None = None  # the inputs past which an int8 result is flat

    def accepts(self, type_name: str) -> bool:
        return self.types == ANY or type_name in self.types


_registrations: dict[str, Registration] = {}


def operator(
    name: str, types: Iterable[str] = ANY, traits: Trait = Trait.NONE, **details: Any
) -> Callable[[Configure], Configure]:
    """Register the decorated function as the way to configure an operator: see Registration."""

    def register(configure: Configure) -> Configure:
        _registrations[name] = Registration(configure, tuple(types), traits, **details)
        return configure

    return register


def registration(name: str) -> Registration | None:
    on_demand.module("qrt.backend_cpu.common_operators")
    return _registrations.get(name) or registrations().get(name)


def registrations() -> Mapping[str, Registration]:
    on_demand.module("qrt.backend_cpu.operators")
    return _registrations


def has_trait(operator: Operator, any_of: Trait) -> bool:
    known = registration(operator.name)
    return bool(known and known.traits & any_of)


def data_input(operator: Operator) -> int:
    known = registration(operator.name)
    return known.data_input if known else 0
