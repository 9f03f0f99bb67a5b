"""Operators that read their input at indices."""

from __future__ import annotations

from qrt.backend_cpu.checks import (
    index_input,
    moved_input,
    require_same_shape,
    shaped_input,
    valid_shape,
    with_size,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import Trait, operator
from qrt.cker.tensor import gather


@operator("GATHER", traits=Trait.MOVES_DATA | Trait.LOOKUP | Trait.DYNAMIC_RANGE)
def configure_gather(node: Node) -> Layer:
    shape, indices = moved_input(node).shape, index_input(node, 1).shape
    axis = node.axis(node.options.get("axis", 0), len(shape))
    batch_dims = node.options.get("batch_dims", 0)
    batch_dims += len(indices) if batch_dims < 0 else 0
    node.require(0 <= batch_dims <= axis, f"batch_dims {batch_dims} is not within axis {axis}")
    require_same_shape(
        node, shape[:batch_dims], indices[:batch_dims], "the batch axes differ in size"
    )
    gathered = valid_shape(node, with_size(shape, axis, *indices[batch_dims:]))
    return Layer(gather.gather, [gathered], gather.GatherParams(axis, batch_dims), (0, 1))


@operator("GATHER_ND", traits=Trait.MOVES_DATA | Trait.LOOKUP)
def configure_gather_nd(node: Node) -> Layer:
    shape, indices = moved_input(node).shape, index_input(node, 1).shape
    fits = indices and indices[-1] <= len(shape)
    node.require(fits, f"the indices' last axis must hold at most {len(shape)} coordinates")
    gathered = valid_shape(node, indices[:-1] + shape[indices[-1] :])
    return Layer(gather.gather_nd, [gathered], operands=(0, 1))


@operator("REVERSE_SEQUENCE")
def configure_reverse_sequence(node: Node) -> Layer:
    shape = moved_input(node).shape
    batch, time = (node.axis(node.options.get(f"{n}_dim", 0), len(shape)) for n in ("batch", "seq"))
    node.require(batch != time, f"axis {batch} cannot be both the batch and the sequence")
    index_input(node, 1)
    shaped_input(node, 1, (shape[batch],))
    params = gather.ReverseSequenceParams(batch, time)
    return Layer(gather.reverse_sequence, [shape], params, (0, 1))
