"""Other forms of the quantized operators that tflite-runtime 2.14 gets wrong without an error.

Where there is none, the writer declares an operator version that 2.14 refuses.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.graph import Graph, Operator, Tensor, is_quantized
from qrt.graph.builder import activation, constant
from qrt.optimize.quantizing.histogram import per_tensor
from qrt.optimize.quantizing.kernels import FLOAT
from qrt.optimize.quantizing.substitution import Substitution

# On a flat row of this length, the reference int8 softmax overflows. LiteRT and Micro abort there.
_OVERFLOWING_SOFTMAX_LENGTH = 512
_HIGHEST_BROADCAST_RANK = 4


def obstacle(graph: Graph, operator: Operator) -> str | None:
    """Why an operator has no integer form that 2.14 runs."""
    if operator.name not in ("MUL", "SUM"):
        return None
    x, y = (graph.tensors[at] for at in operator.inputs)
    if operator.name == "SUM" and not _terms(x, y):
        return "tflite-runtime 2.14 is wrong on an integer sum over an axis of free size"
    # A SUM is written with a MUL.
    if x.shape != y.shape and not can_broadcast(graph.tensors[operator.outputs[0]]):
        return f"tflite-runtime 2.14 crashes on it above rank {_HIGHEST_BROADCAST_RANK}"
    return None


def can_broadcast(product: Tensor) -> bool:
    """Whether a MUL with this output may have operands of unlike shapes."""
    return len(product.shape) <= _HIGHEST_BROADCAST_RANK


def without_adj_x(change: Substitution) -> None:
    """A TRANSPOSE does its work."""
    operator = change.operator
    if operator.name != "BATCH_MATMUL" or not operator.options["adj_x"]:
        return
    x, y = operator.inputs
    tensor = change.tensor(x)
    if len(tensor.shape) < 2:
        return
    *batch, rows, columns = range(len(tensor.shape))
    order = [*batch, columns, rows]
    shape = tuple(tensor.shape[axis] for axis in order)
    signature = tensor.shape_signature and tuple(tensor.shape_signature[axis] for axis in order)
    result = replace(change.like(tensor, "transposed", shape), shape_signature=signature)
    transposed = change.step("TRANSPOSE", [x, change.integers("axes", order)], result)
    change.again([transposed, y], adj_x=False)


def without_faults(change: Substitution) -> None:
    output = change.output
    match change.operator.name:
        case "FULLY_CONNECTED" if is_quantized(output) and len(output.shape) != 2:
            if len(_weight_scales(change)) > 1:
                _dense_on_rows(change)
        case "SUM" if is_quantized(output):
            _sum_as_mean(change)
        case "SOFTMAX" if output.type == "int8" and output.shape:
            length = (output.shape_signature or output.shape)[-1]
            if length == -1 or length >= _OVERFLOWING_SOFTMAX_LENGTH:
                _in_float(change)
        case "BATCH_MATMUL":
            without_adj_x(change)
        case "CONV_2D" if output.type == FLOAT:
            scales = _weight_scales(change)
            if len(scales) > 1 and (scales == scales[0]).all():
                _with_unequal_scales(change)


def _weight_scales(change: Substitution) -> np.ndarray:
    quantization = change.input(1).quantization
    return quantization.scales if quantization else np.empty(0)


def _free_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape_signature or ()) if size == -1]


def _dense_on_rows(change: Substitution) -> None:
    """Its per-channel kernels take the output's first two sizes for rows and channels."""
    operator, output = change.operator, change.output
    *leading, channels = output.shape
    rows = change.like(output, "rows", (math.prod(leading), channels))
    if free := _free_axes(output):
        rows = replace(rows, shape_signature=(-1, channels))
    options = {**operator.options, "keep_num_dims": False}
    product = change.step("FULLY_CONNECTED", operator.inputs, rows, **options)
    if len(free) > 1:
        change.last_step("RESHAPE", [product, _computed_shape(change)])
        return
    # Programs also resize a batch of 1 that the file does not declare free.
    axis = (*free, *(axis for axis, size in enumerate(leading) if size == 1), 0)[0]
    shape = [-1 if n == axis else size for n, size in enumerate(output.shape)]
    change.last_step("RESHAPE", [product, change.integers("shape", shape)])


def _computed_shape(change: Substitution) -> int:
    """That of a FULLY_CONNECTED's input, with the output's channels as its last size."""
    rank = len(change.output.shape)

    def sizes(role: str, count: int) -> Tensor:
        return activation(f"{change.output.name}/{role}", (count,), np.int32)

    x, channels = change.operator.inputs[0], change.integers("channels", change.output.shape[-1:])
    whole = change.step("SHAPE", [x], sizes("input_shape", rank), out_type="INT32")
    part = change.integers("begin", [0]), change.integers("size", [rank - 1])
    leading = change.step("SLICE", [whole, *part], sizes("leading_sizes", rank - 1))
    return change.step("CONCATENATION", [leading, channels], sizes("shape", rank), axis=0)


def _terms(x: Tensor, axes: Tensor) -> int | None:
    """How many values go into each result of a reduction, if the file settles that."""
    if axes.data is None or not x.shape:
        return None
    reduced = set(np.ravel(axes.data) % len(x.shape))
    return None if reduced.intersection(_free_axes(x)) else math.prod(x.shape[n] for n in reduced)


def _sum_as_mean(change: Substitution) -> None:
    """The mean has the very integers of the sum, at a smaller scale, and a MUL restores that."""
    output, terms = change.output, _terms(*change.inputs())
    assert terms and output.quantization
    grid = per_tensor(output.quantization.scale / terms, output.quantization.zero_point)
    mean = replace(change.like(output, "mean"), quantization=grid)
    largest = np.iinfo(output.dtype).max
    factor = constant(
        f"{output.name}/terms",
        np.full(output.shape[-1:] and (1,), largest, output.dtype),
        per_tensor(terms / largest, 0),
    )
    at = change.step("MEAN", change.operator.inputs, mean, **change.operator.options)
    change.last_step("MUL", [at, factor])


def _in_float(change: Substitution) -> None:
    operator = change.operator

    def real(role: str) -> Tensor:
        new = change.like(change.output, role)
        return replace(new, type=FLOAT, dtype=np.dtype(FLOAT), quantization=None)

    x = change.step("DEQUANTIZE", operator.inputs, real("input"))
    result = change.step(operator.name, [x], real(FLOAT), **operator.options)
    change.last_step("QUANTIZE", [result])


def _with_unequal_scales(change: Substitution) -> None:
    """It takes equal ones for a single scale, and then drops the zero point of its input."""
    x, _, *bias = change.operator.inputs
    weights = change.input(1)
    assert weights.quantization
    scales = weights.quantization.scales.copy()
    scales[0] = np.nextafter(scales[0], np.float32(np.inf))
    quantization = replace(weights.quantization, scales=scales)
    change.again([x, replace(weights, quantization=quantization), *bias])
