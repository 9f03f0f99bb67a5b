"""What the user asks for."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qrt.cker.arguments import require_choice
from qrt.errors import InputError, UnsupportedError
from qrt.graph import Graph
from qrt.optimize.quantizing.kernels import FLOAT, Precision
from qrt.optimize.quantizing.quality import Quality
from qrt.optimize.quantizing.runtimes import DESKTOP, Runtime

WEIGHTS = ("int8", "int4")
ACTIVATIONS = ("int8", "int16", "float")
IO_TYPES = ("int8", "uint8", "int16", "float")
_BLOCK_MULTIPLE = 32  # XNNPACK takes no other


@dataclass(frozen=True)
class Recipe:
    """See `qrt.quantize`. None stands for whatever suits the other fields."""

    weights: str | None = None
    activations: str | None = None
    io: str | None = None
    block_size: int | None = None
    per_tensor_dense: bool = False
    equalize: bool = True
    keep: Sequence[str | int] = ()
    min_snr: float | None = None
    min_agreement: float | None = None
    runtime: Runtime = DESKTOP

    def __post_init__(self) -> None:
        for name, choices in ("weights", WEIGHTS), ("activations", ACTIVATIONS), ("io", IO_TYPES):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)
        if self.block_size is not None:
            if self.block_size <= 0 or self.block_size % _BLOCK_MULTIPLE:
                raise InputError(f"the block size must be a multiple of 32, not {self.block_size}")
            if self.precision != ("int4", FLOAT):
                raise InputError("blocks are for int4 weights with float activations")
        if self.is_dynamic and not self.runtime.has_dynamic_range:
            raise UnsupportedError(
                "TFLite Micro has no dynamic-range kernels: "
                "give inputs, and use --activations int8 or int16"
            )
        if self.is_dynamic and self.io_type != FLOAT:
            raise InputError("with float activations, the inputs and outputs are float too")
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise InputError(f"the least signal-to-noise ratio must be finite, not {self.min_snr}")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise InputError(
                f"the least agreement is a share from 0 to 1, not {self.min_agreement}"
            )

    @property
    def precision(self) -> Precision:
        weights = self.weights or ("int4" if self.block_size else "int8")
        activations = self.activations or ("float" if self.block_size else "int8")
        return Precision(weights, FLOAT if activations == "float" else activations)

    @property
    def is_dynamic(self) -> bool:
        return self.precision.activations == FLOAT

    @property
    def io_type(self) -> str:
        return FLOAT if self.io == "float" else self.io or self.precision.activations

    @property
    def names_activations(self) -> bool:
        """Then every layer gets those, if it has a kernel for them."""
        return self.activations is not None or self.block_size is not None

    @property
    def names_types(self) -> bool:
        """Then the result is the user's choice, and is written however poor it is."""
        return self.names_activations or self.weights is not None or self.io not in (None, "float")

    @property
    def has_goal(self) -> bool:
        return self.min_snr is not None or self.min_agreement is not None

    def is_met_by(self, quality: Quality) -> bool:
        goals = [
            ("signal-to-noise ratio", self.min_snr, quality.snr),
            ("agreement", self.min_agreement, quality.agreement),
        ]
        for name, least, measured in goals:
            if least is not None and measured is None:
                raise InputError(f"the model's outputs have no {name} to reach")
        return all(least is None or (measured or 0) >= least for _, least, measured in goals)


def find_layers(graph: Graph, keys: Iterable[str | int]) -> set[int]:
    """A layer goes by its number, its operator, or its output's name or a part of that."""
    found = set()
    names = [[graph.tensors[at].name for at in op.outputs] for op in graph.operators]
    for key in keys:
        if isinstance(key, str):
            matches = [n for n, op in enumerate(graph.operators) if key in (op.name, *names[n])]
            matches = matches or [n for n, own in enumerate(names) if key and key in " ".join(own)]
        else:
            matches = [n for n in range(len(names)) if n == operator.index(key)]
        if not matches:
            raise InputError(
                f"there is no layer {key!r}: `qrt inspect --layers` lists all {len(names)} of them"
            )
        found.update(matches)
    return found
