"""Rules that turn a Layer's Params into Ops. Each module registers its own on import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from qrt import on_demand
from qrt.backend_cpu.control import flow
from qrt.backend_cpu.layer import Layer, Role
from qrt.cker.nn.matmul import batch_matmul
from qrt.cker.tensor.concatenation import concatenate
from qrt.cker.tensor.views import slices
from qrt.compiler.lowering import (  # noqa: F401
    convolution,
    division,
    elementwise,
    movement,
    products,
    quantized,
    reductions,
    softmax,
    tables,
)
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reusable import Origin
from qrt.compiler.lowering.rules import (
    LIVE_RULES,
    NATIVE_TYPES,
    RULES,
    UNSIGNED_RULES,
    WIDE_UNSIGNED,
    require,
)
from qrt.compiler.memory.composition import memory_order
from qrt.compiler.memory.views import View
from qrt.graph import Shape, Tensor
from qrt.graph.extents import capacity, is_live

if TYPE_CHECKING:
    from qrt.compiler.lowering import attention as attention_rule
    from qrt.compiler.lowering import other_rules  # noqa: F401
else:
    attention_rule = on_demand.Module("qrt.compiler.lowering.attention")

__all__ = ["Lowering", "lower_layer"]

_MOST_AXES = 8
_CALLING = (flow.call, flow.branch, flow.loop)  # They pass tensors on, whatever those hold.


def lower_layer(
    lowering: Lowering, layer: Layer, operands: Sequence[View | None], outputs: Sequence[Tensor]
) -> list[View] | None:
    """Add the Ops of one Layer, and give its results. None if it has to run in NumPy."""
    if layer.kernel not in RULES:
        on_demand.module("qrt.compiler.lowering.other_rules")
    lowering.outputs = outputs
    if layer.role is not Role.VIEW and layer.kernel not in _CALLING:
        operands = [x and lowering.reusable.in_frames.get(x, x) for x in operands]
    with lowering.attempt():
        if layer.kernel in _CALLING:
            return list(RULES[layer.kernel](lowering, layer.params, *operands))  # type: ignore[arg-type]
        _require_ordinary(lowering, layer, [x for x in operands if x], outputs)
        results = _results(lowering, layer, operands)
        require([view.dtype for view in results] == [tensor.dtype for tensor in outputs])
        results = [lowering.reshape(view, *tensor.shape) for view, tensor in zip(results, outputs)]
        lowering.read_at_live_offsets.update(x.buffer for x in results if is_live([x.offset]))
        if layer.role is not Role.VIEW and len(results) == 1:
            origin = Origin(results[0], layer, [x for x in operands if x], lowering.operator)
            lowering.reusable.origins.setdefault(origin.result.buffer, origin)
        return results
    return None


def _require_ordinary(
    lowering: Lowering, layer: Layer, operands: Sequence[View], outputs: Sequence[Tensor]
) -> None:
    """What every rule may take for granted."""
    tensors: list[View | Tensor] = [*operands, *outputs]
    takes_unsigned = layer.role is Role.VIEW or layer.kernel in UNSIGNED_RULES
    types = NATIVE_TYPES + WIDE_UNSIGNED if takes_unsigned else NATIVE_TYPES
    require(all(x.dtype in types and len(x.shape) <= _MOST_AXES for x in tensors))
    # Only the parts of a concatenation or of a split may be empty.
    require(layer.kernel is concatenate or all(capacity(x.size) for x in operands))
    require(layer.kernel is slices or all(capacity(x.size) for x in outputs))
    # A variable tensor changes in place, so only its own operator knows which value it means.
    require(layer.role is Role.STATEFUL or not any(view.buffer.is_state for view in operands))
    require(not lowering.is_live or layer.role is Role.ELEMENTWISE or layer.kernel in LIVE_RULES)


def _results(lowering: Lowering, layer: Layer, operands: Sequence[View | None]) -> list[View]:
    views = [operand for operand in operands if operand]
    if layer.role is Role.ELEMENTWISE and (axes := _memory_order(views, lowering.output.shape)):
        return [_in_memory_order(lowering, layer, views, axes)]
    return _by_rule(lowering, layer, operands)


def _memory_order(operands: Sequence[View], shape: Shape) -> list[int] | None:
    """The axes as they lie in memory, if all the operands of full size are transposed alike."""
    whole = [x for x in operands if x.without_repeats().shape == shape]
    if not whole or any(x.streams for x in whole) or any(x.is_live for x in operands):
        return None
    axes = memory_order(whole[0])
    return axes if all(x.transpose(axes).is_dense for x in whole) else None


def _in_memory_order(
    lowering: Lowering, layer: Layer, operands: Sequence[View], axes: Sequence[int]
) -> View:
    """The result stays transposed too, so transposes on both sides of the Layer cost nothing."""
    shape = lowering.output.shape
    output = replace(lowering.output, shape=tuple(shape[axis] for axis in axes))
    padded = (x.regrouped(*[1] * (len(shape) - len(x.shape)), *x.shape) for x in operands)
    turned = (x.transpose(axes) for x in padded)
    # Regrouping gives axes of size 1 their usual strides, so that an operand's Table is found.
    with lowering.making(output):
        (result,) = _by_rule(lowering, layer, [x.regrouped(*x.shape) for x in turned])
    return lowering.reshape(result, *output.shape).transpose(np.argsort(axes).tolist())


def _by_rule(lowering: Lowering, layer: Layer, operands: Sequence[View | None]) -> list[View]:
    views = [operand for operand in operands if operand]
    if layer.role is Role.ELEMENTWISE and (table := tables.tabulate(lowering, layer, views)):
        return [tables.lower_table(lowering, layer, views, table)]
    if layer.kernel is batch_matmul and (
        result := attention_rule.fused(lowering, layer.params, *views)
    ):
        return [result]
    require(layer.kernel in RULES)
    results = RULES[layer.kernel](lowering, layer.params, *operands)
    return [results] if isinstance(results, View) else list(results)
