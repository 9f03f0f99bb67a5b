"""Operators that users write in Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrt.backend_cpu.checks import valid_shape
from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.backend_cpu.registry import operator, registrations
from qrt.backend_cpu.user_operators import user_operators
from qrt.errors import InputError
from qrt.graph import Shape, Tensor


@dataclass(frozen=True, eq=False)
class CustomOperator:
    """One use of a custom operator in a model, as its function sees it."""

    options: Mapping[str, Any]
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]


def register_operator(
    name: str,
    function: Callable[..., Any],
    *,
    shapes: Callable[[CustomOperator], Sequence[Shape]] | None = None,
) -> None:
    """Run the operator called `name` as `function(operator, *inputs)`, in models loaded from now.

    The function returns an array, or a tuple with one for each output. `shapes(operator)` returns
    the shape of each output. Without it, the operators that follow run in NumPy.
    """

    if not (isinstance(name, str) and callable(function) and (shapes is None or callable(shapes))):
        raise InputError("register_operator takes a name and a function, and a function as shapes")

    def configure(node: Node) -> Layer:
        use = CustomOperator(node.options, node.inputs, node.outputs)
        promised = None if shapes is None else [valid_shape(node, shape) for shape in shapes(use)]
        params = CustomParams(function, use, promised)
        return Layer(run_custom, promised, params, range(len(node.inputs)), Role.STATEFUL)

    registrations()  # or a kernel of qrt's with this name would later take the function's place
    operator(name)(configure)
    user_operators.add(name)


@dataclass(frozen=True, eq=False)
class CustomParams:
    function: Callable[..., Any]
    operator: CustomOperator
    shapes: Sequence[Shape] | None


def run_custom(params: CustomParams, *operands: np.ndarray | None) -> list[np.ndarray]:
    # Operands are views of the arena or the file, and the function may keep or change its arrays.
    copies = (None if operand is None else operand.copy() for operand in operands)
    returned = params.function(params.operator, *copies)
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    outputs = params.operator.outputs
    if len(results) != len(outputs):
        raise InputError(f"its function must return {len(outputs)} arrays, not {len(results)}")
    arrays = [_as_output(np.asarray(result), tensor) for result, tensor in zip(results, outputs)]
    found = [array.shape for array in arrays]
    if params.shapes is not None and found != params.shapes:
        raise InputError(f"its function returned shapes {found}, but promised {params.shapes}")
    return arrays


def _as_output(result: np.ndarray, tensor: Tensor) -> np.ndarray:
    if not np.can_cast(result.dtype, tensor.dtype, "same_kind"):
        raise InputError(f"its function returned {result.dtype} for an output of {tensor.type}")
    return result.astype(tensor.dtype)
