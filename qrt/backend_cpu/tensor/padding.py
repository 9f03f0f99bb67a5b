"""Operators that pad, crop or spread out their input."""

from __future__ import annotations

import itertools
import math

import numpy as np

from qrt.backend_cpu.checks import (
    integers_of,
    moved_input,
    real_zero,
    scalar_input,
    sizes_of,
    valid_shape,
)
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import Trait, operator
from qrt.cker.tensor import padding
from qrt.cker.tensor.views import TransposeParams
from qrt.graph import Shape
from qrt.graph.extents import capacities, is_live, maximum


def _widths(node: Node, position: int, axes: int) -> padding.Widths:
    flat = sizes_of(node, position, 2 * axes)
    node.require(min(capacities(flat), default=0) >= 0, f"input {position} has a negative width")
    flat = tuple(valid_shape(node, [width])[0] if is_live([width]) else width for width in flat)
    return tuple(zip(flat[::2], flat[1::2]))


def spread_layer(node: Node, params: padding.SpreadParams, value_position: int) -> Layer:
    scalar_input(node, value_position)
    node.require(min(params.dilations, default=1) > 0, "a dilation is less than 1")
    shape = valid_shape(node, params.output_shape(moved_input(node).shape))
    return Layer(padding.spread, [shape], params, (0, value_position))


@operator("PAD", traits=Trait.MOVES_DATA | Trait.SCALE_EQUIVARIANT)
@operator("PADV2", traits=Trait.MOVES_DATA)
def configure_pad(node: Node) -> Layer:
    shape = moved_input(node).shape
    widths = _widths(node, 1, len(shape))
    value = real_zero(node) if node.optional(2) is None else scalar_input(node, 2).data
    if value is None:
        return spread_layer(node, padding.SpreadParams(widths, (1,) * len(shape)), 2)
    padded = valid_shape(node, padding.padded_shape(shape, widths))
    return Layer(padding.pad, [padded], padding.PadParams(widths, value.reshape(())))


@operator("DILATE")
def configure_dilate(node: Node) -> Layer:
    rank = len(node.input().shape)
    return spread_layer(node, padding.SpreadParams(((0, 0),) * rank, integers_of(node, 1, rank)), 2)


@operator("MIRROR_PAD", traits=Trait.MOVES_DATA)
def configure_mirror_pad(node: Node) -> Layer:
    shape = moved_input(node).shape
    widths, repeat_edge = _widths(node, 1, len(shape)), node.options.get("mode") == "SYMMETRIC"
    for size, sides in zip(shape, widths):
        most = size if repeat_edge else maximum(size - 1, 0)
        widest = maximum(*sides)
        node.require(widest <= most, f"an axis of {size} cannot mirror {widest} values")
    padded = valid_shape(node, padding.padded_shape(shape, widths))
    return Layer(padding.mirror_pad, [padded], padding.MirrorPadParams(widths, repeat_edge))


def _blocks(node: Node) -> tuple[Shape, Shape, padding.Widths]:
    """The input's shape, and for each axis after the batch its block size and its two widths."""
    shape, blocks = moved_input(node).shape, node.integers(1)
    trailing = len(shape) - 1 - len(blocks)
    node.require(trailing >= 0, f"{len(blocks)} block sizes are too many")
    node.require(min(blocks, default=1) > 0, "a block size is less than 1")
    blocks, widths = valid_shape(node, blocks), _widths(node, 2, len(blocks))
    return shape, blocks + (1,) * trailing, widths + ((0, 0),) * trailing


@operator("SPACE_TO_BATCH_ND", traits=Trait.MOVES_DATA)
def configure_space_to_batch(node: Node) -> Layer:
    (batch, *sizes), blocks, widths = _blocks(node)
    padded = valid_shape(node, (batch, *padding.padded_shape(tuple(sizes), widths)))[1:]
    for size, block in zip(padded, blocks):
        node.require(size % block == 0, f"blocks of {list(blocks)} do not tile {list(padded)}")
    counts = [size // block for size, block in zip(padded, blocks)]
    shape = valid_shape(node, (batch * math.prod(blocks), *counts))
    split = (batch, *itertools.chain(*zip(counts, blocks)))
    order = (*range(2, len(split), 2), 0, *range(1, len(split), 2))
    value = real_zero(node)
    if node.numerics.space_to_batch_pads_stored_zero and node.output.type == "int8":
        value = np.zeros_like(value)
    pad = padding.PadParams(((0, 0), *widths), value)
    params = padding.SpaceToBatchParams(pad, TransposeParams(split, order))
    return Layer(padding.space_to_batch, [shape], params)


@operator("BATCH_TO_SPACE_ND", traits=Trait.MOVES_DATA)
def configure_batch_to_space(node: Node) -> Layer:
    (stacked, *counts), blocks, crops = _blocks(node)
    batch, left_over = divmod(stacked, math.prod(blocks))
    node.require(left_over == 0, f"a batch of {stacked} does not fill blocks of {list(blocks)}")
    whole = valid_shape(node, (batch, *(count * block for count, block in zip(counts, blocks))))
    crop = [slice(before, size - after) for size, (before, after) in zip(whole[1:], crops)]
    shape = valid_shape(node, (batch, *(part.stop - part.start for part in crop)))
    axes = len(blocks)
    order = (axes, *itertools.chain(*((axes + 1 + axis, axis) for axis in range(axes))))
    unstack = TransposeParams((*blocks, batch, *counts), order)
    params = padding.BatchToSpaceParams(unstack, whole, (slice(None), *crop))
    return Layer(padding.batch_to_space, [shape], params)
