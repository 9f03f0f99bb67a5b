"""The operands of quantized recurrent layers."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.diagnose.micro_kernels import is_plain_lstm
from qrt.graph import OMITTED, Graph, Operator, Quantization, Tensor
from qrt.graph.builder import Operand, activation
from qrt.optimize.quantizing.constants import integer_bias, symmetric
from qrt.optimize.quantizing.histogram import per_tensor
from qrt.optimize.quantizing.kernels import optional_input
from qrt.optimize.quantizing.weights import BIAS_LIMITS

# Where an LSTM has its operands, each kind in the order of the gates.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_PEEPHOLES = (*range(9, 12), *range(26, 29))  # of both directions
_HIDDEN_STATE, CELL_STATE = 18, 19

# Calibration sees the cell only at the end of each sequence, and it may be larger on the way.
_CELL_HEADROOM = 4
_CELL_INTEGER_BITS = 3, 6  # the least that is used, and the most that the kernels have a tanh for


def has_integer_kernel(graph: Graph, lstm: Operator) -> bool:
    """The plain cell, which TFLite Micro has too."""
    computed = {at for operator in graph.operators for at in operator.outputs}
    has_own_state = computed.isdisjoint(lstm.inputs[1:])
    return is_plain_lstm(lstm) and has_own_state and _has_constant_weights(graph, lstm)


def has_hybrid_kernel(graph: Graph, operator: Operator) -> bool:
    """All that is to be quantized must be a constant matrix."""
    options = operator.options
    if options.get("kernel_type") == "BASIC" or options.get("diagonal_recurrent_tensors"):
        return False
    has_peepholes = any(optional_input(operator, n) != OMITTED for n in _PEEPHOLES)
    is_lstm = operator.name.endswith("LSTM")
    return _has_constant_weights(graph, operator) and not (is_lstm and has_peepholes)


def _has_constant_weights(graph: Graph, operator: Operator) -> bool:
    tensors = (graph.tensors[at] for at in operator.inputs[1:] if at != OMITTED)
    return all(tensor.data is not None or tensor.is_variable for tensor in tensors)


def hybrid_operands(graph: Graph, operator: Operator) -> list[Operand]:
    """Those after the first."""

    def operand(at: int) -> Operand:
        tensor = graph.tensors[at]
        is_matrix = at != OMITTED and len(tensor.shape) == 2 and not tensor.is_variable
        return symmetric(tensor) if is_matrix else at

    return [operand(at) for at in operator.inputs[1:]]


def integer_operands(
    graph: Graph, lstm: Operator, x: Tensor, output: Quantization, largest_cell: float
) -> tuple[list[Operand], list[Operand]]:
    """The inputs after the first, and the intermediates."""
    assert x.quantization
    tensors = {n: graph.tensors[at] for n, at in enumerate(lstm.inputs) if at != OMITTED}
    for n, bias in zip(_INPUT_WEIGHTS, _BIASES):
        values = np.asarray(tensors[bias].data)
        least_scale = np.abs(values).max() / (x.quantization.scale * BIAS_LIMITS["int8"])
        tensors[n] = symmetric(tensors[n], least_scale=least_scale)
        tensors[bias] = integer_bias(tensors[bias].name, values, x, tensors[n])
    for n in _RECURRENT_WEIGHTS:
        tensors[n] = symmetric(tensors[n])
    bits = np.clip(math.ceil(math.log2(max(largest_cell * _CELL_HEADROOM, 1))), *_CELL_INTEGER_BITS)
    states = {
        _HIDDEN_STATE: ("int8", output),
        CELL_STATE: ("int16", per_tensor(2.0 ** (bits - 15), 0)),
    }
    for n, (type, grid) in states.items():
        tensors[n] = replace(tensors[n], type=type, dtype=np.dtype(type), quantization=grid)
    # Only layer normalization reads the gates' intermediates. The last is the hidden state's.
    name = graph.tensors[lstm.outputs[0]].name
    intermediates: list[Operand] = [activation(f"{name}/gate_{n}", (0,)) for n in range(4)]
    intermediates.append(activation(f"{name}/hidden", (0,), np.int8, output))
    return [tensors.get(n) for n in range(1, len(lstm.inputs))], intermediates
