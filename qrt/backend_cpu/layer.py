"""A Layer is an operator configured for its shapes; a Node is what configuring it starts from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from qrt.errors import ModelError, UnsupportedError
from qrt.graph import Model, Operator, Quantization, Shape, Tensor, extents
from qrt.graph.extents import Condition, Size
from qrt.graph.state import StateLayout, state_layout
from qrt.numerics import Numerics, profile_named

LARGEST_COUNT = 2**22
"""Up to here, float32 gives the sums and rounded quotients of whole numbers that integers give."""


class Role(enum.Enum):
    """What the planner and the JIT may assume about a kernel."""

    PURE = "its outputs depend on its operands alone"
    ELEMENTWISE = "pure, and it maps operands of any shapes that broadcast, value by value"
    VIEW = "pure, and it returns strided views of its one operand without reading it"
    STATEFUL = "it has effects or hidden inputs, so it is never folded or dropped"


class Recipe(enum.Enum):
    WEIGHT_ONLY = "the file dequantizes the weights before the operator"
    DYNAMIC_RANGE = "the operator takes them as they are"


NARROW = "qrt.narrow"
"""The option that planning gives an operator whose weights are to stay narrow: their Recipe."""


@dataclass(frozen=True, eq=False)
class Layer:
    """Calls kernel(params, *operands), or kernel(*operands) where there are no params.

    The kernel returns an array or a sequence of them. Each is reshaped to its entry in `shapes`,
    which may hold live extents, and is None where shapes depend on data and have no capacity.
    """

    kernel: Callable[..., Any]
    shapes: Sequence[Shape] | None
    params: Any = None
    operands: Sequence[int] = (0,)  # positions among the operator's inputs; omitted ones are None
    role: Role = Role.PURE
    multiply_adds: int = 0
    window_reads: int = 0  # the values that its windows cover, each time counted, but for products
    known_results: Mapping[int, np.ndarray] = field(default_factory=dict)  # constants, by position
    takes_environment: bool = False  # as the kernel's keyword argument

    def run(
        self, *operands: np.ndarray | None, environment: Environment | None = None
    ) -> list[np.ndarray]:
        arguments = operands if self.params is None else (self.params, *operands)
        keywords = {"environment": environment} if self.takes_environment else {}
        with np.errstate(all="ignore"):
            result = self.kernel(*arguments, **keywords)
        results = result if isinstance(result, (tuple, list)) else [result]
        if self.shapes is None:
            return [np.asarray(array) for array in results]
        return [np.asarray(array).reshape(shape) for array, shape in zip(results, self.shapes)]


class Context(NamedTuple):
    """What the Layers of one model are configured in."""

    model: Model
    numerics: Numerics
    state: StateLayout

    @classmethod
    def of(cls, model: Model, numerics: str = "tflite") -> Context:
        """With the state as the file has it."""
        return cls(model, profile_named(numerics), state_layout(model))


class Environment(Protocol):
    """What a run lends to a kernel that needs more than its operands."""

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:
        """Those of the state's layout, by name."""

    @property
    def resources(self) -> dict[Any, Any]:
        """Hash tables, and the resource variables whose shapes may change."""

    def call(self, graph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run another graph of the model."""


class Body(Protocol):
    """A called graph, configured for its operands."""

    @property
    def outputs(self) -> list[Tensor] | None:
        """None unless each has a shape or a capacity."""


class Planning(Protocol):
    """What a Node can ask of the plan that it is part of.

    All but the first raise NeedsData in a plan that has no live extents.
    """

    def configure(self, graph: int, operands: Sequence[Tensor]) -> Body | None:
        """None if the graph cannot take these operands."""

    def values(self, tensor: Tensor) -> Sequence[Size]:
        """Those of a small integer tensor that is no constant, or of its cast to floats."""

    def last_value(self, tensor: Tensor) -> Size:
        """Of a vector of integers that is no constant."""

    def variable(self, low: int, high: int) -> Size:
        """A new live extent, which the operator's native code must store."""

    def guess_capacity(self, least: int) -> int:
        """For an extent that has no bound. A run that outgrows it is repeated with a larger one."""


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
    planning: Planning | None = None  # None during a run, when every input has its data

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

    def sizes(self, position: int) -> tuple[Size, ...]:
        """As `integers`, but with live extents for values that the graph computes."""
        tensor = self.input(position)
        if tensor.data is not None:
            return self.integers(position)
        self.require(tensor.dtype.kind in "iu", f"input {position} must hold integers")
        return self._traced(tensor)

    def whole_number(self, position: int) -> Size:
        """A scalar as a size. A float must be known to be one, and small enough to count with."""
        tensor = self.input(position)
        if tensor.data is None:
            return self._traced(tensor)[0]
        value = tensor.data.item()
        if isinstance(value, float) and not (value.is_integer() and abs(value) <= LARGEST_COUNT):
            raise NeedsData
        return int(value)

    def _traced(self, tensor: Tensor) -> tuple[Size, ...]:
        if self.planning is None:
            raise NeedsData
        return tuple(self.planning.values(tensor))

    def counted(self, most: Size) -> Size:
        """A size from 0 to `most`, which the kernel finds out as it runs."""
        if self.planning is None:
            raise NeedsData
        return extents.capacity(most) and self.planning.variable(0, extents.capacity(most))

    def bounded(self, size: Size, low: Size, high: Size, problem: str) -> Size:
        """Require `low <= size <= high`, and give the size with those bounds."""
        self.require(size >= low, problem)
        self.require(size <= high, problem)
        return extents.within(size, extents.bounds(low)[0], extents.bounds(high)[1])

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
        """The runtime adds which operator it was. A condition on live extents becomes a guard."""
        if isinstance(condition, Condition):
            extents.guard(condition)
        elif not condition:
            raise ModelError(problem)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{what} is not supported")
