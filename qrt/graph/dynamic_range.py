"""Dynamic-range products, which multiply floats by quantized weights."""

from __future__ import annotations

from qrt.graph import Model, is_quantized

_PRODUCTS = {
    "BATCH_MATMUL",
    "BIDIRECTIONAL_SEQUENCE_RNN",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "TRANSPOSE_CONV",
}


def has_dynamic_range(model: Model) -> bool:
    for graph in model.graphs:
        for operator in graph.operators:
            if operator.name not in _PRODUCTS:
                continue
            has_floats = any(graph.tensors[at].type == "float32" for at in operator.outputs)
            if has_floats and any(is_quantized(graph.tensors[at]) for at in operator.inputs[1:2]):
                return True
    return False
