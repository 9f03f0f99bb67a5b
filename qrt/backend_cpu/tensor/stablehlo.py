"""StableHLO's general gather, scatter, padding and windowed reduction."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.checks import index_input, integers_of, moved_input, shaped_input, valid_shape
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.registry import NUMBERS, operator
from qrt.backend_cpu.tensor.padding import spread_layer
from qrt.cker.tensor import stablehlo
from qrt.cker.tensor.padding import SpreadParams
from qrt.graph import Shape
from qrt.limits import limits

# By the name of a reduce function, or of a body's one operator without its prefix.
COMBINERS: dict[str, np.ufunc] = {
    "ADD": np.add,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    **dict.fromkeys(("MUL", "MULTIPLY"), np.multiply),
    **dict.fromkeys(("ALL", "AND", "LOGICAL_AND"), np.logical_and),
    **dict.fromkeys(("ANY", "OR", "LOGICAL_OR"), np.logical_or),
}


def _option(node: Node, name: str, count: int | None = None, default: int | None = None) -> Shape:
    values = tuple(map(int, node.options.get(name, ())))
    if not values and count and default is not None:
        return (default,) * count
    node.require(count in (None, len(values)), f"option {name} needs {count} values")
    return values


def _axes(node: Node, name: str, rank: int) -> Shape:
    axes = _option(node, name)
    distinct = len(set(axes) & set(range(rank))) == len(axes)
    node.require(distinct, f"option {name} must name distinct axes of rank {rank}")
    return axes


def _body(node: Node, option: str) -> list[str]:
    """The names of the operators in the graph that an option points to."""
    graphs, index = node.context.model.graphs, node.options.get(option, 0)
    node.require(0 <= index < len(graphs), f"graph {index} does not exist")
    return [step.name.removeprefix("STABLEHLO_") for step in graphs[index].operators]


def _combiner(node: Node, names: list[str]) -> np.ufunc:
    if len(names) != 1 or names[0] not in COMBINERS:
        raise node.unsupported(f"combining values by {names[:3]}")
    return COMBINERS[names[0]]


def _windows(
    node: Node, sizes: Shape, indexed: str, dropped: Shape, laid_out: str
) -> tuple[stablehlo.WindowsParams, Shape]:
    """The windows, and the shape that their values have. Two arguments name options."""
    shape, indices = moved_input(node).shape, list(index_input(node, 1).shape)
    node.require(shape, "the input needs an axis")
    vector_axis = node.options.get("index_vector_dim", 0)
    node.require(0 <= vector_axis <= len(indices), f"the indices have no axis {vector_axis}")
    depth = indices.pop(vector_axis) if vector_axis < len(indices) else 1
    indexed_axes = _axes(node, indexed, len(shape))
    node.require(len(indexed_axes) == depth, f"option {indexed} needs {depth} values")
    fits = all(0 <= size <= extent for size, extent in zip(sizes, shape))
    node.require(fits, f"windows of {list(sizes)} do not fit the input")
    node.require(all(sizes[axis] == 1 for axis in dropped), "a dropped axis must have size 1")
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    window_axes = tuple(sorted(_axes(node, laid_out, len(indices) + len(kept))))
    node.require(len(window_axes) == len(kept), f"option {laid_out} needs {len(kept)} values")
    for axis, size in zip(window_axes, kept):
        indices.insert(axis, size)
    params = stablehlo.WindowsParams(vector_axis, indexed_axes, sizes, dropped, window_axes)
    return params, valid_shape(node, indices)


@operator("STABLEHLO_GATHER")
def configure_gather(node: Node) -> Layer:
    rank = len(node.input().shape)
    sizes, dropped = _option(node, "slice_sizes", rank), _axes(node, "collapsed_slice_dims", rank)
    params, shape = _windows(node, sizes, "start_index_map", dropped, "offset_dims")
    return Layer(stablehlo.gather_windows, [shape], params, (0, 1))


@operator("STABLEHLO_SCATTER", (*NUMBERS, "bool"))
def configure_scatter(node: Node) -> Layer:
    shape, updates = node.input().shape, moved_input(node, 2).shape
    dropped = _axes(node, "inserted_window_dims", len(shape))
    kept = (updates[axis] for axis in sorted(_axes(node, "update_window_dims", len(updates))))
    sizes = tuple(1 if axis in dropped else next(kept, 1) for axis in range(len(shape)))
    params, expected = _windows(
        node, sizes, "scatter_dims_to_operand_dims", dropped, "update_window_dims"
    )
    shaped_input(node, 2, expected)
    if body := _body(node, "update_computation_subgraph_index"):
        params = replace(params, combine=_combiner(node, body))
    return Layer(stablehlo.scatter_windows, [shape], params, (0, 1, 2))


@operator("STABLEHLO_PAD")
def configure_pad(node: Node) -> Layer:
    rank = len(node.input().shape)
    low, high = (_option(node, f"edge_padding_{side}", rank) for side in ("low", "high"))
    dilations = tuple(gap + 1 for gap in _option(node, "interior_padding", rank))
    return spread_layer(node, SpreadParams(tuple(zip(low, high)), dilations), 1)


def _reduce_window(
    node: Node, body: list[str], padding: SpreadParams, sizes: Shape, strides: Shape, steps: Shape
) -> Layer:
    node.require(sizes, "the input needs an axis")
    node.require(min(sizes + strides + steps) > 0, "a size, stride or dilation is less than 1")
    (padded,) = spread_layer(node, padding, 1).shapes or ()
    limits.check("tensor_bytes", math.prod(padded) * node.output.dtype.itemsize, "the padded input")
    spans = tuple((size - 1) * step + 1 for size, step in zip(sizes, steps))
    shape = tuple(max(0, (n - span) // step + 1) for n, span, step in zip(padded, spans, strides))
    params = stablehlo.ReduceWindowParams(_combiner(node, body), padding, spans, strides, steps)
    reads = math.prod(shape) * math.prod(sizes)
    return Layer(stablehlo.reduce_window, [shape], params, (0, 1), window_reads=reads)


@operator("STABLEHLO_REDUCE_WINDOW", (*NUMBERS, "bool"))
def configure_stablehlo_reduce_window(node: Node) -> Layer:
    rank = len(node.input().shape)
    widths = _option(node, "padding", 2 * rank, default=0)
    strides, steps, gaps = (
        _option(node, name, rank, default=1)
        for name in ("window_strides", "window_dilations", "base_dilations")
    )
    padding = SpreadParams(tuple(zip(widths[::2], widths[1::2])), gaps)
    sizes = _option(node, "window_dimensions", rank)
    return _reduce_window(node, _body(node, "body_subgraph_index"), padding, sizes, strides, steps)


@operator("REDUCE_WINDOW", (*NUMBERS, "bool"))
def configure_reduce_window(node: Node) -> Layer:
    rank, function = len(node.input().shape), node.options.get("reduce_function", "UNSUPPORTED")
    sizes, strides, steps = (integers_of(node, position, rank) for position in (2, 3, 4))
    padding = SpreadParams(((0, 0),) * rank, (1,) * rank)
    return _reduce_window(node, [function], padding, sizes, strides, steps)
