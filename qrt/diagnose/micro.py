"""What TFLite Micro refuses in a model, and what it gets wrong without an error."""

from __future__ import annotations

from qrt.diagnose.peer.faults import known_faults
from qrt.format.layout import has_trailing_buffers
from qrt.graph import OMITTED, Graph, Model, Operator

# The builtin operators that it has. Firmware registers custom ones for itself.
_OPERATORS = """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
    BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL
    EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER
    GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM
    MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX
    REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT
    SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE ZEROS_LIKE
"""
_PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "SVDF")


def micro_warnings(model: Model, *, targets_micro: bool) -> list[str]:
    """Unless the user `targets_micro`, only the silent faults of a model that it would run."""
    uses = [(graph, operator) for graph in model.graphs for operator in graph.operators]
    lacking = dict.fromkeys(filter(None, (_lacking(*use) for use in uses)))
    if lacking and not targets_micro:
        return []
    found = file_faults(model)
    found += [fault for use in uses for fault in known_faults(*use, "micro", "reference")]
    if targets_micro:
        found += [f"has no kernel for {', '.join(lacking)}"] if lacking else []
        found += [f for use in uses for f in known_faults(*use, "micro", "reference", crashes=True)]
    return [f"TFLite Micro {fault}" for fault in dict.fromkeys(found)]


def file_faults(model: Model) -> list[str]:
    """Those of no one operator. Each completes "TFLite Micro ..."."""
    if model.weights or has_trailing_buffers(model):
        return [
            "does not read weights that are stored past the flatbuffer, as these are, "
            "and gives wrong outputs with no error"
        ]
    return []


def _lacking(graph: Graph, operator: Operator) -> str | None:
    """The kernel that this operator needs, if Micro is known not to have it."""
    name = operator.name
    if not operator.is_custom and name not in _OPERATORS.split():
        return name
    types = [graph.tensors[at].type for at in operator.inputs[:2] if at != OMITTED]
    if name in _PRODUCTS and "uint8" in types:
        return f"uint8 {name}"
    if name in _PRODUCTS and "float32" in types and len(set(types)) > 1:
        return f"dynamic-range {name}"
    if name == "DEQUANTIZE" and "float16" in types:
        return "float16 weights"
    return None
