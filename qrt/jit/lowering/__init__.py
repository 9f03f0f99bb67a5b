"""Rules that turn a Layer's Params into Ops. Each module registers its own on import."""

from __future__ import annotations

from collections.abc import Sequence

from qrt import on_demand
from qrt.backend_cpu.layer import Layer, Role
from qrt.graph import Tensor
from qrt.jit.lowering import movement, tables
from qrt.jit.lowering.context import NATIVE_TYPES, RULES, Lowering, require
from qrt.plan.memory import View

__all__ = ["Lowering", "lower_layer"]

_MOST_AXES = 8


def lower_layer(
    lowering: Lowering,
    index: int,
    layer: Layer,
    operands: Sequence[View | None],
    outputs: Sequence[Tensor],
) -> list[View] | None:
    """Add the Ops of one Layer, and give its results. None if it has to run in NumPy."""
    lowering.operator, lowering.outputs = index, outputs
    if layer.role is not Role.VIEW:
        operands = [operand and lowering.current(operand) for operand in operands]
    views = [operand for operand in operands if operand]
    tensors: list[View | Tensor] = [*views, *outputs]
    with lowering.attempt():
        require(all(x.dtype in NATIVE_TYPES and len(x.shape) <= _MOST_AXES for x in tensors))
        require(all(x.size for x in tensors))
        require(layer.role is Role.STATEFUL or not any(view.buffer.is_state for view in views))
        results = _results(lowering, layer, operands)
        require([view.dtype for view in results] == [tensor.dtype for tensor in outputs])
        return [lowering.reshape(view, *tensor.shape) for view, tensor in zip(results, outputs)]
    return None


def _results(lowering: Lowering, layer: Layer, operands: Sequence[View | None]) -> list[View]:
    views = [operand for operand in operands if operand]
    if layer.role is Role.VIEW:
        return movement.views_of(lowering, layer, views[0])
    if layer.role is Role.ELEMENTWISE and (table := tables.tabulate(lowering, layer, views)):
        return [tables.lower_table(lowering, layer, views, table)]
    on_demand.every_module(__name__)
    require(layer.kernel in RULES)
    results = RULES[layer.kernel](lowering, layer.params, *operands)
    return [results] if isinstance(results, View) else list(results)
