"""Operators whose outputs are strided views of their input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from qrt.backend_cpu.checks import (
    index_input,
    integers_of,
    moved_input,
    scalar_input,
    valid_shape,
    with_size,
)
from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.backend_cpu.registry import operator
from qrt.cker.tensor import gather, views
from qrt.graph import MAX_RANK, Shape

WHOLE = slice(None)


def _reshaped(node: Node, shape: Iterable[int]) -> Layer:
    return Layer(views.identity, [valid_shape(node, shape)], role=Role.VIEW)


def _infer_one_size(node: Node, sizes: Sequence[int], inferred: int) -> Shape:
    node.require(sizes.count(-1) <= 1, f"only one size in {list(sizes)} may be -1")
    return tuple(inferred if size == -1 else size for size in sizes)


@operator("RESHAPE")
def configure_reshape(node: Node) -> Layer:
    x, given = moved_input(node), node.optional(1)
    if given is not None and len(given.shape) == 1 and given.dtype.kind == "i":
        node.require(given.size <= MAX_RANK, f"rank {given.size} is more than {MAX_RANK}")
        sizes = node.integers(1)
    else:
        sizes = tuple(map(int, node.options.get("new_shape", ())))
        sizes = () if sizes == (0,) else sizes  # how early converters wrote rank 0
    # Where an empty axis is given, the other axes still settle the one to infer.
    total = math.prod(filter(None, x.shape)) if 0 in sizes else x.size
    shape = _infer_one_size(node, sizes, total // math.prod(size for size in sizes if size > 0))
    node.require(math.prod(shape) == x.size, f"{x.size} values do not fill shape {list(sizes)}")
    return _reshaped(node, shape)


@operator("SQUEEZE")
def configure_squeeze(node: Node) -> Layer:
    shape = moved_input(node).shape
    ones = {axis for axis, size in enumerate(shape) if size == 1}
    axes = {node.axis(axis, len(shape)) for axis in node.options.get("squeeze_dims", ())} or ones
    node.require(axes <= ones, f"axes {sorted(axes - ones)} do not have size 1")
    return _reshaped(node, (size for axis, size in enumerate(shape) if axis not in axes))


@operator("EXPAND_DIMS")
def configure_expand_dims(node: Node) -> Layer:
    shape = moved_input(node).shape
    axis = node.axis(integers_of(node, 1, 1)[0], len(shape) + 1)
    return _reshaped(node, (*shape[:axis], 1, *shape[axis:]))


@operator("DENSIFY")
def configure_densify(node: Node) -> Layer:
    """The loader has made every constant dense."""
    return _reshaped(node, moved_input(node).shape)


@operator("TRANSPOSE")
def configure_transpose(node: Node) -> Layer:
    shape = moved_input(node).shape
    order = tuple(node.axis(axis, len(shape)) for axis in integers_of(node, 1, len(shape)))
    node.require(len(set(order)) == len(order), f"{list(order)} is not a permutation")
    params = views.TransposeParams(shape, order)
    return Layer(views.transpose, [tuple(shape[axis] for axis in order)], params, role=Role.VIEW)


def _block_size(node: Node) -> int:
    block = node.options.get("block_size", 0)
    node.require(block > 0, f"the block size is {block}")
    return block


def _swap_blocks(node: Node, split: Shape, shape: Shape) -> Layer:
    params = views.TransposeParams(valid_shape(node, split), (0, 1, 3, 2, 4, 5))
    return Layer(views.transpose, [valid_shape(node, shape)], params, role=Role.VIEW)


@operator("DEPTH_TO_SPACE")
def configure_depth_to_space(node: Node) -> Layer:
    (batch, height, width, depth), block = moved_input(node, rank=4).shape, _block_size(node)
    channels, left_over = divmod(depth, block * block)
    node.require(not left_over, f"{depth} channels do not fill blocks of {block} by {block}")
    split = (batch, height, width, block, block, channels)
    return _swap_blocks(node, split, (batch, height * block, width * block, channels))


@operator("SPACE_TO_DEPTH")
def configure_space_to_depth(node: Node) -> Layer:
    (batch, height, width, depth), block = moved_input(node, rank=4).shape, _block_size(node)
    node.require(height % block == width % block == 0, f"blocks of {block} do not tile the input")
    rows, columns = height // block, width // block
    split = (batch, rows, block, columns, block, depth)
    return _swap_blocks(node, split, (batch, rows, columns, block * block * depth))


def _sliced(shapes: Sequence[Shape], pieces: Iterable[Iterable[slice]]) -> Layer:
    params = views.SliceParams(tuple(map(tuple, pieces)))
    return Layer(views.slices, shapes, params, role=Role.VIEW)


@operator("SLICE")
def configure_slice(node: Node) -> Layer:
    shape, piece = moved_input(node).shape, []
    sizes, start = integers_of(node, 2, len(shape)), index_input(node, 1)
    if start.data is None and start.shape == (len(shape),) and -1 not in sizes:
        # Only the place waits for a run, so what follows can still be planned.
        params = gather.WindowParams(valid_shape(node, sizes))
        return Layer(gather.window, [params.shape], params, (0, 1))
    for begin, size, extent in zip(integers_of(node, 1, len(shape)), sizes, shape):
        end = extent if size == -1 else begin + size
        node.require(0 <= begin <= end <= extent, f"{begin}:{end} is outside an axis of {extent}")
        piece.append(slice(begin, end))
    return _sliced([tuple(part.stop - part.start for part in piece)], [piece])


@operator("STRIDED_SLICE")
def configure_strided_slice(node: Node) -> Layer:
    """A Python subscript, with a bit in each mask for each of its entries."""
    extents = moved_input(node).shape
    begins = node.integers(1)
    ends, strides = (integers_of(node, position, len(begins)) for position in (2, 3))
    node.require(len(begins) < 32, "the masks cover at most 31 indices")
    no_begin, no_end, ellipsis, new_axis, shrink = (
        [node.options.get(f"{mask}_mask", 0) >> entry & 1 for entry in range(len(begins))]
        for mask in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    node.require(sum(ellipsis) <= 1, "only one index may be an ellipsis")
    unnamed = max(0, len(extents) - sum(not (a or b) for a, b in zip(ellipsis, new_axis)))
    piece: list[slice] = []
    shape: list[int] = []
    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides)):
        if ellipsis[entry]:
            shape += extents[len(piece) :][:unnamed]
            piece += [WHOLE] * unnamed
        elif new_axis[entry]:
            shape.append(1)
        elif len(piece) < len(extents):
            node.require(stride != 0, "a stride is 0")
            extent = extents[len(piece)]
            start = slice(None if no_begin[entry] else begin, None, stride).indices(extent)[0]
            if shrink[entry]:
                node.require(0 <= start < extent, f"index {begin} is outside an axis of {extent}")
                piece.append(slice(start, start + 1))
                continue
            end += start if node.options.get("offset") else 0
            stop = slice(None, None if no_end[entry] else end, stride).indices(extent)[1]
            length = len(range(start, stop, stride))
            shape.append(length)
            piece.append(slice(start, None if stop < 0 else stop, stride) if length else slice(0))
    return _sliced([valid_shape(node, (*shape, *extents[len(piece) :]))], [piece])


@operator("REVERSE_V2")
def configure_reverse(node: Node) -> Layer:
    shape = moved_input(node).shape
    axes = [node.axis(axis, len(shape)) for axis in node.integers(1)]
    node.require(len(set(axes)) == len(axes), f"axes {axes} name one twice")
    piece = (slice(None, None, -1) if axis in axes else WHOLE for axis in range(len(shape)))
    return _sliced([shape], [piece])


def _split(shape: Shape, axis: int, sizes: Sequence[int], *, keep_axis: bool = True) -> Layer:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    shapes = [with_size(shape, axis, *[size] * keep_axis) for size in sizes]
    return _sliced(shapes, ([WHOLE] * axis + [slice(*ends)] for ends in bounds))


@operator("SPLIT", typed_input=1)
def configure_split(node: Node) -> Layer:
    shape, count = moved_input(node, 1).shape, len(node.outputs)
    axis = node.axis(integers_of(node, 0, 1)[0], len(shape))
    node.require(shape[axis] % count == 0, f"{shape[axis]} does not split into {count} equal parts")
    return replace(_split(shape, axis, [shape[axis] // count] * count), operands=(1,))


@operator("SPLIT_V")
def configure_split_v(node: Node) -> Layer:
    shape, given = moved_input(node).shape, integers_of(node, 1, len(node.outputs))
    axis = node.axis(integers_of(node, 2, 1)[0], len(shape))
    sizes = _infer_one_size(node, given, shape[axis] - sum(size for size in given if size > 0))
    adds_up = sum(sizes) == shape[axis] and min(sizes) >= 0
    node.require(adds_up, f"sizes {list(given)} do not add up to {shape[axis]}")
    return _split(shape, axis, sizes)


@operator("UNPACK")
def configure_unpack(node: Node) -> Layer:
    shape, count = moved_input(node).shape, len(node.outputs)
    axis = node.axis(node.options.get("axis", 0), len(shape))
    node.require(shape[axis] == count, f"an axis of {shape[axis]} does not give {count} outputs")
    return _split(shape, axis, [1] * count, keep_axis=False)


@operator("TILE")
def configure_tile(node: Node) -> Layer:
    shape = moved_input(node).shape
    counts = valid_shape(node, integers_of(node, 1, len(shape)))
    tiled = valid_shape(node, (count * size for count, size in zip(counts, shape)))
    if 0 in tiled:  # leave out repeats that nothing limits
        counts = tuple(min(count, 1) for count in counts)
    params = views.BroadcastParams(
        tuple(itertools.chain(*((1, size) for size in shape))),
        tuple(itertools.chain(*zip(counts, shape))),
    )
    return Layer(views.broadcast, [tiled], params, role=Role.VIEW)


@operator("FILL", typed_input=1)
def configure_fill(node: Node) -> Layer:
    scalar_input(node, 1)
    shape = valid_shape(node, node.integers(0))
    return Layer(views.broadcast, [shape], views.BroadcastParams((), shape), (1,), Role.VIEW)


@operator("BROADCAST_TO")
def configure_broadcast_to(node: Node) -> Layer:
    shape, target = moved_input(node).shape, valid_shape(node, node.integers(1))
    fits = all(size in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1]))
    node.require(fits and len(shape) <= len(target), f"it does not broadcast to {list(target)}")
    return Layer(views.broadcast, [target], views.BroadcastParams(shape, target), role=Role.VIEW)
