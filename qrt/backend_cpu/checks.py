"""The checks of shapes, types and options that operators have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from qrt.backend_cpu.layer import Node
from qrt.backend_cpu.registry import QUANTIZED
from qrt.errors import ModelError
from qrt.graph import MAX_RANK, Shape, Tensor, extents
from qrt.graph.extents import Condition, Extent, Size

# A bound this large comes from an integer type, and not from any tensor's size. That of a value
# which the run reads may have been divided since.
_UNBOUNDED, _UNBOUNDED_IF_READ = 2**28, 2**20
_LEAST_CAPACITY = 1024 + 16  # Rows that are a power of two apart would share cache sets.


def valid_shape(node: Node, sizes: Iterable[int]) -> Shape:
    """Sizes that come from a model's data or options, as a shape that an array can have."""
    shape = tuple(_live_size(node, x) if isinstance(x, Extent) else int(x) for x in sizes)
    most = extents.capacities(shape)
    node.require(len(shape) <= MAX_RANK, f"rank {len(shape)} is more than {MAX_RANK}")
    node.require(min(most, default=0) >= 0, f"shape {list(shape)} has a negative size")
    # Even an empty array needs strides that fit in 64 bits.
    fits = max(most, default=0) < 2**31 and math.prod(filter(None, most)) < 2**58
    node.require(fits, f"shape {list(shape)} is too large for a tensor")
    return shape


def _live_size(node: Node, size: Extent) -> Size:
    """With guards that it is not negative and, if nothing else bounds it, within a guess."""
    node.require(size >= 0, "a size is negative")
    unbounded = _UNBOUNDED_IF_READ if extents.is_read(size) else _UNBOUNDED
    if size.high < unbounded or node.planning is None:
        return extents.within(size, 0, size.high)
    capacity = node.planning.guess_capacity(max(_LEAST_CAPACITY, size.low))
    extents.guard(Condition(capacity - size, ">=", is_capacity=True))
    return extents.within(size, 0, capacity)


def require_same_shape(node: Node, a: Shape, b: Shape, problem: str) -> None:
    """`a == b` would guess that live extents differ. This guards that they are equal."""
    node.require(len(a) == len(b), problem)
    for size, other in zip(a, b):
        node.require(size == other, problem)


def common_shape(node: Node, shapes: Sequence[Shape], problem: str) -> Shape:
    """The shape that they broadcast to.

    A live extent is guessed to equal the other sizes on its axis, unless it is never above 1.
    """
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        candidates = [size for size in sizes if not extents.same(size, 1)] or [1]
        size = max(candidates, key=lambda x: (extents.capacity(x) > 1, not isinstance(x, Extent)))
        for other in candidates:
            is_broadcast = extents.capacity(other) == 1 and not extents.same(other, size)
            node.require(other == (1 if is_broadcast else size), problem)
        result.append(size)
    return tuple(result[::-1])


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def moved_input(node: Node, position: int = 0, *, rank: int | None = None) -> Tensor:
    """An input whose values reach the outputs, which must therefore have its type."""
    tensor = node.input(position, rank=rank)
    node.require(node.outputs, "it has no output")
    for output in node.outputs:
        if output.type != tensor.type:
            raise ModelError(f"input {position} is {tensor.type}, but it gives {output.type}")
    valid_shape(node, tensor.shape)
    return tensor


def index_input(node: Node, position: int, *, rank: int | None = None) -> Tensor:
    tensor = node.input(position, rank=rank)
    node.require(tensor.dtype.kind in "iu", f"input {position} must hold integers")
    return tensor


def integers_of(node: Node, position: int, count: int) -> tuple[int, ...]:
    return _counted(node, position, node.integers(position), count)


def sizes_of(node: Node, position: int, count: int) -> tuple[Size, ...]:
    return _counted(node, position, node.sizes(position), count)


def _counted(node: Node, position: int, values: tuple[Size, ...], count: int) -> tuple[Size, ...]:
    node.require(len(values) == count, f"input {position} needs {count} values, not {len(values)}")
    return values


def scalar_input(node: Node, position: int) -> Tensor:
    """A moved input that holds one value."""
    tensor = moved_input(node, position)
    node.require(tensor.size == 1, f"input {position} must hold one value, but is {tensor}")
    return tensor


def index_dtype(node: Node, position: int = 0) -> np.dtype:
    """The type of an output that holds sizes or indices."""
    node.require(position < len(node.outputs), f"output {position} is missing")
    dtype = node.outputs[position].dtype
    node.require(dtype.kind == "i", f"output {position} must hold integers")
    return dtype


def shaped_input(node: Node, position: int, shape: Shape) -> Tensor:
    tensor = node.input(position)
    require_same_shape(node, tensor.shape, shape, f"input {position} must have shape {list(shape)}")
    return tensor


def require_outputs(node: Node, *types: str | tuple[str, ...]) -> None:
    """For each output, its type or the types that it may have."""
    count = len(node.outputs)
    node.require(count == len(types), f"it has {count} outputs, not {len(types)}")
    for position, (output, allowed) in enumerate(zip(node.outputs, types)):
        if output.type not in ((allowed,) if isinstance(allowed, str) else allowed):
            raise node.unsupported(f"{output.type} as output {position}")


def real_zero(node: Node) -> np.ndarray:
    """What the output holds for 0: its zero point, or an empty string."""
    output = node.output
    if output.quantization is None or output.type not in QUANTIZED:
        return np.array(b"" if output.dtype == object else 0, output.dtype)
    zero_point, limits = output.quantization.zero_point, np.iinfo(output.dtype)
    node.require(limits.min <= zero_point <= limits.max, f"the zero point is no {output.type}")
    return np.array(zero_point, output.dtype)


def real_option(node: Node, name: str, default: float | None = None) -> float:
    """In float32. It is of a custom operator, whose options can be anything."""
    value = node.options.get(name, default)
    node.require(isinstance(value, (int, float)), f"option {name} must be a number, not {value!r}")
    return float(np.float32(value))


def count_option(node: Node, name: str, least: int, default: int | None = None) -> int:
    value = real_option(node, name, default)
    node.require(least <= value < 2**24, f"option {name} must be from {least} to 2^24, not {value}")
    return int(value)
