"""Tensors and operators as the peers' dicts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.graph import OMITTED, Graph, Quantization, Shape, Sparsity, Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Details = dict[str, Any]

_UNQUANTIZED = Quantization(np.empty(0, np.float32), np.empty(0, np.int64))


def tensor_details(tensor: Tensor, index: int, shape: Shape) -> Details:
    quantization = tensor.quantization or _UNQUANTIZED
    single, blockwise = quantization.per_tensor, quantization.block_size
    return {
        "name": tensor.name,
        "index": index,
        "shape": _int32(shape),
        "shape_signature": _int32(tensor.shape_signature or shape),
        "dtype": _scalar_type(tensor),
        "quantization": (quantization.scale, quantization.zero_point) if single else (0.0, 0),
        "quantization_parameters": {
            "scales": quantization.scales.ravel().astype(np.float16 if blockwise else np.float32),
            "zero_points": _int32(() if blockwise else quantization.zero_points.ravel()),
            "quantized_dimension": quantization.axis,
            "block_size": quantization.block_size,
        },
        "sparsity_parameters": _sparsity_details(tensor.sparsity) if tensor.sparsity else {},
    }


def operator_details(graph: Graph, index: int) -> Details:
    operator = graph.operators[index]
    operand_types, result_types = (
        [_scalar_type(graph.tensors[at]) for at in indices if at != OMITTED]
        for indices in (operator.inputs, operator.outputs)
    )
    return {
        "index": index,
        "op_name": operator.name,
        "inputs": _int32(operator.inputs),
        "outputs": _int32(operator.outputs),
        "operand_types": operand_types,
        "result_types": result_types,
    }


def _sparsity_details(sparsity: Sparsity) -> Details:
    return {
        "traversal_order": _int32(sparsity.traversal_order),
        "block_map": _int32(sparsity.block_map),
        "dim_metadata": [
            {"format": 1, "array_segments": _int32(level[0]), "array_indices": _int32(level[1])}
            if isinstance(level, tuple)
            else {"format": 0, "dense_size": level}
            for level in sparsity.levels
        ],
    }


def _scalar_type(tensor: Tensor) -> type:
    return np.bytes_ if tensor.type == "string" else tensor.dtype.type


def _int32(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.int32)
