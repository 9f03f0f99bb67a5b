"""The tensors of one LSTM, checked against one another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qrt.backend_cpu.layer import Node
from qrt.backend_cpu.recurrent import operands as read
from qrt.backend_cpu.recurrent.operands import REAL_WEIGHTS
from qrt.backend_cpu.registry import FLOAT
from qrt.graph import Tensor


class _Types(NamedTuple):
    matrix: Sequence[str]
    peephole: Sequence[str]
    bias: Sequence[str]
    layer_norm: Sequence[str]
    cell_state: str


_TYPES = {  # by the type of the input
    "float32": _Types(REAL_WEIGHTS, REAL_WEIGHTS, FLOAT, FLOAT, "float32"),
    "int8": _Types(["int8"], ["int16"], ["int32"], ["int16"], "int16"),
    "int16": _Types(["int8"], ["int16"], ["int64", "int32"], ["int16"], "int16"),
}


@dataclass(frozen=True, eq=False)
class LSTMOperands:
    """Lists go by gate, and lack the input gate if it is coupled. They are empty if unused."""

    input: list[Tensor]
    recurrent: list[Tensor]  # rank 1 stands for a diagonal matrix
    biases: list[Tensor]
    peephole: list[Tensor]  # the candidate has none
    layer_norm: list[Tensor]
    projection: Tensor | None
    projection_bias: Tensor | None
    hidden_state: Tensor
    cell_state: Tensor
    cells: int
    outputs: int

    @property
    def coupled(self) -> bool:
        return len(self.input) == 3

    @property
    def matrices(self) -> list[Tensor]:
        return [*self.input, *self.recurrent, *filter(None, [self.projection])]


def lstm_operands(
    node: Node, batch: int, first: int = 1, state: int = 18, layer_norm: int | None = 20
) -> LSTMOperands:
    """The arguments are where the 17 weights, the two states and the layer norms start."""
    source = node.input()
    types, skipped = _TYPES[source.type], int(node.optional(first) is None)
    cells = read.operand(node, first + 3, (None, source.shape[-1]), types.matrix).shape[0]
    projection = read.optional_weights(node, first + 15, (None, cells), types.matrix)
    outputs = projection.shape[0] if projection else cells

    def by_gate(start: int, count: int, shape: Sequence[int], kinds: Sequence[str]) -> list[Tensor]:
        return [
            read.weights(node, at, shape, kinds) for at in range(start + skipped, start + count)
        ]

    def if_used(start: int | None, count: int, kinds: Sequence[str]) -> list[Tensor]:
        if start is None or not any(map(node.optional, range(start + skipped, start + count))):
            return []
        return by_gate(start, count, (cells,), kinds)

    def recurrent(at: int) -> Tensor:
        if len(node.input(at).shape) == 1 and source.type == "float32" and cells == outputs:
            return read.weights(node, at, (cells,), FLOAT)
        return read.weights(node, at, (cells, outputs), types.matrix)

    node.require(
        not (skipped and node.optional(first + 4)),
        f"its input gate has recurrent weights, so it needs input {first} too",
    )
    node.require(
        projection or not node.optional(first + 16), "it has a projection bias but no projection"
    )
    return LSTMOperands(
        input=by_gate(first, 4, (cells, source.shape[-1]), types.matrix),
        recurrent=[recurrent(at) for at in range(first + 4 + skipped, first + 8)],
        peephole=if_used(first + 8, 3, types.peephole),
        biases=by_gate(first + 11, 4, (cells,), types.bias),
        layer_norm=if_used(layer_norm, 4, types.layer_norm),
        projection=projection,
        projection_bias=read.optional_weights(node, first + 16, (outputs,), types.bias),
        hidden_state=read.state(node, state, batch, outputs, source.type),
        cell_state=read.state(node, state + 1, batch, cells, types.cell_state),
        cells=cells,
        outputs=outputs,
    )


def clip_limit(node: Node, option: str) -> float:
    limit = node.options[option]
    node.require(limit >= 0, f"{option} must not be negative, but is {limit}")
    return limit or float("inf")
