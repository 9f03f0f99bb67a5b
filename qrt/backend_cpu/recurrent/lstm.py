"""The LSTM operators: one step, a sequence, or a sequence in both directions."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.checks import require_outputs
from qrt.backend_cpu.layer import Layer, Node, Role
from qrt.backend_cpu.recurrent import integer_lstm
from qrt.backend_cpu.recurrent import operands as read
from qrt.backend_cpu.recurrent.lstm_operands import LSTMOperands, clip_limit, lstm_operands
from qrt.backend_cpu.recurrent.operands import Extent
from qrt.backend_cpu.recurrent.sequences import aux_products, bidirectional_layer
from qrt.backend_cpu.registry import FLOAT, Trait, operator
from qrt.backend_cpu.scales import affine
from qrt.cker.recurrent import sequences
from qrt.cker.recurrent.cells import Dense, Diagonal, LSTMCell
from qrt.cker.recurrent.integer_lstm import integer_basic_lstm
from qrt.graph import Tensor


@operator("LSTM", ("float32", "uint8", "int8", "int16"), read.TRAITS)
@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", ("float32", "int8", "int16"), read.TRAITS | Trait.INT8)
def configure_lstm(node: Node) -> Layer:
    if node.options.get("kernel_type") == "BASIC":
        return _basic(node)
    source, extent = node.input(), read.extent_of(node, 2 if node.name == "LSTM" else 3)
    if source.type == "uint8":
        raise node.unsupported("uint8 outside the basic kernel")
    lstm = lstm_operands(node, extent.batch)
    require_outputs(node, source.type)
    integer_int16 = source.type == "int16" and integer_lstm.is_from_operators(node, lstm)
    if source.type == "int8" or integer_int16:
        kernel, params = integer_lstm.kernel_and_params(node, extent, lstm)
    elif source.type == "int16":
        kernel, params = sequences.quantized_sequence, _through_reals(node, extent, lstm)
    else:
        kernel, params = sequences.sequence, _real(node, extent, lstm)
    shape, work = (*extent.outer, lstm.outputs), extent.multiply_adds(*lstm.matrices)
    return Layer(kernel, [shape], params, (0, 18, 19), Role.STATEFUL, work)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, read.TRAITS)
def configure_bidirectional_lstm(node: Node) -> Layer:
    extent = read.extent_of(node, 3)
    forward = lstm_operands(node, extent.batch, first=1, state=35, layer_norm=None)
    backward = lstm_operands(node, extent.batch, first=18, state=37, layer_norm=None)
    aux_gates = [range(40 + forward.coupled, 44), range(44 + backward.coupled, 48)]
    aux = aux_products(node, 39, aux_gates, (forward.cells, backward.cells))
    directions = _real(node, extent, forward), _real(node, extent, backward)
    merge = node.options["merge_outputs"]
    params = sequences.BidirectionalParams(directions, aux, aux is None, merge)
    widths = forward.outputs, backward.outputs
    return bidirectional_layer(node, extent, params, widths, (0, 39, 35, 36, 37, 38))


def _real(node: Node, extent: Extent, lstm: LSTMOperands) -> sequences.SequenceParams:
    def rows(tensors: list[Tensor]) -> np.ndarray:
        return np.stack([read.real_values(node, tensor) for tensor in tensors])

    diagonal = [len(tensor.shape) == 1 for tensor in lstm.recurrent]
    product: Dense | Diagonal
    if all(diagonal):
        product = Diagonal(rows(lstm.recurrent))
    elif any(diagonal):
        parts = (read.real_values(node, tensor) for tensor in lstm.recurrent)
        product = Dense(np.vstack([np.diag(part) if part.ndim == 1 else part for part in parts]))
    else:
        product = read.dense(node, lstm.recurrent)
    projection = None
    if lstm.projection:
        projection = read.dense(node, [lstm.projection], [lstm.projection_bias])
    cell = LSTMCell(
        recurrent=product,
        peephole=np.insert(rows(lstm.peephole), -1, 0, axis=0) if lstm.peephole else None,
        projection=projection,
        coupled=lstm.coupled,
        layer_norm=(rows(lstm.layer_norm), rows(lstm.biases)) if lstm.layer_norm else None,
        activation=read.cell_activation(node),
        cell_clip=clip_limit(node, "cell_clip"),
        projection_clip=clip_limit(node, "proj_clip"),
    )
    from_input = read.dense(node, lstm.input, [] if lstm.layer_norm else lstm.biases)
    return sequences.SequenceParams(from_input, cell, extent.time_major)


def _through_reals(
    node: Node, extent: Extent, lstm: LSTMOperands
) -> sequences.QuantizedSequenceParams:
    """The converter writes int16 LSTMs, for which only TFLite Micro has a kernel."""
    tensors = node.input(), lstm.hidden_state, lstm.cell_state, node.output
    source, hidden, cell, output = (affine(node, tensor) for tensor in tensors)
    real = _real(node, extent, lstm)
    return sequences.QuantizedSequenceParams(real, source, (hidden, cell), output)


def _basic(node: Node) -> Layer:
    """One matrix for all gates, and state that comes in and goes out as ordinary tensors."""
    source, extent = node.input(), read.extent_of(node, 2)
    if source.type not in ("float32", "uint8"):
        raise node.unsupported(f"{source.type} in the basic kernel")
    real, batch = source.type == "float32", extent.batch
    wide = "float32" if real else "int16"
    hidden = read.operand(node, 1, (batch, None), [source.type])
    cells = hidden.shape[1]
    depth = source.shape[1] + cells
    matrix = read.weights(node, 2, (4 * cells, depth), [source.type])
    bias = read.weights(node, 3, (4 * cells,), FLOAT if real else ["int32"])
    in_place = hidden.is_variable, read.operand(node, 4, hidden.shape, [wide]).is_variable
    require_outputs(node, source.type, wide, source.type, wide)

    shapes = [hidden.shape, hidden.shape, (batch, depth), (batch, 4 * cells)]
    role, work = Role.STATEFUL if any(in_place) else Role.PURE, extent.multiply_adds(matrix)
    if real:
        params = sequences.BasicLSTMParams(read.dense(node, [matrix], [bias]), in_place)
        return Layer(sequences.basic_lstm, shapes, params, (0, 1, 4), role, work)
    integer = integer_lstm.basic_params(node, matrix, bias, in_place)
    return Layer(integer_basic_lstm, shapes, integer, (0, 1, 4), role, work)
