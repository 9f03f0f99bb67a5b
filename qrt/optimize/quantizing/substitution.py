"""Replace operators, one at a time, by others that compute the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from qrt.format.schema import default_options
from qrt.graph import OMITTED, Graph, Operator, Shape, Tensor
from qrt.graph.builder import GraphBuilder, Operand, activation, constant
from qrt.graph.passes.origins import standing_for


class Substitution:
    """An operator, and those that are to take its place. With none, it stays."""

    def __init__(self, builder: GraphBuilder, operator: Operator) -> None:
        self._builder, self.operator = builder, operator
        self.operators: list[Operator] = []
        self.output = builder.tensors[operator.outputs[0]]

    def tensor(self, at: int) -> Tensor:
        return self._builder.tensors[at]

    def input(self, position: int) -> Tensor:
        return self.tensor(self.operator.inputs[position])

    def inputs(self) -> list[Tensor]:
        return [self.tensor(at) for at in self.operator.inputs if at != OMITTED]

    def like(self, tensor: Tensor, role: str, shape: Shape | None = None) -> Tensor:
        """A tensor for a step to write. Only with its old shape does it keep the free axes."""
        sizes = tensor.shape if shape is None else shape
        new = activation(f"{self.output.name}/{role}", sizes, tensor.dtype, tensor.quantization)
        return replace(new, shape_signature=tensor.shape_signature if shape is None else None)

    def integers(self, role: str, values: ArrayLike) -> Tensor:
        return constant(f"{self.output.name}/{role}", np.array(values, np.int32))

    def number(self, role: str, value: float) -> Tensor:
        return constant(f"{self.output.name}/{role}", np.array(value, np.float32))

    def step(self, name: str, inputs: Sequence[Operand], output: Operand, **options: object) -> int:
        """Append an operator, and return the index of its output."""
        ends = self._builder.add_all(inputs), self._builder.add_all([output])
        new = Operator(name, *ends, default_options(name) | options)
        self.operators.append(standing_for(self.operator, new))
        return new.outputs[0]

    def last_step(self, name: str, inputs: Sequence[Operand], **options: object) -> None:
        """It writes the old operator's output."""
        self.step(name, inputs, self.operator.outputs[0], **options)

    def again(self, inputs: Sequence[Operand], **options: object) -> None:
        """The same operator, with other inputs or options."""
        old = self.operator
        changes = {"inputs": self._builder.add_all(inputs), "options": {**old.options, **options}}
        self.operators.append(standing_for(old, old, version=None, **changes))

    def reshape(self, x: int, output: Operand) -> int:
        """To the shape that `output` has in the file."""
        at = self._builder.add(output)
        return self.step("RESHAPE", [x, self.integers("shape", self.tensor(at).shape)], at)


Rule = Callable[[Substitution], None]


def substituted(graph: Graph, *rules: Rule) -> Graph:
    """The first rule that applies wins, and what it makes meets the rules in turn."""
    builder = GraphBuilder.rewriting(graph)

    def add(operator: Operator) -> None:
        if operator.inputs and operator.outputs and not operator.is_custom:
            substitution = Substitution(builder, operator)
            for rule in rules:
                rule(substitution)
                if substitution.operators:
                    for new in substitution.operators:
                        add(new)
                    return
        builder.operators.append(operator)

    for operator in graph.operators:
        add(operator)
    return builder.build(*graph.outputs)
