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
    sizes_of,
    valid_shape,
    with_size,
)
from qrt.backend_cpu.layer import Layer, NeedsData, Node, Role
from qrt.backend_cpu.registry import Trait, operator
from qrt.cker.tensor import gather, views
from qrt.cker.tensor.views import Span
from qrt.graph import MAX_RANK, Shape, extents
from qrt.graph.extents import Extent, Size


def _reshaped(node: Node, shape: Iterable[int]) -> Layer:
    return Layer(views.identity, [valid_shape(node, shape)], role=Role.VIEW)


def _infer_one_size(node: Node, sizes: Sequence[Size], inferred: Size) -> Shape:
    is_open = [extents.same(size, -1) for size in sizes]
    node.require(sum(is_open) <= 1, f"only one size in {list(sizes)} may be -1")
    return tuple(inferred if infers else size for size, infers in zip(sizes, is_open))


@operator("RESHAPE", traits=Trait.MOVES_DATA | Trait.SCALE_EQUIVARIANT)
def configure_reshape(node: Node) -> Layer:
    x, given = moved_input(node), node.optional(1)
    if given is not None and len(given.shape) == 1 and given.dtype.kind == "i":
        node.require(given.size <= MAX_RANK, f"rank {given.size} is more than {MAX_RANK}")
        sizes = node.sizes(1)
    else:
        sizes = tuple(map(int, node.options.get("new_shape", ())))
        sizes = () if sizes == (0,) else sizes  # how early converters wrote rank 0
    if extents.is_live((*sizes, *x.shape)):
        return _reshaped(node, _live_shape(node, sizes, x.size))
    # Where an empty axis is given, the other axes still settle the one to infer.
    total = math.prod(filter(None, x.shape)) if 0 in sizes else x.size
    shape = _infer_one_size(node, sizes, total // math.prod(size for size in sizes if size > 0))
    node.require(math.prod(shape) == x.size, f"{x.size} values do not fill shape {list(sizes)}")
    return _reshaped(node, shape)


def _live_shape(node: Node, sizes: Sequence[Size], total: Size) -> Shape:
    # The values to reshape bound a size that the run reads, better than any guess would.
    fixed = math.prod(size for size in sizes if not isinstance(size, Extent) and size > 0)
    most, problem = extents.capacity(total) // fixed, "the values do not fill the shape"
    sizes = [node.bounded(x, 0, most, problem) if extents.is_read(x) else x for x in sizes]
    known = valid_shape(node, (1 if extents.same(size, -1) else size for size in sizes))
    node.require(extents.capacity(math.prod(known)) > 0, "it has no room for any value")
    shape = [total // math.prod(known) if extents.same(a, -1) else b for a, b in zip(sizes, known)]
    node.require(sum(extents.same(size, -1) for size in sizes) <= 1, "only one size may be -1")
    node.require(math.prod(shape) == total, problem)
    return tuple(shape)


@operator("SQUEEZE", traits=Trait.MOVES_DATA | Trait.SCALE_EQUIVARIANT)
def configure_squeeze(node: Node) -> Layer:
    shape = moved_input(node).shape
    axes = {node.axis(axis, len(shape)) for axis in node.options.get("squeeze_dims", ())}
    for axis in sorted(axes):
        node.require(shape[axis] == 1, f"axis {axis} does not have size 1")
    axes = axes or {axis for axis, size in enumerate(shape) if size == 1}
    return _reshaped(node, (size for axis, size in enumerate(shape) if axis not in axes))


@operator("EXPAND_DIMS", traits=Trait.MOVES_DATA | Trait.SCALE_EQUIVARIANT)
def configure_expand_dims(node: Node) -> Layer:
    shape = moved_input(node).shape
    axis = node.axis(integers_of(node, 1, 1)[0], len(shape) + 1)
    return _reshaped(node, (*shape[:axis], 1, *shape[axis:]))


@operator("DENSIFY", traits=Trait.DECODES)
def configure_densify(node: Node) -> Layer:
    """The loader has made every constant dense."""
    return _reshaped(node, moved_input(node).shape)


@operator("TRANSPOSE", traits=Trait.MOVES_DATA)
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


@operator("DEPTH_TO_SPACE", traits=Trait.INT8 | Trait.SAME_SCALE)
def configure_depth_to_space(node: Node) -> Layer:
    (batch, height, width, depth), block = moved_input(node, rank=4).shape, _block_size(node)
    channels, left_over = divmod(depth, block * block)
    node.require(not left_over, f"{depth} channels do not fill blocks of {block} by {block}")
    split = (batch, height, width, block, block, channels)
    return _swap_blocks(node, split, (batch, height * block, width * block, channels))


@operator("SPACE_TO_DEPTH", traits=Trait.INT8 | Trait.SAME_SCALE)
def configure_space_to_depth(node: Node) -> Layer:
    (batch, height, width, depth), block = moved_input(node, rank=4).shape, _block_size(node)
    for size in height, width:
        node.require(size % block == 0, f"blocks of {block} do not tile the input")
    rows, columns = height // block, width // block
    split = (batch, rows, block, columns, block, depth)
    return _swap_blocks(node, split, (batch, rows, columns, block * block * depth))


def _sliced(shapes: Sequence[Shape], pieces: Iterable[Iterable[Span]]) -> Layer:
    params = views.SliceParams(tuple(map(tuple, pieces)))
    return Layer(views.slices, shapes, params, role=Role.VIEW)


@operator("SLICE", traits=Trait.MOVES_DATA)
def configure_slice(node: Node) -> Layer:
    shape, piece = moved_input(node).shape, []
    sizes = sizes_of(node, 2, len(shape))
    try:
        begins = sizes_of(node, 1, len(shape))
    except NeedsData:
        if index_input(node, 1).shape != (len(shape),) or -1 in sizes:
            raise
        # Only the place waits for a run, so what follows can still be planned.
        params = gather.WindowParams(valid_shape(node, sizes))
        return Layer(gather.window, [params.shape], params, (0, 1))
    for begin, size, extent in zip(begins, sizes, shape):
        takes_the_rest = bool(size == -1)
        end = extent if takes_the_rest else begin + size
        problem = f"{begin}:{end} is outside an axis of {extent}"
        size = 0 if takes_the_rest else node.bounded(size, 0, extent, problem)
        begin = node.bounded(begin, 0, extent - size, problem)
        length = extents.within(extent - begin, 0, math.inf) if takes_the_rest else size
        piece.append(Span(begin, length))
    return _sliced([tuple(span.length for span in piece)], [piece])


@operator("STRIDED_SLICE", traits=Trait.MOVES_DATA)
def configure_strided_slice(node: Node) -> Layer:
    """A Python subscript, with a bit in each mask for each of its entries."""
    sizes = moved_input(node).shape
    begins = node.sizes(1)
    ends, strides = sizes_of(node, 2, len(begins)), integers_of(node, 3, len(begins))
    node.require(len(begins) < 32, "the masks cover at most 31 indices")
    no_begin, no_end, ellipsis, new_axis, shrink = (
        [node.options.get(f"{mask}_mask", 0) >> entry & 1 for entry in range(len(begins))]
        for mask in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    node.require(sum(ellipsis) <= 1, "only one index may be an ellipsis")
    unnamed = max(0, len(sizes) - sum(not (a or b) for a, b in zip(ellipsis, new_axis)))
    piece: list[Span] = []
    shape: list[int] = []
    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides)):
        if ellipsis[entry]:
            whole = sizes[len(piece) :][:unnamed]
            shape += whole
            piece += [Span(0, size) for size in whole]
        elif new_axis[entry]:
            shape.append(1)
        elif len(piece) < len(sizes):
            node.require(stride != 0, "a stride is 0")
            size, first = sizes[len(piece)], None if no_begin[entry] else begin
            if shrink[entry]:
                piece.append(Span(_single_index(node, first, stride, size), 1))
                continue
            if node.options.get("offset"):
                end += _start(node, first, stride, size)
            piece.append(_span(node, first, None if no_end[entry] else end, stride, size))
            shape.append(piece[-1].length)
    return _sliced([valid_shape(node, (*shape, *sizes[len(piece) :]))], [piece])


def _from_the_start(node: Node, index: Size, size: Size) -> Size:
    """A negative index counts from the end. If the sign is open, that of its terms is guessed."""
    if isinstance(index, Extent) and index.low < 0 <= index.high:
        is_negative = all(coefficient < 0 for coefficient in index.terms.values())
        low, high = (index.low, -1) if is_negative else (0, index.high)
        index = node.bounded(index, low, high, "")
    return index + size if extents.capacity(index) < 0 else index


def _clamped(node: Node, index: Size, stride: int, size: Size) -> Size:
    """As Python does it: a slice that goes backwards may stop just before the start."""
    lowest = 0 if stride > 0 else -1
    index = extents.maximum(_from_the_start(node, index, size), lowest)
    return extents.minimum(index, size + lowest)


def _start(node: Node, begin: Size, stride: int, size: Size) -> Size:
    if begin is None:
        return 0 if stride > 0 else size - 1
    return _clamped(node, begin, stride, size)


def _single_index(node: Node, begin: Size, stride: int, size: Size) -> Size:
    is_computed = isinstance(begin, Extent)
    index = _from_the_start(node, begin, size) if is_computed else _start(node, begin, stride, size)
    return node.bounded(index, 0, size - 1, f"index {begin} is outside an axis of {size}")


def _span(node: Node, begin: Size, end: Size, stride: int, size: Size) -> Span:
    """`begin` and `end` are None where a mask leaves them out."""
    slides = isinstance(begin, Extent) and end is not None and not extents.is_live([end - begin])
    if slides and stride == 1 and end - begin > 0:
        # It is guessed to lie inside, so its size is fixed.
        return Span(node.bounded(begin, 0, size - (end - begin), ""), end - begin)
    start = _start(node, begin, stride, size)
    stop = (size if stride > 0 else -1) if end is None else _clamped(node, end, stride, size)
    distance = stop - start if stride > 0 else start - stop
    if stride > 0 and isinstance(begin, int) and begin < 0:
        distance = extents.within(distance, -math.inf, -begin)
    return Span(start, extents.maximum((distance + abs(stride) - 1) // abs(stride), 0), stride)


@operator("REVERSE_V2", traits=Trait.MOVES_DATA)
def configure_reverse(node: Node) -> Layer:
    shape = moved_input(node).shape
    axes = [node.axis(axis, len(shape)) for axis in node.integers(1)]
    node.require(len(set(axes)) == len(axes), f"axes {axes} name one twice")
    piece = (Span(n - 1, n, -1) if axis in axes else Span(0, n) for axis, n in enumerate(shape))
    return _sliced([shape], [piece])


def _split(shape: Shape, axis: int, sizes: Sequence[int], *, keep_axis: bool = True) -> Layer:
    spans = map(Span, itertools.accumulate(sizes, initial=0), sizes)
    shapes = [with_size(shape, axis, *[size] * keep_axis) for size in sizes]
    return _sliced(shapes, ([*(Span(0, n) for n in shape[:axis]), span] for span in spans))


@operator("SPLIT", traits=Trait.MOVES_DATA, data_input=1)
def configure_split(node: Node) -> Layer:
    shape, count = moved_input(node, 1).shape, len(node.outputs)
    axis = node.axis(integers_of(node, 0, 1)[0], len(shape))
    node.require(shape[axis] % count == 0, f"{shape[axis]} does not split into {count} equal parts")
    return replace(_split(shape, axis, [shape[axis] // count] * count), operands=(1,))


@operator("SPLIT_V", traits=Trait.MOVES_DATA)
def configure_split_v(node: Node) -> Layer:
    shape, given = moved_input(node).shape, sizes_of(node, 1, len(node.outputs))
    axis = node.axis(integers_of(node, 2, 1)[0], len(shape))
    rest = shape[axis] - sum(size for size in given if not extents.same(size, -1))
    problem = f"sizes {list(given)} do not add up to {shape[axis]}"
    sizes = [node.bounded(x, 0, shape[axis], problem) for x in _infer_one_size(node, given, rest)]
    node.require(sum(sizes) == shape[axis], problem)
    return _split(shape, axis, sizes)


@operator("UNPACK", traits=Trait.MOVES_DATA)
def configure_unpack(node: Node) -> Layer:
    shape, count = moved_input(node).shape, len(node.outputs)
    axis = node.axis(node.options.get("axis", 0), len(shape))
    node.require(shape[axis] == count, f"an axis of {shape[axis]} does not give {count} outputs")
    return _split(shape, axis, [1] * count, keep_axis=False)


@operator("TILE", traits=Trait.INT8 | Trait.SAME_SCALE)
def configure_tile(node: Node) -> Layer:
    shape = moved_input(node).shape
    counts = valid_shape(node, sizes_of(node, 1, len(shape)))
    tiled = valid_shape(node, (count * size for count, size in zip(counts, shape)))
    if 0 in extents.capacities(tiled):  # leave out repeats that nothing limits
        counts = tuple(extents.minimum(count, 1) for count in counts)
    params = views.BroadcastParams(
        tuple(itertools.chain(*((1, size) for size in shape))),
        tuple(itertools.chain(*zip(counts, shape))),
    )
    return Layer(views.broadcast, [tiled], params, role=Role.VIEW)


@operator("FILL", data_input=1)
def configure_fill(node: Node) -> Layer:
    scalar_input(node, 1)
    shape = valid_shape(node, node.sizes(0))
    return Layer(views.broadcast, [shape], views.BroadcastParams((), shape), (1,), Role.VIEW)


@operator("BROADCAST_TO", traits=Trait.MOVES_DATA)
def configure_broadcast_to(node: Node) -> Layer:
    shape, target = moved_input(node).shape, valid_shape(node, node.sizes(1))
    problem = f"it does not broadcast to {list(target)}"
    node.require(len(shape) <= len(target), problem)
    for size, wanted in zip(shape[::-1], target[::-1]):
        node.require(extents.same(size, 1) or size == wanted, problem)
    return Layer(views.broadcast, [target], views.BroadcastParams(shape, target), role=Role.VIEW)
