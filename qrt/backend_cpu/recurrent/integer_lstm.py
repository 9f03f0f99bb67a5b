"""From an integer LSTM's scales to its Params. TFLite multiplies scales in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrt.backend_cpu.layer import Node
from qrt.backend_cpu.recurrent import operands as read
from qrt.backend_cpu.recurrent.lstm_operands import LSTMOperands, clip_limit
from qrt.backend_cpu.recurrent.operands import Extent
from qrt.backend_cpu.scales import integer_limits
from qrt.cker.arithmetic.fixed_point import power_of_two
from qrt.cker.arithmetic.rescale import OutputStage, Rescale, Rounding
from qrt.cker.recurrent import integer_lstm as cker
from qrt.cker.recurrent.integer_lstm import IntegerDense
from qrt.errors import ModelError
from qrt.graph import Tensor

_TOTAL_SCALE, _GATE_SCALE = np.float32(2**-12), np.float32(2**-15)


def kernel_and_params(
    node: Node, extent: Extent, lstm: LSTMOperands
) -> tuple[Callable[..., np.ndarray], Any]:
    """The number of intermediate tensors, which only carry scales, tells the two schemes apart."""
    if is_from_operators(node, lstm):
        return cker.integer_lstm, _from_operators(node, extent, lstm)
    if node.name == "LSTM" and len(node.intermediates) == 12:
        return cker.narrow_lstm, _narrow(node, lstm)
    count = len(node.intermediates)
    node.require(count == 5, f"in int8 it needs 5 intermediate tensors for scales, not {count}")
    return cker.integer_lstm, _wide(node, extent, lstm)


def _wide(node: Node, extent: Extent, lstm: LSTMOperands) -> cker.IntegerLSTMParams:
    *totals, gated = node.intermediates[lstm.coupled :]
    scales = [read.scale_of(node, t) if lstm.layer_norm else _TOTAL_SCALE for t in totals]
    by_row = np.repeat(scales, lstm.cells)
    update = _cell_update(node, lstm)

    gated_scale, gated_zero_point = read.scale_of(node, gated), read.zero_point_of(node, gated)
    to_gated = read.rescale_by(node, np.float32(2**-30 / float(gated_scale)))
    projection = None
    if lstm.projection:
        gated_zero_point = -gated_zero_point  # as TFLite has it, in both products alike
        projection = _projection(node, lstm, gated_scale, gated_zero_point, Rounding.DOUBLE)

    biases = [] if lstm.layer_norm else lstm.biases
    norms = (_layer_norm(node, *pair) for pair in zip(lstm.layer_norm, lstm.biases))
    return cker.IntegerLSTMParams(
        input=_product(node, node.input(), lstm.input, by_row, biases),
        recurrent=_product(node, lstm.hidden_state, lstm.recurrent, by_row),
        coupled=lstm.coupled,
        peephole=_peephole(node, extent, lstm, scales, update) if lstm.peephole else None,
        layer_norms=tuple(norms) or None,
        logistic=cker.logistic_table(),
        tanh=cker.tanh_table(cker.GATE_INTEGER_BITS),
        cell_update=update,
        cell_tanh=cker.tanh_table(update.integer_bits),
        gated=OutputStage(to_gated, gated_zero_point, -128, 127, np.dtype(np.int8)),
        projection=projection,
        time_major=extent.time_major,
        recurrent_bounds=(-(2**16), 2**16),  # past which the sum saturates anyway
    )


def is_from_operators(node: Node, lstm: LSTMOperands) -> bool:
    """TFLite Micro has only the plain cell. Any other is left as TFLite computes it."""
    is_plain = not (lstm.coupled or lstm.peephole or lstm.layer_norm or lstm.projection)
    return node.numerics.lstm_from_operators and node.name != "LSTM" and is_plain


def _from_operators(node: Node, extent: Extent, lstm: LSTMOperands) -> cker.IntegerLSTMParams:
    """The cell as FULLY_CONNECTED, LOGISTIC, TANH and MUL on int16. It needs no intermediates."""
    hidden, update = lstm.hidden_state, _cell_update(node, lstm)
    rounding = Rounding.WIDE if hidden.type == "int16" else Rounding.DOUBLE
    by_row = np.full(4 * lstm.cells, _TOTAL_SCALE, np.float64)
    to_hidden = read.rescale_by(node, 2**-30 / float(read.scale_of(node, hidden)))
    zero_point = read.zero_point_of(node, hidden)
    return cker.IntegerLSTMParams(
        input=_product(node, node.input(), lstm.input, by_row, lstm.biases, rounding),
        recurrent=_product(node, hidden, lstm.recurrent, by_row, (), rounding),
        logistic=cker.interpolated_table(cker.GATE_INTEGER_BITS, is_tanh=False),
        tanh=cker.interpolated_table(cker.GATE_INTEGER_BITS, is_tanh=True),
        cell_update=replace(update, double_rounding=True),
        cell_tanh=cker.interpolated_table(update.integer_bits, is_tanh=True),
        gated=OutputStage(to_hidden, zero_point, *integer_limits(hidden), hidden.dtype),
        time_major=extent.time_major,
        recurrent_bounds=(-(2**15), 2**15 - 1),
    )


def _product(
    node: Node,
    source: Tensor,
    matrices: Sequence[Tensor],
    result_scales: np.ndarray,
    biases: Sequence[Tensor] = (),
    rounding: Rounding = Rounding.DOUBLE,
) -> IntegerDense:
    """Its factors have the precision of `result_scales`."""
    scales = read.row_scales(node, matrices).astype(result_scales.dtype)
    factors = scales * read.scale_of(node, source) / result_scales
    return IntegerDense.folding(
        read.zero_point_of(node, source),
        np.concatenate([read.stored(matrix) for matrix in matrices]),
        np.concatenate([read.stored(bias) for bias in biases]) if biases else 0,
        read.rescale_by(node, factors, rounding),
    )


def _integer_bits(node: Node, state: Tensor) -> int:
    scale = float(read.scale_of(node, state))
    exponent = power_of_two(scale)
    if exponent is None or not -30 <= exponent <= 0:
        raise ModelError(
            f"the cell state's scale must be a power of two from 2^-30 to 1, not {scale:g}"
        )
    return 15 + exponent


def _bounds(node: Node, limit: float, tensor: Tensor) -> tuple[int, int]:
    """A clip about stored zero, whatever the zero point. Less than one step is no clip."""
    whole = np.iinfo(tensor.dtype)
    steps = float(np.float32(limit) / read.scale_of(node, tensor))
    if limit == math.inf or steps < 1:
        return whole.min, whole.max
    bound = int(min(steps, whole.max))
    return -bound, bound


def _cell_update(node: Node, lstm: LSTMOperands, below: float = math.inf) -> cker.CellUpdate:
    limit = clip_limit(node, "cell_clip")
    bounds = _bounds(node, limit if limit < below else math.inf, lstm.cell_state)
    return cker.CellUpdate(_integer_bits(node, lstm.cell_state), *bounds)


def _projection(
    node: Node, lstm: LSTMOperands, scale: np.float32, zero_point: int, rounding: Rounding
) -> cker.Projection:
    assert lstm.projection
    state = lstm.hidden_state
    factors = read.row_scales(node, [lstm.projection]) * scale / read.scale_of(node, state)
    bias = read.stored(lstm.projection_bias) if lstm.projection_bias else 0
    rescale = read.rescale_by(node, factors, rounding)
    return cker.Projection(
        IntegerDense.folding(zero_point, read.stored(lstm.projection), bias, rescale),
        read.zero_point_of(node, state),
        *_bounds(node, clip_limit(node, "proj_clip"), node.output),
    )


def _peephole(
    node: Node,
    extent: Extent,
    lstm: LSTMOperands,
    scales: Sequence[np.float32],
    update: cker.CellUpdate,
) -> cker.Peephole:
    """TFLite takes a peephole to be as long as the output, which a projection makes untrue.

    It lays that many weights end to end over the cells of the samples that it runs together.
    """
    tensors = [*lstm.peephole, lstm.peephole[-1]]  # the candidate's place is filled, but not used
    together = extent.batch if extent.time_major else 1
    shape = (extent.batch, lstm.cells)

    def cut_or_padded(values: np.ndarray, size: int) -> np.ndarray:
        return np.pad(values[:size], (0, max(size - len(values), 0)))

    def laid_out(tensor: Tensor) -> np.ndarray:
        run = np.tile(cut_or_padded(read.stored(tensor), lstm.outputs), together)
        covered = cut_or_padded(run, together * lstm.cells)
        return np.broadcast_to(covered.reshape(together, lstm.cells), shape)

    cell_scale = np.float32(2.0 ** (update.integer_bits - 15))
    factors = (cell_scale * read.scale_of(node, t) / scale for t, scale in zip(tensors, scales))
    rescales = tuple(read.rescale_by(node, factor) for factor in factors)
    return cker.Peephole(np.stack([laid_out(tensor) for tensor in tensors]), rescales)


def _layer_norm(node: Node, weights: Tensor, bias: Tensor) -> cker.IntegerLayerNorm:
    scale = read.scale_of(node, weights)
    rescale = read.rescale_by(node, scale / _TOTAL_SCALE)
    fallback_variance = int(np.clip(np.float32(10000) * scale, 1, 2**30))
    return cker.IntegerLayerNorm(
        read.stored(weights), read.stored(bias), rescale, fallback_variance
    )


def _narrow(node: Node, lstm: LSTMOperands) -> cker.NarrowLSTMParams:
    """Each gate has three intermediates: its total, its input product and its recurrent product."""
    if not (lstm.coupled and lstm.layer_norm and lstm.projection) or lstm.peephole:
        raise node.unsupported(
            "with 12 intermediates, any LSTM but a coupled one with layer norm and projection "
            "and no peephole"
        )
    update = _cell_update(node, lstm, below=1.0)
    node.require(update.integer_bits == 0, "with 12 intermediates the cell's scale must be 2^-15")

    def by_row(value_of: Callable[[Node, Tensor], ArrayLike], role: int) -> np.ndarray:
        return np.repeat([value_of(node, t) for t in node.intermediates[3 + role :: 3]], lstm.cells)

    def product(
        source: Tensor, matrices: list[Tensor], role: int, counts: ArrayLike = True
    ) -> cker.NarrowProduct:
        scales = by_row(read.scale_of, role)
        to_total = read.rescale_by(node, np.where(counts, scales / by_row(read.scale_of, 0), 0))
        dense = _product(node, source, matrices, scales)
        return cker.NarrowProduct(dense, by_row(read.zero_point_of, role), to_total)

    def stacked(tensors: list[Tensor]) -> np.ndarray:
        return np.array([read.stored(tensor) for tensor in tensors], np.float32)[:, None]

    norm_scales = np.array([read.scale_of(node, t) for t in lstm.layer_norm]).reshape(3, 1, 1)
    # TFLite gives the output gate's recurrent product a multiplier that makes it vanish.
    counts = np.repeat([True, True, False], lstm.cells)
    return cker.NarrowLSTMParams(
        input=product(node.input(), lstm.input, 1),
        recurrent=product(lstm.hidden_state, lstm.recurrent, 2, counts),
        norm_weights=stacked(lstm.layer_norm),
        norm_scales=norm_scales,
        norm_bias=stacked(lstm.biases) * (norm_scales / 1024),
        cell_update=update,
        projection=_projection(node, lstm, _GATE_SCALE, 0, Rounding.WIDE),
    )


def basic_params(
    node: Node, matrix: Tensor, bias: Tensor, in_place: tuple[bool, bool]
) -> cker.IntegerBasicLSTMParams:
    """The basic kernel's activations have a fixed scale, and a zero point of 128."""
    node.require(_integer_bits(node, node.outputs[1]) == 4, "the cell's scale must be 2^-11")
    weights = read.stored(matrix).astype(np.int32) - read.zero_point_of(node, matrix)
    factor = float(read.scale_of(node, bias) / _TOTAL_SCALE)
    shift = int(read.rescale_by(node, factor).shift)
    last_shift = max(-shift, 0) if node.numerics.basic_lstm_ties_up else 0
    gates = IntegerDense.folding(
        128, weights, read.stored(bias), Rescale.by(factor * 2**last_shift)
    )
    return cker.IntegerBasicLSTMParams(gates, last_shift, in_place)
