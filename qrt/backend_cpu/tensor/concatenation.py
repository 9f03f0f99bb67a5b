"""CONCATENATION and PACK."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.checks import moved_input, require_same_shape, valid_shape, with_size
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import BYTES, Trait, operator
from qrt.cker.tensor.concatenation import ConcatenateParams, concatenate, rescaling_table
from qrt.graph import Shape, Tensor


def _table(node: Node, x: Tensor) -> np.ndarray | None:
    if x.type not in BYTES or x.quantization is None or node.output.quantization is None:
        return None
    source, target = (
        (quantization.scale, quantization.zero_point)
        for quantization in (x.quantization, node.output.quantization)
    )
    return None if source == target else rescaling_table(x.dtype, *source, *target)


def _inputs(node: Node) -> list[Tensor]:
    return [moved_input(node, position) for position in range(max(1, len(node.inputs)))]


def _joined(node: Node, inputs: list[Tensor], shapes: list[Shape], axis: int) -> Layer:
    first = shapes[0]
    for position, shape in enumerate(shapes):
        problem = f"inputs 0 and {position} differ in shape outside axis {axis}"
        node.require(len(shape) == len(first), problem)
        require_same_shape(node, with_size(shape, axis), with_size(first, axis), problem)
    joined = valid_shape(node, with_size(first, axis, sum(shape[axis] for shape in shapes)))
    params = ConcatenateParams(axis, tuple(shapes), tuple(_table(node, x) for x in inputs))
    return Layer(concatenate, [joined], params, range(len(inputs)))


@operator("CONCATENATION", traits=Trait.MOVES_DATA)
def configure_concatenation(node: Node) -> Layer:
    if node.options.get("fused_activation_function", "NONE") != "NONE":
        raise node.unsupported("a fused activation")
    inputs = _inputs(node)
    shapes = [x.shape or (1,) for x in inputs]
    return _joined(node, inputs, shapes, node.axis(node.options.get("axis", 0), len(shapes[0])))


@operator("PACK", traits=Trait.MOVES_DATA)
def configure_pack(node: Node) -> Layer:
    inputs = _inputs(node)
    axis = node.axis(node.options.get("axis", 0), len(inputs[0].shape) + 1)
    return _joined(node, inputs, [(*x.shape[:axis], 1, *x.shape[axis:]) for x in inputs], axis)
