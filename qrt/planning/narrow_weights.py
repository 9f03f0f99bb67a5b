"""Hand large constant weights to their operators as the file stores them.

A DEQUANTIZE of constants would otherwise fold, and leave floats of up to 16 times their size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from qrt.backend_cpu.arithmetic.products import SIGNED_WEIGHTS
from qrt.backend_cpu.layer import NARROW, Recipe
from qrt.backend_cpu.nn.matmul import CURVES
from qrt.backend_cpu.nn.narrow import LOOKUPS, PRODUCTS, channel_axis, weights_position
from qrt.backend_cpu.user_operators import user_operators
from qrt.graph import OMITTED, Graph, Model, Operator, Tensor
from qrt.graph.passes.origins import standing_for

LEAST_IN_A_MODEL = 2**20  # Fewer values stay in cache as floats, where unpacking only costs time.
LEAST_IN_A_TENSOR = 2**10  # Fewer save less than their kernel's code takes.

_QUANTIZED = (*SIGNED_WEIGHTS, "uint8", "uint4")


def keep_narrow(model: Model, graph: Graph, returned: Collection[int], prefers_size: bool) -> Graph:
    """A DEQUANTIZE is dropped if its result is then neither read nor `returned`."""
    if not (prefers_size or _has_many_weights(model)):
        return graph
    decoders = {op.outputs[0]: op for op in graph.operators if _decodes_weights(graph, op)}
    operators = []
    for operator in graph.operators:
        if (at := _weights_of(operator, graph.tensors)) != OMITTED:
            recipe = Recipe.WEIGHT_ONLY if at in decoders else Recipe.DYNAMIC_RANGE
            stored = decoders[at].inputs[0] if at in decoders else at
            is_large = _is_large_constant(graph, stored)
            if is_large and _takes(operator, graph.tensors[stored], recipe):
                operator = _with_stored_weights(operator, stored, recipe)
        operators.append(operator)
    needed = {*returned, *graph.outputs, *(at for op in operators for at in op.inputs)}
    idle = {op for at, op in decoders.items() if at not in needed}
    return replace(graph, operators=tuple(op for op in operators if op not in idle))


def _has_many_weights(model: Model) -> bool:
    """In all its graphs, so that its signatures share their weights and their arithmetic."""
    sizes = (tensor.size for graph in model.graphs for tensor in graph.tensors if tensor.has_data)
    return any(total >= LEAST_IN_A_MODEL for total in itertools.accumulate(sizes))


def _is_builtin(operator: Operator, *names: str) -> bool:
    return operator.name in names and operator.name not in user_operators


def _is_large_constant(graph: Graph, at: int) -> bool:
    """Sparse weights have a kernel of their own."""
    tensor = graph.tensors[at]
    is_constant = tensor.has_data and not tensor.is_variable and at not in graph.inputs
    return is_constant and not tensor.sparsity and tensor.size >= LEAST_IN_A_TENSOR


def _decodes_weights(graph: Graph, operator: Operator) -> bool:
    is_unary = len(operator.inputs) == len(operator.outputs) == 1 and OMITTED not in operator.inputs
    if not (is_unary and _is_builtin(operator, "DEQUANTIZE", "CAST")):
        return False
    stored, result = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
    is_quantized = stored.type in _QUANTIZED and stored.quantization is not None
    is_narrow = stored.type == "float16" or (is_quantized and operator.name == "DEQUANTIZE")
    gives_floats = result.type == "float32" and not result.is_variable
    return is_narrow and gives_floats and _is_large_constant(graph, operator.inputs[0])


def _weights_of(operator: Operator, tensors: Sequence[Tensor]) -> int:
    """OMITTED unless it is a float product, or a lookup of whole rows."""
    if not _is_builtin(operator, *PRODUCTS, *LOOKUPS) or len(operator.inputs) < 2:
        return OMITTED
    options = operator.options
    if operator.name in PRODUCTS:
        is_plain = (
            tensors[operator.inputs[0]].type == "float32"
            and options.get("weights_format", "DEFAULT") == "DEFAULT"
            and options.get("fused_activation_function") not in CURVES
        )
    else:
        is_plain = not (options.get("axis") or options.get("batch_dims"))
    return operator.inputs[weights_position(operator)] if is_plain else OMITTED


def _takes(operator: Operator, stored: Tensor, recipe: Recipe) -> bool:
    """Whether the weights are one matrix, with scales for its channels or their blocks."""
    rank, is_product = len(stored.shape), operator.name in PRODUCTS
    if rank < 2 or (is_product and math.prod(stored.shape[:-2]) != 1):
        return False
    if recipe is Recipe.DYNAMIC_RANGE:  # A lookup reads such a table as it is.
        return is_product and stored.type in SIGNED_WEIGHTS
    quantization, axis = stored.quantization, channel_axis(operator, rank)
    if stored.type == "float16" or quantization is None or quantization.per_tensor:
        return True
    return axis != rank - 1 if quantization.block_size else axis == quantization.axis


def _with_stored_weights(operator: Operator, stored: int, recipe: Recipe) -> Operator:
    inputs = list(operator.inputs)
    inputs[weights_position(operator)] = stored
    options = {**operator.options, NARROW: recipe}
    return standing_for(operator, operator, inputs=tuple(inputs), options=options)
