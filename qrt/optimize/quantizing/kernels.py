"""Which operators have integer kernels, and what TFLite's quantization specification asks of each.

An operator is listed only if LiteRT's default and reference kernels both compute it.
"""

from __future__ import annotations

from typing import NamedTuple

from qrt.graph import OMITTED, Graph, Operator

FLOAT = "float32"
BITS = {"int4": 4, "int8": 8, "int16": 16, FLOAT: 32}


class Precision(NamedTuple):
    """Integer weights with float activations are dynamic-range quantization."""

    weights: str
    activations: str


ALL_FLOAT = Precision(FLOAT, FLOAT)

# These multiply by a constant matrix. Each with the positions of its data, weights and bias.
PRODUCTS = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}

CLAMPS = frozenset({"RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"})

# Their outputs have the scale and zero point of their inputs. A clamp's need not by the
# specification, but TFLite Micro and XNNPACK take it for granted.
SAME_SCALE = CLAMPS | frozenset(
    """AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE EMBEDDING_LOOKUP
    EXPAND_DIMS GATHER GATHER_ND MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX
    REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_BATCH_ND
    SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK""".split()  # noqa: SIM905
)

# They read a tensor of any scale, and give integers that are no real values.
INDEXING = frozenset({"ARG_MAX", "ARG_MIN", "SHAPE"})

# The scale and zero point that an output must have, by its type.
FIXED_OUTPUTS = {
    "L2_NORMALIZATION": {"int8": (2**-7, 0)},
    "LOGISTIC": {"int8": (2**-8, -128), "int16": (2**-15, 0)},
    "LOG_SOFTMAX": {"int8": (2**-4, 127)},
    "SOFTMAX": {"int8": (2**-8, -128), "int16": (2**-15, 0)},
    "TANH": {"int8": (2**-7, 0), "int16": (2**-15, 0)},
}

_ANY_SCALE = frozenset(
    """ABS ADD BATCH_MATMUL ELU EXP GELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU RSQRT
    SQUARED_DIFFERENCE SUB SUM UNIDIRECTIONAL_SEQUENCE_LSTM""".split()  # noqa: SIM905
)
_INT8 = SAME_SCALE | INDEXING | _ANY_SCALE | set(PRODUCTS) | set(FIXED_OUTPUTS)
_INT8_ONLY = frozenset(
    """ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU GELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU
    RELU_0_TO_1 RELU_N1_TO_1 SPACE_TO_DEPTH SQUARED_DIFFERENCE TILE
    UNIDIRECTIONAL_SEQUENCE_LSTM""".split()  # noqa: SIM905
)
INTEGER_KERNELS = {"int8": _INT8, "int16": _INT8 - _INT8_ONLY}

# With float activations, their matrices may be int8 with one scale each.
RECURRENT = frozenset(
    """BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF
    UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN""".split()  # noqa: SIM905
)


def real_inputs(graph: Graph, operator: Operator) -> list[int]:
    """Those that hold float32 values, unlike shapes, axes and indices."""
    return [at for at in operator.inputs if at != OMITTED and graph.tensors[at].type == FLOAT]


def computed_inputs(graph: Graph, operator: Operator) -> list[int]:
    """The real inputs that are neither constant nor state."""
    tensors = graph.tensors
    return [
        at
        for at in real_inputs(graph, operator)
        if tensors[at].data is None and not tensors[at].is_variable
    ]


def real_outputs(graph: Graph, operator: Operator) -> list[int]:
    return [at for at in operator.outputs if graph.tensors[at].type == FLOAT]


def optional_input(operator: Operator, position: int) -> int:
    return operator.inputs[position] if position < len(operator.inputs) else OMITTED


def readers_of(graph: Graph) -> dict[int, list[int]]:
    """The operators that read each tensor."""
    readers: dict[int, list[int]] = {at: [] for at in range(OMITTED, len(graph.tensors))}
    for index, operator in enumerate(graph.operators):
        for at in dict.fromkeys(operator.inputs):
            readers[at].append(index)
    return readers
