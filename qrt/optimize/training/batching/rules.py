"""The table of batching rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from qrt.backend_cpu.layer import Layer
from qrt.errors import UnsupportedError
from qrt.graph import OMITTED, Operator, Shape
from qrt.optimize.training.trace import Symbol


@dataclass(frozen=True, eq=False)
class Call:
    """An operator as it is configured for one sample, with its inputs for the whole batch.

    An input has one more axis in front: the batch, or 1 where all samples share its value.
    """

    operator: Operator
    layer: Layer
    value: Callable[[int], Symbol]  # of a tensor

    @property
    def params(self) -> Any:
        return self.layer.params

    @property
    def shape(self) -> Shape:
        """Of one sample's first result."""
        assert self.layer.shapes
        return tuple(self.layer.shapes[0])

    @property
    def fused(self) -> dict[str, str]:
        """The option that passes its activation on."""
        name = "fused_activation_function"
        return {name: self.operator.options.get(name, "NONE")}

    def input(self, position: int) -> Symbol | None:
        inputs = self.operator.inputs
        is_given = position < len(inputs) and inputs[position] != OMITTED
        return self.value(inputs[position]) if is_given else None

    def operands(self) -> list[Symbol | None]:
        return [self.input(position) for position in self.layer.operands]


Rule = Callable[..., Symbol | Sequence[Symbol]]
"""(call, *its kernel's operands) -> results, which need only hold their values in order."""

RULES: dict[Callable[..., Any], Rule] = {}


def batches(*kernels: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Register how to run cker kernels on a batch, in operators that have gradients."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kernels, rule))
        return rule

    return register


def require(condition: object, what: str = "") -> None:
    """`what` goes after the operator's name."""
    if not condition:
        raise UnsupportedError(what)


def shared(weights: Symbol) -> Symbol:
    """Without the batch axis."""
    require(weights.shape[0] == 1, "with weights that depend on the input")
    return weights.reshape(*weights.shape[1:])


def stacked(x: Symbol) -> Symbol:
    """With the batch merged into the model's own first axis."""
    return x.reshape(-1, *x.shape[2:])


def with_rank(x: Symbol, rank: int) -> Symbol:
    """Each sample gets axes of size 1 in front, so that samples broadcast as they would alone."""
    return x.reshape(x.shape[0], *[1] * (rank + 1 - len(x.shape)), *x.shape[1:])
