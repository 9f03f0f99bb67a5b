"""The tables of a .tflite file, and where onert's .circle departs from them."""

from __future__ import annotations

from typing import NamedTuple

from qrt.format.flatbuffer import Record, Schema, enum
from qrt.format.operator_table import BUILTINS, CIRCLE_BUILTINS, OPTIONS, OPTIONS_2

# The format's types in the order of their codes, each with the dtype of its arrays.
# One that NumPy lacks is widened to one that holds all of its values.
DTYPES = {
    "float32": "<f4",
    "float16": "<f2",
    "int32": "<i4",
    "uint8": "u1",
    "int64": "<i8",
    "string": "O",
    "bool": "?",
    "int16": "<i2",
    "complex64": "<c8",
    "int8": "i1",
    "float64": "<f8",
    "complex128": "<c16",
    "uint64": "<u8",
    "resource": "O",
    "variant": "O",
    "uint32": "<u4",
    "uint16": "<u2",
    "int4": "i1",
    "bfloat16": "<f4",
    "int2": "i1",
    "uint4": "u1",
    "float8_e4m3fn": "<f4",
    "float8_e5m2": "<f4",
}
_TYPES = dict(enumerate(map(str.upper, DTYPES)))
_CIRCLE_TYPES = "UINT4 GGML_Q4_0 GGML_Q4_1 GGML_Q8_0 GGML_Q8_1 MXFP4 MXINT8"  # from -1 down

_TENSOR = """shape:[int] type:TensorType buffer:uint name:string quantization:Quantization
    is_variable:bool sparsity:Sparsity shape_signature:[int] has_rank:bool
    variant_tensors:[Variant]"""

_TABLES = {
    "Model": """version:uint operator_codes:[OperatorCode] subgraphs:[SubGraph] description:string
        buffers:[Buffer] _ metadata:[Metadata] signature_defs:[SignatureDef]
        external_buffer_groups:[ExternalGroup] external_buffers:[ExternalBuffer]""",
    "OperatorCode": """deprecated_builtin_code:byte custom_code:string version:int=1
        builtin_code:int""",
    "SubGraph": """tensors:[Tensor] inputs:[int] outputs:[int] operators:[Operator] name:string
        debug_metadata_index:int=-1""",
    "Buffer": "data:bytes offset:ulong size:ulong",
    "ExternalGroup": "name:string",
    "ExternalBuffer": "id:uint group:uint offset:ulong length:ulong packing:string",
    "Metadata": "name:string buffer:uint",
    "SignatureDef": """inputs:[TensorMap] outputs:[TensorMap] signature_key:string _
        subgraph_index:uint""",
    "TensorMap": "name:string tensor_index:uint",
    "Operator": """opcode_index:uint inputs:[int] outputs:[int] builtin_options:Options
        custom_options:bytes _ mutating_variable_inputs:[bool] intermediates:[int]
        large_custom_options_offset:ulong large_custom_options_size:ulong
        builtin_options_2:Options2 debug_metadata_index:int=-1""",
    "Tensor": f"{_TENSOR} external_buffer:uint",
    "Variant": "shape:[int] type:TensorType has_rank:bool",
    "Quantization": """min:[float] max:[float] scale:<float> zero_point:<long> details:Details
        quantized_dimension:int""",
    "Custom": "custom:bytes",
    "Blockwise": "scales:int zero_points:int block_size:int block_shape:[int]",
    "MultiAxis": "scales:int zero_points:int block_size:int quantized_dimensions:[int]",
    "Sparsity": "traversal_order:[int] block_map:[int] dim_metadata:[Dimension]",
    "Dimension": "format:Format dense_size:int array_segments:Indices array_indices:Indices",
    "Int32Vector": "values:<int>",
    "Uint16Vector": "values:<ushort>",
    "Uint8Vector": "values:<ubyte>",
    **dict(OPTIONS.values()),
    **dict(OPTIONS_2.values()),
}

_ENUMS = {
    "TensorType": ("byte", _TYPES),
    "Format": enum("DENSE SPARSE_CSR"),
    "Padding": enum("SAME VALID"),
    "Activation": enum("NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT"),
    "Projection": enum("UNKNOWN SPARSE DENSE"),
    "WeightsFormat": enum("DEFAULT SHUFFLED4x16INT8"),
    "LSTMKernel": enum("FULL BASIC"),
    "Combiner": enum("SUM MEAN SQRTN"),
    "MirrorMode": enum("REFLECT SYMMETRIC"),
    "RoPEMode": enum("GPT_NEOX GPT_J", "int"),
    "Precision": enum("DEFAULT HIGH HIGHEST", "uint"),
    "Comparison": enum("EQ NE GE GT LE LT", "uint", "STABLEHLO_COMPARISON_DIRECTION_"),
    "ComparisonType": enum(
        "NOTYPE FLOAT FLOAT_TOTAL_ORDER SIGNED UNSIGNED", "uint", "STABLEHLO_COMPARISON_TYPE_"
    ),
    "RngAlgorithm": enum("DEFAULT PHILOX THREEFRY"),
    "ReduceFunction": enum("UNSUPPORTED ADD MUL MINIMUM MAXIMUM ALL ANY", "int"),
    "OptionsFormat": enum("FLEXBUFFERS"),
}

_UNIONS = {
    "Options": {member: table for member, (table, _) in OPTIONS.items()},
    "Options2": {member: table for member, (table, _) in OPTIONS_2.items()},
    "Details": {1: "Custom", 2: "Blockwise", 3: "MultiAxis"},
    "Indices": {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"},
}

# For each operator that has options: the Operator's field, the union's member, and its table.
OPTIONS_OF = {
    name: (field, member, table)
    for field, union in (("builtin_options", OPTIONS), ("builtin_options_2", OPTIONS_2))
    for member, (table, _) in union.items()
    for name in table.split()
}


class Dialect(NamedTuple):
    """TFLite or Circle, which differ in their schemas and their operators."""

    identifier: bytes
    schema: Schema
    operators: dict[int, str]


TFLITE = Dialect(b"TFL3", Schema(_TABLES, _ENUMS, _UNIONS), dict(enumerate(BUILTINS.split())))
CIRCLE = Dialect(
    b"CIR0",
    Schema(
        _TABLES | {"Tensor": f"{_TENSOR} compression_type:byte"},
        _ENUMS
        | {"TensorType": ("byte", _TYPES | dict(zip(range(-1, -8, -1), _CIRCLE_TYPES.split())))},
        _UNIONS | {"Details": {1: "Custom", 3: "Blockwise"}},
    ),
    TFLITE.operators | CIRCLE_BUILTINS,
)
DIALECTS = {dialect.identifier: dialect for dialect in (TFLITE, CIRCLE)}


def default_options(operator: str) -> Record:
    """The options of a builtin operator whose file states none."""
    return TFLITE.schema.defaults(OPTIONS_OF[operator][2]) if operator in OPTIONS_OF else {}
