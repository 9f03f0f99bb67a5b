"""A Layer is an operator configured for its shapes; a Node is what configuring it starts from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from qrt.errors import ModelError, UnsupportedError
from qrt.graph import Model, Operator, Quantization, Shape, Tensor
from qrt.numerics import Numerics


class Role(enum.Enum):
    """What the planner and the JIT may assume about a kernel."""

    PURE = "its outputs depend on its operands alone"
    ELEMENTWISE = "pure, and it maps operands of any shapes that broadcast, value by value"
    VIEW = "pure, and it returns strided views of its one operand without reading it"
    STATEFUL = "it has effects or hidden inputs, so it is never folded or dropped"


@dataclass(frozen=True, eq=False)
class Layer:
    """Calls kernel(params, *operands), or kernel(*operands) where there are no params.

    The kernel returns an array or a sequence of them. Each is reshaped to its entry in `shapes`,
    which is None where shapes depend on data.
    """

    kernel: Callable[..., Any]
    shapes: Sequence[Shape] | None
    params: Any = None
    operands: Sequence[int] = (0,)  # positions among the operator's inputs; omitted ones are None
    role: Role = Role.PURE
    multiply_adds: int = 0
    window_reads: int = 0  # the values that its windows cover, each time counted, but for products

    def run(self, *operands: np.ndarray | None) -> list[np.ndarray]:
        arguments = operands if self.params is None else (self.params, *operands)
        with np.errstate(all="ignore"):
            result = self.kernel(*arguments)
        results = result if isinstance(result, (tuple, list)) else [result]
        if self.shapes is None:
            return [np.asarray(array) for array in results]
        return [np.asarray(array).reshape(shape) for array, shape in zip(results, self.shapes)]


class Context(Protocol):
    """What the runtime lends to the Layers of one model."""

    model: Model
    numerics: Numerics
    resources: dict[Any, Any]  # variables and hash tables, emptied by a reset
    streams: dict[Operator, np.ndarray]  # of random operators: three uint64, zeroed by a reset

    def call(self, graph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run another graph of the model."""

    def output_shapes(self, graph: int, shapes: tuple[Shape, ...]) -> tuple[Shape, ...] | None:
        """What a graph gives for inputs of these shapes, or None if only a run tells."""


class NeedsData(Exception):
    """Configuring needs a value that only a run gives. The runtime asks again when it has it."""


@dataclass(frozen=True, eq=False)
class Node:
    """An operator among its tensors.

    Inputs have this plan's shapes, and `data` where their values are already known. Outputs are
    as the file has them: their types and quantization hold, their shapes may be stale.
    """

    operator: Operator
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    context: Context

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def options(self) -> Mapping[str, Any]:
        return self.operator.options

    @property
    def numerics(self) -> Numerics:
        return self.context.numerics

    @property
    def output(self) -> Tensor:
        self.require(len(self.outputs) == 1, f"it needs one output, not {len(self.outputs)}")
        return self.outputs[0]

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int = 0, *, rank: int | None = None) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ModelError(f"input {position} is missing")
        if rank is not None and len(tensor.shape) != rank:
            raise ModelError(f"input {position} must have rank {rank}, but is {tensor}")
        return tensor

    def value(self, position: int) -> np.ndarray:
        """An input's values. If they are no constant, the operator is configured in each run."""
        data = self.input(position).data
        if data is None:
            raise NeedsData
        return data

    def integers(self, position: int) -> tuple[int, ...]:
        value = self.value(position)
        self.require(value.dtype.kind in "iu", f"input {position} must hold integers")
        return tuple(value.ravel().tolist())

    def axis(self, axis: int, rank: int) -> int:
        self.require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
        return axis % rank

    def quantization(self, tensor: Tensor) -> Quantization:
        """The per-tensor quantization that an integer kernel needs of an activation."""
        quantization = tensor.quantization
        if quantization is None or not quantization.per_tensor:
            raise ModelError(f"tensor {tensor.name!r} needs one scale and zero point")
        if quantization.scale == 0:  # which the loader lets pass, for weights that are all zero
            raise ModelError(f"tensor {tensor.name!r} needs a positive scale")
        return quantization

    def require(self, condition: object, problem: str) -> None:
        """The runtime adds which operator it was."""
        if not condition:
            raise ModelError(problem)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{what} is not supported")
