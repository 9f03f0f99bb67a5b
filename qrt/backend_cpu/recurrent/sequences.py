"""The plain RNNs, circle's GRU and SVDF."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qrt.backend_cpu.checks import require_outputs
from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.backend_cpu.recurrent import operands as read
from qrt.backend_cpu.recurrent.operands import REAL_WEIGHTS, Extent
from qrt.backend_cpu.registry import FLOAT, Trait, operator
from qrt.backend_cpu.scales import ratio_precision
from qrt.cker.arithmetic.rescale import OutputStage
from qrt.cker.recurrent import sequences, svdf
from qrt.cker.recurrent.cells import Dense, GRUCell, VanillaCell
from qrt.cker.recurrent.integer_lstm import IntegerDense
from qrt.cker.recurrent.sequences import BidirectionalParams, SequenceParams


def _vanilla(node: Node, extent: Extent, first: int) -> SequenceParams:
    """From four inputs: weights, recurrent weights, bias and state."""
    matrix = read.weights(node, first, (None, node.input().shape[-1]), REAL_WEIGHTS)
    units = matrix.shape[0]
    square = read.weights(node, first + 1, (units, units), REAL_WEIGHTS)
    bias = read.weights(node, first + 2, (units,), FLOAT)
    read.state(node, first + 3, extent.batch, units, "float32")
    cell = VanillaCell(read.dense(node, [square]), read.cell_activation(node))
    return SequenceParams(read.dense(node, [matrix], [bias]), cell, extent.time_major)


@operator("RNN", FLOAT, read.TRAITS)
@operator("UNIDIRECTIONAL_SEQUENCE_RNN", FLOAT, read.TRAITS)
def configure_rnn(node: Node) -> Layer:
    extent = read.extent_of(node, 2 if node.name == "RNN" else 3)
    params = _vanilla(node, extent, 1)
    require_outputs(node, "float32")
    shape = (*extent.outer, len(params.input.weights))
    work = extent.multiply_adds(node.input(1), node.input(2))
    return Layer(sequences.sequence, [shape], params, (0, 4), Role.STATEFUL, work)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT, read.TRAITS)
def configure_bidirectional_rnn(node: Node) -> Layer:
    extent = read.extent_of(node, 3)
    forward, backward = _vanilla(node, extent, 1), _vanilla(node, extent, 5)
    units = len(forward.input.weights), len(backward.input.weights)
    aux = aux_products(node, 9, [[10], [11]], units)
    # With dynamic-range weights in time-major order, TFLite runs the sequence once for each step.
    repeated = extent.time_major and forward.input.scales is not None
    repeats = max(extent.outer[0], 1) if repeated and node.numerics.hybrid_rnn_repeats else 1
    # In batch-major order, TFLite ignores an aux input that has no weights.
    feeds_backward, merge = aux is None and extent.time_major, node.options["merge_outputs"]
    params = BidirectionalParams((forward, backward), aux, feeds_backward, merge, repeats)
    return bidirectional_layer(node, extent, params, units, (0, 9, 4, 8))


def aux_products(
    node: Node, position: int, gates: Sequence[Sequence[int]], cells: Sequence[int]
) -> tuple[Dense, Dense] | None:
    """Check the aux input. `gates` has the positions of its weights in each direction."""
    if not any(node.optional(at) for direction in gates for at in direction):
        if node.optional(position):
            read.operand(node, position, node.input().shape, FLOAT)
        return None
    depth = read.operand(node, position, (*node.input().shape[:2], None), FLOAT).shape[2]
    forward, backward = (
        read.dense(node, [read.weights(node, at, (rows, depth), REAL_WEIGHTS) for at in direction])
        for direction, rows in zip(gates, cells)
    )
    return forward, backward


def bidirectional_layer(
    node: Node,
    extent: Extent,
    params: BidirectionalParams,
    widths: Sequence[int],
    operands: Sequence[int],
) -> Layer:
    shapes = [(*extent.outer, width) for width in ([sum(widths)] if params.merge else widths)]
    require_outputs(node, *["float32"] * len(shapes))
    matrices = (t for t in node.inputs if t and len(t.shape) == 2 and not t.is_variable)
    work = extent.multiply_adds(*matrices)
    return Layer(sequences.bidirectional_sequence, shapes, params, operands, Role.STATEFUL, work)


@operator("GRU", FLOAT, Trait.RECURRENT)
def configure_gru(node: Node) -> Layer:
    """As ONE runs it: Keras's GRU with the reset after the product, from a state that is only read.

    Whatever ONE's names for them suggest, input 1 multiplies the source and input 3 the state.
    """
    source, first = node.input(rank=3), node.input(5, rank=2)
    # ONE runs one sample, with time first, and leaves time_major unset in the files that it writes.
    time_major = node.options["time_major"] or source.shape[1] == first.shape[0] == 1
    extent = Extent(source.shape[:2], time_major)
    units = read.operand(node, 5, (extent.batch, None), FLOAT).shape[1]
    matrix = read.weights(node, 1, (3 * units, source.shape[2]), FLOAT)
    square = read.weights(node, 3, (3 * units, units), FLOAT)
    bias, inner_bias = (read.optional_weights(node, at, (3 * units,), FLOAT) for at in (2, 4))
    require_outputs(node, "float32")

    inner = read.stored(inner_bias) if inner_bias else np.zeros(3 * units, np.float32)
    gates, candidate = (
        Dense(read.stored(square)[rows], inner[rows])
        for rows in (slice(2 * units), slice(2 * units, None))
    )
    cell = GRUCell(gates, candidate, linear_before_reset=True)
    params = SequenceParams(read.dense(node, [matrix], [bias]), cell, time_major)
    kernel, outer = sequences.sequence_from, extent.outer
    if not node.options["return_sequences"]:
        kernel = sequences.last_state_from
        outer = (1, extent.batch) if time_major else (extent.batch, 1)
    work = extent.multiply_adds(matrix, square)
    return Layer(kernel, [(*outer, units)], params, (0, 5), multiply_adds=work)


@operator("SVDF", ("float32", "int8"), read.TRAITS)
def configure_svdf(node: Node) -> Layer:
    source, extent, rank = node.input(), read.extent_of(node, 2), node.options["rank"]
    real = source.type == "float32"
    matrix = read.weights(node, 1, (None, source.shape[1]), REAL_WEIGHTS if real else ["int8"])
    filters = matrix.shape[0]
    node.require(rank > 0 and filters % rank == 0, f"rank {rank} must divide {filters} filters")
    units = filters // rank
    time = read.weights(node, 2, (filters, None), REAL_WEIGHTS if real else ["int16", "int8"])
    bias = read.optional_weights(node, 3, (units,), FLOAT if real else ["int32"])
    state = read.state(node, 4, extent.batch, time.size, "float32" if real else time.type)
    require_outputs(node, source.type)
    shapes, work = [(extent.batch, units)], extent.multiply_adds(matrix, time)

    time_weights = (read.real_values(node, time) if real else read.stored(time)).reshape(
        units, rank, -1
    )
    offsets = read.stored(bias) if bias else np.zeros(units, np.float32 if real else np.int32)
    if real:
        activation = read.cell_activation(node)
        params = svdf.SVDFParams(read.dense(node, [matrix]), time_weights, offsets, activation)
        return Layer(svdf.svdf, shapes, params, (0, 4), Role.STATEFUL, work)

    precision = ratio_precision(node)
    source_scale, time_scale, state_scale, output_scale = (
        precision(read.scale_of(node, tensor)) for tensor in (source, time, state, node.output)
    )
    matrix_scales = read.row_scales(node, [matrix]).astype(precision)
    to_state = read.rescale_by(node, source_scale * matrix_scales / state_scale)
    to_output = read.rescale_by(node, state_scale * time_scale / output_scale)
    zero_point = read.zero_point_of(node, state) if state.type == "int8" else 0
    integer = svdf.IntegerSVDFParams(
        IntegerDense.folding(read.zero_point_of(node, source), read.stored(matrix), 0, to_state),
        zero_point,
        time_weights,
        (offsets - zero_point * time_weights.sum((1, 2), dtype=np.int64)).astype(np.int32),
        # TFLite's integer kernel never applies the fused activation.
        OutputStage(to_output, read.zero_point_of(node, node.output), -128, 127, node.output.dtype),
    )
    return Layer(svdf.integer_svdf, shapes, integer, (0, 4), Role.STATEFUL, work)
