"""What the runtime that a file is made for can run, and the form in which it runs it rightly."""

from __future__ import annotations

from dataclasses import dataclass

from qrt.graph import Graph, Model, Operator
from qrt.optimize.quantizing.tidying import with_shared_weights


@dataclass(frozen=True)
class Runtime:
    is_micro: bool

    @property
    def has_dynamic_range(self) -> bool:
        return not self.is_micro

    def obstacle(self, graph: Graph, operator: Operator, type: str) -> str | None:
        """Why an operator of a float graph cannot have activations of this integer type there."""
        return None

    def finished(self, quantized: Model, source: Model) -> Model:
        """The model to write. It raises an UnsupportedError if the runtime cannot run it."""
        return with_shared_weights(quantized)


DESKTOP, MICRO = Runtime(is_micro=False), Runtime(is_micro=True)


def runtime_for(numerics: str) -> Runtime:
    return MICRO if numerics == "micro" else DESKTOP
