"""The checked operands of the recurrent operators, and the products that their weights make."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.backend_cpu.layer import Node
from qrt.backend_cpu.registry import Trait
from qrt.cker.arithmetic.rescale import Rescale, Rounding
from qrt.cker.eltwise import EltwiseParams
from qrt.cker.recurrent.cells import TANH, Activation, Dense
from qrt.errors import ModelError
from qrt.graph import Shape, Tensor

TRAITS = Trait.RECURRENT | Trait.DYNAMIC_RANGE
REAL_WEIGHTS = ("float32", "int8", "uint8")  # beside float activations; bytes are dynamic-range


@dataclass(frozen=True)
class Extent:
    """How a sequence is laid out. Rank 2 is a single step."""

    outer: Shape  # without the channels
    time_major: bool

    @property
    def batch(self) -> int:
        return self.outer[-1 if self.time_major else 0]

    def multiply_adds(self, *weights: Tensor) -> int:
        return math.prod(self.outer) * sum(tensor.size for tensor in weights)


def extent_of(node: Node, rank: int) -> Extent:
    return Extent(node.input(0, rank=rank).shape[:-1], rank == 2 or node.options["time_major"])


def operand(node: Node, position: int, shape: Sequence[int | None], types: Sequence[str]) -> Tensor:
    """An input of this shape, in which None is any size but zero, and of one of these types."""
    tensor = node.input(position, rank=len(shape))
    fits = all(
        size > 0 if want is None else size == want for size, want in zip(tensor.shape, shape)
    )
    if not fits or tensor.type not in types:
        sizes = ", ".join("n" if size is None else str(size) for size in shape)
        raise ModelError(f"input {position} must be {' or '.join(types)} [{sizes}], not {tensor}")
    return tensor


def weights(node: Node, position: int, shape: Sequence[int | None], types: Sequence[str]) -> Tensor:
    """An operand whose values go into Params."""
    tensor = operand(node, position, shape, types)
    node.value(position)
    return tensor


def optional_weights(
    node: Node, position: int, shape: Sequence[int | None], types: Sequence[str]
) -> Tensor | None:
    return node.optional(position) and weights(node, position, shape, types)


def state(node: Node, position: int, batch: int, width: int, type_name: str) -> Tensor:
    tensor = node.input(position)
    node.require(tensor.is_variable, f"input {position} holds state, so it must be a variable")
    node.require(tensor.type == type_name, f"input {position} must be {type_name}, not {tensor}")
    node.require(
        tensor.size == batch * width and (batch or tensor.shape == (0, width)),
        f"the state in input {position} is {tensor}, but a batch of {batch} needs "
        f"[{batch}, {width}]: a model with state runs only at the batch size that it was built for",
    )
    return tensor


def stored(tensor: Tensor) -> np.ndarray:
    assert tensor.data is not None
    return tensor.data


def signed(tensor: Tensor) -> np.ndarray:
    """Old converters labelled their signed dynamic-range weights uint8."""
    return stored(tensor).view(np.int8) if tensor.type == "uint8" else stored(tensor)


def scale_of(node: Node, tensor: Tensor) -> np.float32:
    return np.float32(node.quantization(tensor).scale)


def zero_point_of(node: Node, tensor: Tensor) -> int:
    zero_point = node.quantization(tensor).zero_point
    node.require(abs(zero_point) <= 2**15, f"tensor {tensor.name!r} has zero point {zero_point}")
    return zero_point


def row_scales(node: Node, tensors: Sequence[Tensor]) -> np.ndarray:
    """One float32 for each row of these symmetric tensors, stacked."""
    scales = []
    for tensor in tensors:
        given, rows = tensor.quantization, tensor.shape[0]
        by_row = given and given.scales.shape == (rows,) and not given.axis and not given.block_size
        if given is None or not (by_row or given.per_tensor):
            raise ModelError(f"tensor {tensor.name!r} needs one scale, or one for each row")
        scales.append(np.broadcast_to(given.scales.ravel(), rows))
    return np.concatenate(scales)


def real_values(node: Node, tensor: Tensor) -> np.ndarray:
    if tensor.type == "float32":
        return stored(tensor)
    return (signed(tensor).T.astype(np.float32) * row_scales(node, [tensor])).T


def dense(node: Node, matrices: Sequence[Tensor], biases: Sequence[Tensor | None] = ()) -> Dense:
    """The product with matrices that are stacked row on row."""
    given = [real_values(node, bias) for bias in biases if bias]
    bias = np.concatenate(given) if given else None
    if node.input().type != "float32" or any(matrix.type == "float32" for matrix in matrices):
        return Dense(np.concatenate([real_values(node, matrix) for matrix in matrices]), bias)
    stacked = np.concatenate([signed(matrix) for matrix in matrices])
    asymmetric = bool(node.options.get("asymmetric_quantize_inputs"))
    scales = row_scales(node, matrices)
    return Dense(stacked, bias, scales, asymmetric, node.numerics.hybrid_zero_point_last)


def rescale_by(node: Node, real: ArrayLike, rounding: Rounding = Rounding.DOUBLE) -> Rescale:
    bits = 14 if rounding is Rounding.WIDE else 30
    fits = np.all(np.greater_equal(real, 0) & np.less(real, 2.0**bits))
    node.require(fits, f"its scales give a multiplier outside [0, 2^{bits})")
    return Rescale.by(real, rounding)


def cell_activation(node: Node) -> Activation:
    name = node.options["fused_activation_function"]
    if name in ACTIVATION_RANGES:
        return EltwiseParams("clip", *ACTIVATION_RANGES[name])
    others: dict[str, Activation] = {
        "NONE": EltwiseParams("linear", 1.0),
        "TANH": TANH,
        "SIGN_BIT": "sign_bit",
    }
    if name not in others:
        raise node.unsupported(f"the activation {name}")
    return others[name]
