"""The version that a new operator declares, so that a runtime too old for it says so.

A version marks the release in which a kernel gained a type or a feature, and an operator needs the
highest of those that it uses. This covers float32 and quantized operators.

These tables are the release history of LiteRT's kernels. An operator that is in none declares
version 1, which every runtime that has it takes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qrt.backend_cpu.registry import Trait, data_input, has_trait
from qrt.graph import OMITTED, Operator, Tensor


def _table(names_by_version: dict[int, str]) -> dict[str, int]:
    return {name: version for version, names in names_by_version.items() for name in names.split()}


_BY_INPUT_TYPE = {
    "int8": _table({
        2: """ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION
            DEPTH_TO_SPACE DEQUANTIZE EQUAL EXP GATHER GELU GREATER GREATER_EQUAL L2_NORMALIZATION
            LESS LESS_EQUAL LOG LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL
            NOT_EQUAL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RESIZE_BILINEAR
            RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT
            SPLIT_V SQRT SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TOPK_V2 TRANSPOSE
            TRANSPOSE_CONV UNPACK""",
        3: "BROADCAST_TO CAST CONV_2D DEPTHWISE_CONV_2D REVERSE_V2 SVDF TILE",
        4: "FULLY_CONNECTED",
    }),
    "int16": _table({
        2: "EXP LEAKY_RELU LOG QUANTIZE REDUCE_PROD SQRT",
        3: """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION DEQUANTIZE GATHER_ND
            GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PACK PAD PADV2 REDUCE_MAX
            REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH TOPK_V2 TRANSPOSE_CONV""",
        4: """BATCH_TO_SPACE_ND CONV_2D GATHER MAXIMUM MINIMUM MUL NOT_EQUAL RESIZE_BILINEAR
            RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND SPLIT UNPACK""",
        5: "DEPTHWISE_CONV_2D EQUAL SUB TRANSPOSE",
        7: "FULLY_CONNECTED",
    }),
    "float16": {"DEQUANTIZE": 3},
    "int4": {"DEQUANTIZE": 6, "GATHER": 7},
}  # fmt: skip
_INT4_WEIGHTS = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "EMBEDDING_LOOKUP": 4, "FULLY_CONNECTED": 10}
# With float inputs and integer weights: for one scale, and for one in each channel.
_HYBRID = {
    "CONV_2D": (2, 5),
    "DEPTHWISE_CONV_2D": (4, 6),
    "EMBEDDING_LOOKUP": (1, 4),
    "FULLY_CONNECTED": (3, 12),
    "LSTM": (3, 3),
}
# tflite-runtime 2.14 takes the usual versions of these and then computes them wrongly.
_HYBRID_INT4 = {"CONV_2D": 8, "FULLY_CONNECTED": 12}
_ASYMMETRIC_INPUTS = {"BATCH_MATMUL": 4, "FULLY_CONNECTED": 9, "LSTM": 4, "SVDF": 4}
_ABOVE_RANK_4 = _table(
    {3: "MAXIMUM MINIMUM SUB", 4: "PAD PADV2 STRIDED_SLICE TRANSPOSE", 5: "SLICE"}
)
_BY_OPTION = {
    ("FULLY_CONNECTED", "keep_num_dims"): 5,
    ("GATHER", "batch_dims"): 5,
    ("RESIZE_BILINEAR", "half_pixel_centers"): 3,
    ("RESIZE_NEAREST_NEIGHBOR", "align_corners"): 3,
    ("RESIZE_NEAREST_NEIGHBOR", "half_pixel_centers"): 3,
    ("STRIDED_SLICE", "ellipsis_mask"): 6,
    ("STRIDED_SLICE", "new_axis_mask"): 6,
    ("STRIDED_SLICE", "offset"): 8,
}


def needed_version(operator: Operator, tensors: Sequence[Tensor]) -> int:
    if operator.is_custom:
        return 1
    inputs = [tensors[at] for at in operator.inputs if at != OMITTED]
    if len(inputs) <= data_input(operator) or not operator.outputs:
        return 1
    return max(_versions(operator, inputs, tensors[operator.outputs[0]]))


def _versions(operator: Operator, inputs: Sequence[Tensor], output: Tensor) -> Iterator[int]:
    name, options = operator.name, operator.options
    x = inputs[data_input(operator)]
    yield _BY_INPUT_TYPE.get(x.type, {}).get(name, 1)
    yield from (_BY_OPTION.get((name, option), 1) for option, value in options.items() if value)
    if len(x.shape) > 4:
        yield _ABOVE_RANK_4.get(name, 1)
    if len(inputs) > 1 and (weights := inputs[1]).quantization:
        if weights.type == "int4":
            yield (
                13 if (name, x.type) == ("FULLY_CONNECTED", "int16") else _INT4_WEIGHTS.get(name, 1)
            )
        if output.type == "float32":
            by_channel = not weights.quantization.per_tensor
            is_recurrent = has_trait(operator, Trait.RECURRENT)
            yield _HYBRID.get(name, (2, 2) if is_recurrent else (1, 1))[by_channel]
            if weights.type == "int4":
                yield _HYBRID_INT4.get(name, 1)
            if options.get("asymmetric_quantize_inputs"):
                yield _ASYMMETRIC_INPUTS.get(name, 3 if is_recurrent else 1)
    match name:
        case "BROADCAST_TO":
            yield 2
        case "QUANTIZE" if output.type == "int16":
            yield 2
        case "DEQUANTIZE" if x.quantization and not x.quantization.per_tensor:
            yield 5
        case "FULLY_CONNECTED" if len(operator.inputs) == 2:
            yield 6
        case "CONV_2D" if x.shape and x.shape[-1] != inputs[1].shape[-1]:  # in groups
            yield 6
        case "DEPTHWISE_CONV_2D":
            if any(options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw"):
                yield 2
        case "TRANSPOSE_CONV":
            if options.get("fused_activation_function", "NONE") != "NONE":
                yield 4
            if len(inputs) == 4:  # with a bias
                yield 3
        case "BATCH_TO_SPACE_ND" | "SPACE_TO_BATCH_ND" if len(x.shape) != 4:
            yield 3
        case "MUL" if x.quantization and inputs[1].quantization and output.quantization:
            if x.quantization.scale * inputs[1].quantization.scale >= output.quantization.scale:
                yield 3
