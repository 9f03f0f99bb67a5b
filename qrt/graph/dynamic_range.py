"""Dynamic-range products, which multiply floats by quantized weights."""

from __future__ import annotations

from qrt.graph import Model, is_quantized

# Those that the default numerics compute in their own way. Stored jobs' fingerprints rest on this.
_PRODUCTS = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"),
    *("BATCH_MATMUL", "BIDIRECTIONAL_SEQUENCE_RNN", "FULLY_CONNECTED"),
)


def has_dynamic_range(model: Model) -> bool:
    for graph in model.graphs:
        for operator in (op for op in graph.operators if op.name in _PRODUCTS):
            has_floats = any(graph.tensors[at].type == "float32" for at in operator.outputs)
            if has_floats and any(is_quantized(graph.tensors[at]) for at in operator.inputs[1:2]):
                return True
    return False
