"""Which kernels TFLite Micro has, as of the release that docs/numerics.md names."""

from __future__ import annotations

from collections.abc import Sequence

from qrt.backend_cpu.registry import MULTIPLYING, data_input, has_trait
from qrt.graph import OMITTED, Graph, Operator, Tensor

MOST_CONCATENATED = 10
LSTM_INPUTS = 24

_ANY_TYPE = "float32 int8 int16 int32 int64 uint8 uint32 bool"
# The builtin operators, by the types of data that they take.
_TYPES = {
    name: types.split()
    for types, names in {
        _ANY_TYPE: "ASSIGN_VARIABLE BROADCAST_TO READ_VARIABLE RESHAPE SHAPE SQUEEZE",
        "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL",
        "float32": "CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG ROUND SIN SQRT SQUARE",
        "float32 int8": """ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CUMSUM DEPTH_TO_SPACE ELU
            EMBEDDING_LOOKUP GATHER GATHER_ND HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD NEG
            REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND SPACE_TO_DEPTH""",
        "float32 int8 int16": """ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D
            EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN PRELU RELU RELU6
            RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SOFTMAX SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV
            UNIDIRECTIONAL_SEQUENCE_LSTM""",
        "float32 int8 int16 int32": """ADD DYNAMIC_UPDATE_SLICE MUL PAD PADV2 SPLIT SPLIT_V
            SQUARED_DIFFERENCE SUB UNPACK""",
        "float32 int8 int16 int32 bool": "SLICE STRIDED_SLICE",
        "float32 int8 int16 int32 int64": "MAXIMUM MINIMUM PACK",
        "float32 int8 int16 int32 int64 bool": "CONCATENATION",
        "float32 int8 int16 int32 int64 uint8 bool": "REVERSE_V2",
        "float32 int8 int16 int32 uint32 bool": "CAST",
        "float32 int8 int16 int32 uint8": "QUANTIZE",
        "float32 int8 int32": "DIV FILL",
        "float32 int8 int32 int64": "GREATER GREATER_EQUAL LESS LESS_EQUAL ZEROS_LIKE",
        "float32 int8 int32 int64 bool": "EQUAL NOT_EQUAL",
        "int32 int64": "BROADCAST_ARGS",
        "int8 int16 uint8": "DEQUANTIZE",
    }.items()
    for name in names.split()
}
_WITHOUT_DATA = ("CALL_ONCE", "IF", "VAR_HANDLE", "WHILE")
_DETECTION = "TFLite_Detection_PostProcess"
_SIGNAL_OPERATORS = """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSquareRoot
    FilterBankSpectralSubtraction Framer Irfft OverlapAdd PCAN Rfft Stacker Window"""
# The custom operators, with the method of MicroMutableOpResolver that adds each.
_CUSTOM = {
    _DETECTION: "AddDetectionPostprocess",
    "CIRCULAR_BUFFER": "AddCircularBuffer",
    "TFLM_DECODE": "AddDecode",
    "ethos-u": "AddEthosU",
    **{f"Signal{name}": f"Add{name}" for name in _SIGNAL_OPERATORS.split()},
}
# The methods for builtin operators that are not simply their names in camel case.
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
}
# The positions of the shapes, axes and sizes that it reads before the first run.
_CONSTANT_INPUTS = {
    **dict.fromkeys(["FILL", "SPLIT"], (0,)),
    **dict.fromkeys(["BROADCAST_TO", "EXPAND_DIMS", "PAD", "PADV2", "TRANSPOSE"], (1,)),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], (1,)),
    "SPLIT_V": (2,),
    "STRIDED_SLICE": (1, 2, 3),
}
_TAKES_INT64_INDICES = ("BROADCAST_TO", "DYNAMIC_UPDATE_SLICE", "FILL", "RESHAPE", "SLICE")
HIGHEST_RANK = {
    **dict.fromkeys(["L2_NORMALIZATION", "PRELU", "STRIDED_SLICE"], 4),
    **dict.fromkeys(["BATCH_MATMUL", "BROADCAST_TO", "PAD", "PADV2", "SLICE", "TRANSPOSE"], 5),
}
_HIGHEST_TENSOR_RANK = 6
_LSTM_GATES = {*range(1, 9), *range(12, 16), 18, 19}  # weights, biases and the two states


def missing_kernel(graph: Graph, operator: Operator) -> str | None:
    """The kernel that this operator needs, if Micro does not have it."""
    name = operator.name
    if name == _DETECTION:
        is_float = all(graph.tensors[at].type == "float32" for at in operator.inputs[:2])
        return None if is_float else f"integer {name}"
    if operator.is_custom:
        return None if name in _CUSTOM else name
    if name in _WITHOUT_DATA:
        return None
    if name not in _TYPES:
        return name
    inputs = [graph.tensors[at] for at in operator.inputs if at != OMITTED]
    position = data_input(operator)
    if len(inputs) <= position or not operator.outputs or name == "READ_VARIABLE":
        return None
    x, output = inputs[position], graph.tensors[operator.outputs[0]]
    if name == "DEQUANTIZE" and x.type == "float16":
        return "float16 weights"
    if not takes_type(name, x.type):
        return f"{x.type} {name}"
    if has_trait(operator, MULTIPLYING) and inputs[1:] and x.type == "float32" != inputs[1].type:
        return f"dynamic-range {name}"
    feature = _missing_type(operator, x, inputs, output) or _missing_form(graph, operator, x)
    return feature and f"{name} {feature}"


def resolver_method(operator: Operator) -> str | None:
    """The method of MicroMutableOpResolver that adds this operator, if there is one."""
    name = operator.name
    if operator.is_custom:
        return _CUSTOM.get(name)
    if name not in _TYPES and name not in _WITHOUT_DATA:
        return None
    return _IRREGULAR_METHODS.get(name, "Add" + name.title().replace("_", ""))


def takes_type(name: str, type: str) -> bool:
    return type in _TYPES.get(name, ())


def is_plain_lstm(lstm: Operator) -> bool:
    """With all four gates, and no peepholes, projection or layer normalization."""
    given = {n for n, at in enumerate(lstm.inputs) if at != OMITTED}
    is_tanh = lstm.options["fused_activation_function"] == "TANH"
    return given == {0, *_LSTM_GATES} and is_tanh and not lstm.options["diagonal_recurrent_tensors"]


def is_plain_slice(operator: Operator, inputs: Sequence[Tensor]) -> bool:
    """Whether a STRIDED_SLICE has an index for every axis, and only the masks that Micro reads."""
    x, *indices = inputs
    has_other_masks = any(map(operator.options.get, ("ellipsis_mask", "new_axis_mask", "offset")))
    return not has_other_masks and all(index.shape == (len(x.shape),) for index in indices)


def _missing_type(
    operator: Operator, x: Tensor, inputs: Sequence[Tensor], output: Tensor
) -> str | None:
    """Of another tensor than the data."""
    name, types = operator.name, {tensor.type for tensor in inputs}
    takes_int64 = name in _TAKES_INT64_INDICES or has_trait(operator, MULTIPLYING)  # as a bias
    if "int64" in types - {x.type} and not takes_int64:
        return "with int64 indices"
    if name in ("ARG_MAX", "ARG_MIN", "SHAPE") and output.type != "int32":
        return f"to {output.type}"
    if name == "CAST" and (output.type == "bool" or not takes_type(name, output.type)):
        return f"to {output.type}"
    if name == "QUANTIZE" and (x.type, output.type) == ("float32", "uint8"):
        return "from float32 to uint8"
    if "int4" in types and x.type == "int16":
        return "of int16 values with int4 weights"
    if name == "FULLY_CONNECTED" and "int4" in types:
        quantization = inputs[1].quantization
        return None if quantization and quantization.per_tensor else "with per-channel int4 weights"
    return None


def _missing_form(graph: Graph, operator: Operator, x: Tensor) -> str | None:
    name, options = operator.name, operator.options
    given = {n: graph.tensors[at] for n, at in enumerate(operator.inputs) if at != OMITTED}
    activation = options.get("fused_activation_function", "NONE")
    if len(x.shape) > (highest := HIGHEST_RANK.get(name, _HIGHEST_TENSOR_RANK)):
        return f"above rank {highest}"
    if any(n in given and not given[n].has_data for n in _CONSTANT_INPUTS.get(name, ())):
        return "with computed sizes or axes"
    match name:
        case "CONCATENATION" if len(given) > MOST_CONCATENATED:
            return f"of more than {MOST_CONCATENATED} tensors"
        case "CONCATENATION" | "L2_NORMALIZATION" if activation != "NONE":
            return f"with a fused {activation}"
        case "FULLY_CONNECTED" if activation == "TANH":
            return "with a fused TANH"
        case "REVERSE_V2" if 1 in given and (axes := given[1].data) is not None:
            return "of a negative axis" if (axes < 0).any() else None
        case "STRIDED_SLICE" if not is_plain_slice(operator, list(given.values())):
            return "with an ellipsis, a new axis, an offset or fewer indices than axes"
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            if len(operator.inputs) != LSTM_INPUTS or not is_plain_lstm(operator):
                return "with other than a plain cell"
    return None
