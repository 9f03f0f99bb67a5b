"""Make a graph, or rewrite one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.graph import OMITTED, Graph, Model, Operator, Quantization, Shape, Signature, Tensor

Operand = int | Tensor | None
"""The index of a tensor in the graph, a new tensor, or None for an omitted input."""

# Metadata that refers to tensors or operators by number, or vouches for their types and versions.
_TIED_TO_THE_GRAPH = (
    "OfflineMemoryAllocation",
    "min_runtime_version",
    "model_control_dependencies",
    "reduced_precision_support",
)


def activation(
    name: str, shape: Shape, dtype: Any = np.float32, quantization: Quantization | None = None
) -> Tensor:
    dtype = np.dtype(dtype)
    return Tensor(name, tuple(map(int, shape)), dtype.name, dtype, quantization)


def constant(name: str, data: np.ndarray, quantization: Quantization | None = None) -> Tensor:
    return Tensor(name, data.shape, data.dtype.name, data.dtype, quantization, data)


class GraphBuilder:
    """Tensors are known by their indices, which `input`, `add` and `operator` return.

    graph = GraphBuilder()
    x = graph.input(activation("x", (4,)))
    y = graph.operator("ADD", [x, constant("one", np.float32([1]))], [activation("y", (4,))])
    model = Model((graph.build(y),))

    Options that are left out get their defaults when the model is written.
    """

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []
        self.inputs: list[int] = []
        self._annotations: Mapping[str, Any] = {}

    @classmethod
    def rewriting(cls, graph: Graph) -> GraphBuilder:
        """Start with a graph's tensors, under their indices, and its inputs, but no operator."""
        builder = cls(graph.name)
        builder.tensors, builder.inputs = list(graph.tensors), list(graph.inputs)
        builder._annotations = graph.annotations
        return builder

    def add(self, item: Operand) -> int:
        if not isinstance(item, Tensor):
            return OMITTED if item is None else item
        self.tensors.append(item if item.name else replace(item, name=f"t{len(self.tensors)}"))
        return len(self.tensors) - 1

    def input(self, item: int | Tensor) -> int:
        self.inputs.append(self.add(item))
        return self.inputs[-1]

    def operator(
        self, name: str, inputs: Iterable[Operand], outputs: Sequence[Operand], /, **options: Any
    ) -> int:
        """Append a builtin operator, and return its first output."""
        operator = Operator(name, self.add_all(inputs), self.add_all(outputs), options)
        self.operators.append(operator)
        return operator.outputs[0] if operator.outputs else OMITTED

    def add_all(self, items: Iterable[Operand]) -> tuple[int, ...]:
        return tuple(map(self.add, items))

    def build(self, *outputs: int | Tensor) -> Graph:
        ends = tuple(self.inputs), self.add_all(outputs)
        parts = tuple(self.tensors), tuple(self.operators)
        return Graph(self.name, *parts, *ends, annotations=self._annotations)


def needed_operators(
    operators: Sequence[Operator], outputs: Iterable[int], *, effects: bool = True
) -> tuple[Operator, ...]:
    """Those that lead to the outputs or, with `effects`, to an operator that has no output."""
    needed, kept = set(outputs), []
    for operator in reversed(operators):
        if (effects and not operator.outputs) or not needed.isdisjoint(operator.outputs):
            needed.update(operator.inputs)
            kept.append(operator)
    return tuple(reversed(kept))


def without_unused_tensors(graph: Graph) -> Graph:
    """The tensors that are left are renumbered, in the same order."""
    used = {*graph.inputs, *graph.outputs}
    for operator in graph.operators:
        used.update(operator.inputs, operator.outputs, operator.intermediates)
    return with_tensors(graph, sorted(used - {OMITTED}))


def with_tensors(graph: Graph, kept: Sequence[int]) -> Graph:
    """Only these tensors, renumbered in this order."""
    numbers = {old: new for new, old in enumerate(kept)} | {OMITTED: OMITTED}

    def renumbered(part: Graph | Operator, *fields: str) -> dict[str, Any]:
        return {field: tuple(numbers[at] for at in getattr(part, field)) for field in fields}

    operators = tuple(
        replace(operator, **renumbered(operator, "inputs", "outputs", "intermediates"))
        for operator in graph.operators
    )
    tensors = tuple(graph.tensors[at] for at in kept)
    ends = renumbered(graph, "inputs", "outputs")
    return replace(graph, tensors=tensors, operators=operators, **ends)


def with_changed_tensors(graph: Graph, changed: Mapping[int, Tensor]) -> Graph:
    tensors = (changed.get(at, tensor) for at, tensor in enumerate(graph.tensors))
    return replace(graph, tensors=tuple(tensors))


def with_graph(model: Model, index: int, graph: Graph) -> Model:
    """Replace a graph with one whose inputs and outputs mean the same, in the same order."""
    old = model.graphs[index]
    inputs, outputs = dict(zip(old.inputs, graph.inputs)), dict(zip(old.outputs, graph.outputs))

    def rebound(signature: Signature) -> Signature:
        if signature.graph != index:
            return signature
        return Signature(
            index,
            {name: inputs[at] for name, at in signature.inputs.items()},
            {name: outputs[at] for name, at in signature.outputs.items()},
        )

    return replace(
        model,
        graphs=(*model.graphs[:index], graph, *model.graphs[index + 1 :]),
        signatures={key: rebound(signature) for key, signature in model.signatures.items()},
        metadata={k: data for k, data in model.metadata.items() if k not in _TIED_TO_THE_GRAPH},
    )
