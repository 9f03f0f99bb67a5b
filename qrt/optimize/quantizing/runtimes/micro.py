"""Operators that TFLite Micro lacks or gets wrong, in terms of those that it runs rightly."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.backend_cpu.layer import Layer
from qrt.cker.tensor.views import Span
from qrt.diagnose.micro_kernels import (
    HIGHEST_RANK,
    LSTM_INPUTS,
    MOST_CONCATENATED,
    is_plain_slice,
    takes_type,
)
from qrt.graph import OMITTED, Graph, Operator
from qrt.graph.builder import constant
from qrt.optimize.quantizing.kernels import FLOAT
from qrt.optimize.quantizing.runtimes.fixed_shapes import fixed
from qrt.optimize.quantizing.substitution import Substitution, substituted
from qrt.planning.configure import ConfiguredGraph

# GELU is x times the logistic function of x * (a + b * x * x): exactly in its tanh form, and
# within 0.0005 otherwise.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_INT32 = np.iinfo(np.int32)


def lowered(found: ConfiguredGraph) -> Graph:
    """Of a float graph."""
    plain_slice = partial(_plain_slice, {call.operator: call.layer for call in found.calls})
    return substituted(fixed(found), plain_slice, _int32_indices, _arithmetic, _movement)


def _int32_indices(change: Substitution) -> None:
    """Its kernels read most axes, sizes and indices as int32, whatever their type."""
    if change.output.type == "int64":
        return
    narrowed = {
        at: constant(tensor.name, tensor.data.clip(_INT32.min, _INT32.max).astype(np.int32))
        for at in change.operator.inputs
        if at != OMITTED and (tensor := change.tensor(at)).type == "int64"
        if tensor.data is not None
    }
    if len(narrowed) == sum(tensor.type == "int64" for tensor in change.inputs()) > 0:
        change.again([narrowed.get(at, at) for at in change.operator.inputs])


def _arithmetic(change: Substitution) -> None:
    operator, output = change.operator, change.output
    x = operator.inputs[0]
    if output.type != FLOAT:
        return
    match operator.name:
        case "GELU":
            _gelu(change)
        case "RELU_0_TO_1" | "RELU_N1_TO_1":
            low, high = ACTIVATION_RANGES[operator.name]
            inputs = x, change.number("low", low)
            raised = change.step("MAXIMUM", inputs, change.like(output, "raised"))
            change.last_step("MINIMUM", [raised, change.number("high", high)])
        case "POW" if change.input(0).shape == output.shape:
            _power(change)
        case "FULLY_CONNECTED" if operator.options["fused_activation_function"] == "TANH":
            options = {**operator.options, "fused_activation_function": "NONE"}
            sums = change.like(output, "sums")
            change.last_step("TANH", [change.step(operator.name, operator.inputs, sums, **options)])


def _gelu(change: Substitution) -> None:
    (x,) = change.operator.inputs

    def step(name: str, role: str, *inputs: int | float) -> int:
        operands = [change.number(f"{role}_by", y) if isinstance(y, float) else y for y in inputs]
        return change.step(name, operands, change.like(change.output, role))

    scaled_square = step("MUL", "scaled", step("MUL", "square", x, x), _GELU_CUBIC)
    cubic = step("MUL", "cubic", x, step("ADD", "offset", scaled_square, _GELU_LINEAR))
    change.last_step("MUL", [x, step("LOGISTIC", "gate", cubic)])


def _power(change: Substitution) -> None:
    x, exponents = change.operator.inputs[0], change.input(1).data
    match [] if exponents is None else np.unique(exponents).tolist():
        case [0.5]:
            change.last_step("SQRT", [x])
        case [-0.5]:
            change.last_step("RSQRT", [x])
        case [2]:
            change.last_step("MUL", [x, x])
        case [3]:
            square = change.step("MUL", [x, x], change.like(change.output, "square"))
            change.last_step("MUL", [square, x])


def _movement(change: Substitution) -> None:
    operator, output = change.operator, change.output
    inputs = operator.inputs
    match operator.name:
        case "CONCATENATION" if len(inputs) > MOST_CONCATENATED:
            axis = operator.options["axis"]
            first = _joined(change, inputs[:MOST_CONCATENATED], axis)
            change.again([first, *inputs[MOST_CONCATENATED:]])
        case "TILE" if (counts := change.input(1).data) is not None and output.size:
            tiled = inputs[0]
            for axis, count in enumerate(counts.tolist()):
                tiled = _joined(change, (tiled,) * count, axis) if count > 1 else tiled
            change.reshape(tiled, operator.outputs[0])
        case "EXPAND_DIMS" if not takes_type(operator.name, output.type):
            change.reshape(inputs[0], operator.outputs[0])
        case "SELECT" if change.input(0).shape == output.shape:
            change.last_step("SELECT_V2", inputs)
        case "REVERSE_V2" if (axes := change.input(1).data) is not None and (axes < 0).any():
            change.again([inputs[0], change.integers("axes", axes % len(output.shape))])
        case "SPACE_TO_BATCH_ND" if (widths := change.input(2).data) is not None and widths.any():
            _padded_first(change, widths)
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" if len(inputs) < LSTM_INPUTS:
            change.again([*inputs, *[None] * (LSTM_INPUTS - len(inputs))])


def _joined(change: Substitution, parts: tuple[int, ...], axis: int) -> int:
    shape = list(change.tensor(parts[0]).shape)
    shape[axis] = sum(change.tensor(at).shape[axis] for at in parts)
    result = change.like(change.output, f"joined_{shape[axis]}", tuple(shape))
    return change.step("CONCATENATION", parts, result, axis=axis)


def _padded_first(change: Substitution, widths: np.ndarray) -> None:
    """Its SPACE_TO_BATCH_ND does not pad with the zero point, as PAD does."""
    x, block, _ = change.operator.inputs
    shape = change.input(0).shape
    by_axis = np.pad(widths, [(1, len(shape) - len(widths) - 1), (0, 0)])
    padded = change.like(change.input(0), "padded", tuple(shape + by_axis.sum(1)))
    at = change.step("PAD", [x, change.integers("widths", by_axis)], padded)
    change.again([at, block, change.integers("no_widths", 0 * widths)])


def _plain_slice(layers: Mapping[Operator, Layer | None], change: Substitution) -> None:
    """A STRIDED_SLICE gets an index for every axis and no masks, from its configured spans."""
    operator, inputs = change.operator, change.inputs()
    if operator.name != "STRIDED_SLICE" or not (layer := layers.get(operator)):
        return
    x = inputs[0]
    if is_plain_slice(operator, inputs) and len(x.shape) <= HIGHEST_RANK[operator.name]:
        return
    (piece,) = layer.params.pieces
    spans = [*piece, *(Span(0, size) for size in x.shape[len(piece) :])]
    starts, lengths, steps = np.array(spans).reshape(-1, 3).T
    if (steps == 1).all():
        name, indices = "SLICE", {"begin": starts, "size": lengths}
    elif not is_plain_slice(operator, inputs):
        ends = starts + lengths * steps
        ends = np.where(ends < 0, -1 - np.array(x.shape), ends)  # -1 would count from the end
        name, indices = "STRIDED_SLICE", {"begin": starts, "end": ends, "strides": steps}
    else:
        return
    operands = (change.integers(role, values) for role, values in indices.items())
    part = change.step(
        name, [operator.inputs[0], *operands], change.like(x, "part", tuple(lengths))
    )
    change.reshape(part, operator.outputs[0])


def int4_dense_as_convolution(change: Substitution) -> None:
    """Only its convolutions take int4 weights with a scale for each channel."""
    operator, output = change.operator, change.output
    if operator.name != "FULLY_CONNECTED" or output.type != "int8":
        return
    (x, _, *bias), weights = operator.inputs, change.input(1)
    if weights.type != "int4" or not weights.quantization or weights.quantization.per_tensor:
        return
    channels, depth = weights.shape
    pixels = 1, 1, output.size // channels
    image = change.reshape(x, change.like(change.input(0), "image", (*pixels, depth)))
    shape = channels, 1, 1, depth
    filters = replace(weights, shape=shape, data=np.reshape(np.asarray(weights.data), shape))
    product = change.step(
        "CONV_2D",
        [image, filters, *bias],
        change.like(output, "convolved", (*pixels, channels)),
        padding="VALID",
        stride_h=1,
        stride_w=1,
        fused_activation_function=operator.options["fused_activation_function"],
    )
    change.reshape(product, operator.outputs[0])
