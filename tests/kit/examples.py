"""A small, ordinary model of every operator, for each type that it accepts.

tools/operator_docs.py plans these to learn what runs natively, and the random graphs draw on them.
A function of one tensor needs no row here, nor does one in the table of binary operators.
Sizes, axes and weights are constants, and all other inputs are fed.
"""

import functools

import numpy as np

from qrt.backend_cpu.arithmetic import binary
from qrt.backend_cpu.registry import INTERNAL, registrations
from qrt.backend_cpu.user_operators import user_operators
from tests.backend_cpu.control.test_resources import table_model
from tests.backend_cpu.nn.test_detection import OPTIONS as DETECTION
from tests.backend_cpu.nn.test_mediapipe import SAME, argmax_pool, there_and_back
from tests.backend_cpu.recurrent.test_lstm import bidirectional
from tests.backend_cpu.recurrent.test_sequences import direction, svdf
from tests.kit.builder import GraphBuilder, constant, model_of, one_operator, tensor
from tests.kit.recurrent import Weights, basic_lstm, lstm
from tests.kit.signal import signal_examples
from tests.runtime.models import handle, one_step

SHAPE = (2, 4, 4, 4)
BOOL, FLOAT, INT, LONG = (tensor((), type) for type in ("bool", "float32", "int32", "int64"))
WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
POOL = WINDOW | {"filter_height": 2, "filter_width": 2}

COMPARISONS = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
ALONG_AN_AXIS = """MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD CUMSUM
EXPAND_DIMS REVERSE_V2"""


@functools.cache
def examples(type):
    """For each operator's name, a function that makes its model."""
    return (
        _single_operators(type)
        | _recurrent(type)
        | signal_examples(type)
        | _with_other_graphs(type)
    )


def _single_operators(type):
    is_quantized = type in ("uint8", "int8", "int16")
    scale = {"int16": 2.0**-15}.get(type, 2.0**-7)

    def x(*shape, scale=scale, zero_point=128 * (type == "uint8")):
        return tensor(shape, type, *((scale, zero_point) if is_quantized else ()))

    def ones(*shape, type=type, scale=scale):
        return constant(np.ones(shape, type), *((scale,) if is_quantized else ()))

    def ints(*shape):
        return tensor(shape, "int32")

    def weights(*shape):
        return ones(*shape, type="int8" if type == "int16" else type)

    def op(inputs, outputs=None, **options):
        return inputs, outputs or [x()], options

    image, pairs, lowest = x(*SHAPE), [[1, 1], [1, 1]], {"int8": -128}.get(type, 0)
    bias = ones(4, type={"float32": type, "int16": "int64"}.get(type, "int32"), scale=scale**2)
    probabilities = x(scale=2.0**-15 if type == "int16" else 2.0**-8, zero_point=lowest)
    logarithms = x(scale=2.0**-4, zero_point=lowest + 255 * (type != "int16"))
    boxes, volume = [x(9, 4), x(9), 3, 0.5, 0.1], WINDOW | {"stride_d": 1}
    gather_options = {"start_index_map": [0], "index_vector_dim": 1, "collapsed_slice_dims": [0]}
    scatter_options = {"scatter_dims_to_operand_dims": [0], "inserted_window_dims": [0]}
    own = (name for name in sorted(registrations()) if name not in user_operators)
    rows = {
        **{name: op([image]) for name in own if not name.startswith(INTERNAL)},
        **dict.fromkeys(
            (*binary.ROWS, "ADD_N", "BATCH_MATMUL", "CONCATENATION"), op([image, image])
        ),
        **dict.fromkeys(COMPARISONS.split(), op([image, image], [BOOL])),
        **dict.fromkeys(ALONG_AN_AXIS.split(), op([image, [1]])),
        **dict.fromkeys(("ARG_MAX", "ARG_MIN"), op([image, 1], [INT])),
        **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), op([image], **POOL)),
        "DEQUANTIZE": op([tensor(SHAPE, type, 0.1)], [FLOAT]),
        **dict.fromkeys(("COMPLEX_ABS", "REAL", "IMAG"), op([image], [FLOAT])),
        **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), op([image], block_size=2)),
        **dict.fromkeys(("PAD", "MIRROR_PAD"), op([x(4, 4), pairs])),
        **dict.fromkeys(
            ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), op([ones(2)], [FLOAT], seed=1)
        ),
        **dict.fromkeys(("RANK", "SHAPE"), op([image], [INT])),
        **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), op([image, [5, 5]])),
        **dict.fromkeys(("SELECT", "SELECT_V2"), op([tensor(SHAPE, "bool"), image, image])),
        **{
            f"UNSORTED_SEGMENT_{kind}": op([image, ints(2), 3])
            for kind in ("MAX", "MIN", "PROD", "SUM")
        },
        "BATCH_TO_SPACE_ND": op([x(4, 2, 2, 1), [2, 2], pairs]),
        "BITCAST": op([image], [tensor((), "int8" if type == "uint8" else "uint8")]),
        "BROADCAST_ARGS": op([x(2), x(2)]),
        "BROADCAST_TO": op([x(4), [2, 4]]),
        "BUCKETIZE": op([image], [INT], boundaries=[0.0, 1.0]),
        "CAST": op([image], [INT if type == "float32" else FLOAT]),
        "CONV_2D": op([image, weights(4, 2, 2, 4), bias], **WINDOW),
        "CONV_3D": op([x(1, *SHAPE), weights(2, 2, 2, 4, 4)], **volume),
        "CONV_3D_TRANSPOSE": op([[1, *SHAPE], weights(2, 2, 2, 4, 4), x(1, *SHAPE)], **volume),
        "DEPTHWISE_CONV_2D": op([image, weights(1, 2, 2, 4), bias], **WINDOW),
        "DILATE": op([x(4), [2], ones()]),
        "DYNAMIC_UPDATE_SLICE": op([x(4, 4), x(1, 4), ints(2)]),
        "EMBEDDING_LOOKUP": op([ints(3), ones(4, 4)]),
        "EMBEDDING_LOOKUP_SPARSE": op([ints(3), ints(3, 2), [2, 2], x(3), x(4, 4)], combiner="SUM"),
        "FAKE_QUANT": op([image], min=-1.0, max=1.0, num_bits=8),
        "FILL": op([[2, 4], x()]),
        "FULLY_CONNECTED": op([image, weights(4, 4), bias]),
        "GATHER": op([image, ints(3)]),
        "GATHER_ND": op([image, ints(3, 2)]),
        "GRU": op([x(3, 1, 5), ones(12, 5), ones(12), ones(12, 4), ones(12), ones(1, 4)]),
        "HASHTABLE_LOOKUP": op([ints(3), [1, 2], image], [x(), tensor((), "uint8")]),
        "INSTANCE_NORM": op([image, ones(4), ones(4)]),
        "LEAKY_RELU": op([image], alpha=0.1),
        "LOCAL_RESPONSE_NORMALIZATION": op([image], radius=1, bias=1.0, alpha=0.1, beta=0.75),
        "LOG_SOFTMAX": op([image], [logarithms]),
        "LOGISTIC": op([image], [probabilities]),
        "LSH_PROJECTION": op([[[0.1, 0.2]], x(3)], [INT], type="DENSE"),
        "MATRIX_SET_DIAG": op([x(4, 4), x(4)]),
        "MULTINOMIAL": op([x(2, 4), 3], [INT], seed=1),
        "NON_MAX_SUPPRESSION_V4": op(boxes, [INT, INT]),
        "NON_MAX_SUPPRESSION_V5": op([*boxes, 0.5], [INT, FLOAT, INT]),
        "ONE_HOT": op([ints(3), 4, x(), x()]),
        "PACK": op([image, image], values_count=2),
        "PADV2": op([x(4, 4), pairs, ones()]),
        "QUANTIZE": op(
            [tensor(SHAPE, type, None if type == "float32" else 0.1)], [tensor((), "int8", 0.3)]
        ),
        "RANGE": op([constant(np.array(n, type)) for n in (0, 4, 1)]),
        "REDUCE_WINDOW": op([x(4), ones(), [2], [1], [1]], reduce_function="MAXIMUM"),
        "RESHAPE": op([image, [-1]]),
        "REVERSE_SEQUENCE": op([image, ints(2)], seq_dim=1),
        "RFFT2D": op([image, [4, 4]], [tensor((), "complex64")]),
        "RMS_NORM": op([image, ones(4)]),
        "ROPE": op([image, x(4), x(4)]),
        "SCATTER_ND": op([ints(3, 1), x(3), [5]]),
        "SEGMENT_SUM": op([image, [0, 0]]),
        "SLICE": op([x(4, 4), [1, 1], [2, 2]]),
        "SOFTMAX": op([image], [probabilities], beta=1.0),
        "SPACE_TO_BATCH_ND": op([image, [2, 2], pairs]),
        "SPARSE_TO_DENSE": op([ints(3), [5], x(3), x()]),
        "SPLIT": op([1, image], [x(), x()], num_splits=2),
        "SPLIT_V": op([image, [1, 3], 1], [x(), x()], num_splits=2),
        "STABLEHLO_GATHER": op([x(4), ints(3, 1)], slice_sizes=[1], **gather_options),
        "STABLEHLO_PAD": op(
            [x(4), ones()], edge_padding_low=[1], edge_padding_high=[1], interior_padding=[0]
        ),
        "STABLEHLO_REDUCE_WINDOW": op([x(4), ones()], window_dimensions=[2], body_subgraph_index=1),
        "STABLEHLO_RNG_BIT_GENERATOR": op([x(2)], [x(2), ints(4)]),
        "STABLEHLO_SCATTER": op(
            [x(4), ints(3, 1), x(3)],
            index_vector_dim=1,
            update_computation_subgraph_index=1,
            **scatter_options,
        ),
        "STRIDED_SLICE": op([x(4), [0], [4], [2]]),
        "TILE": op([x(4), [2]]),
        "TOPK_V2": op([image, 2], [x(), INT]),
        "TRANSPOSE": op([x(4, 4), [1, 0]]),
        "TRANSPOSE_CONV": op([list(SHAPE), weights(4, 2, 2, 4), image], **WINDOW),
        "UNIQUE": op([x(4)], [x(), INT]),
        "UNPACK": op([image], [x(), x()], num=2),
        "WHERE": op([image], [LONG]),
        "aeq.hadamard_rotation": op([image], hadamard_size=4),
        "gated_delta_update": op([image] * 3 + [x(2, 4, 4)] * 2 + [image], [x(), x()]),
        "AudioSpectrogram": op([x(64, 1)], window_size=16, stride=8),
        "Convolution2DTransposeBias": op(
            [image, weights(4, 2, 2, 4), bias], custom_options=np.int32([SAME, 2, 2]).tobytes()
        ),
        "Mfcc": op(
            [x(1, 2, 33), [16000]],
            upper_frequency_limit=4000,
            filterbank_channel_count=4,
            dct_coefficient_count=2,
        ),
        "NumericVerify": op([image, tensor(SHAPE)], [FLOAT], tolerance=1.0),
        "TFLite_Detection_PostProcess": op(
            [x(1, 9, 4), x(1, 9, 6), ones(9, 4)], [FLOAT] * 4, **DETECTION
        ),
    }

    def model(name, inputs, outputs, options):
        graph = GraphBuilder()
        operands = [constant(x) if isinstance(x, int | float | list) else x for x in inputs]
        graph.operator(name, operands, outputs, **options)
        body = one_step("STABLEHLO_MAXIMUM", [x(), x()], x())  # for those that combine by a graph
        needs_body = any(option.endswith("subgraph_index") for option in options)
        return model_of(graph.build(*graph.operators[0].outputs), *[body] * needs_body)

    return {name: lambda name=name: model(name, *rows[name]) for name in rows}


def _recurrent(type):
    def rnn(name, shape, directions=1):
        inputs = [
            tensor(shape),
            *(x for _ in range(directions) for x in direction(Weights(), type, 3)),
        ]
        inputs += [None] * 3 * (directions - 1)
        return one_operator(name, inputs, [FLOAT] * directions, fused_activation_function="TANH")

    return {
        "BIDIRECTIONAL_SEQUENCE_LSTM": lambda: bidirectional(
            type, "", time_major=True, merge_outputs=True
        ),
        "BIDIRECTIONAL_SEQUENCE_RNN": lambda: rnn("BIDIRECTIONAL_SEQUENCE_RNN", (3, 4, 5), 2),
        "LSTM": lambda: basic_lstm(type) if type == "uint8" else lstm(type, shape=(2, 5)),
        "RNN": lambda: rnn("RNN", (3, 5)),
        "SVDF": lambda: svdf(type, 1, integer=type == "int8"),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda: lstm(type),
        "UNIDIRECTIONAL_SEQUENCE_RNN": lambda: rnn("UNIDIRECTIONAL_SEQUENCE_RNN", (3, 4, 5)),
        "MaxPoolingWithArgmax2D": lambda: argmax_pool(SHAPE, SAME, (2, 2), (2, 2)),
        "MaxUnpooling2D": lambda: there_and_back(SHAPE, (2, 2)),
    }


def _with_other_graphs(type):
    """Control flow and resources. The called graphs only move their tensors."""
    x = tensor((4,), type)
    reverse = one_step("REVERSE_V2", [x, constant([0])], x)

    def branches(name, selector, **options):
        floats = tensor((4,))
        negate = one_step("NEG", [floats], floats)
        return model_of(one_step(name, [selector, floats], floats, **options), negate, negate)

    def loop(name):
        main, condition, body = GraphBuilder(), GraphBuilder(), GraphBuilder()
        results = main.operator(
            name, [x, INT], [x, INT], cond_subgraph_index=1, body_subgraph_index=2
        )
        condition.input(x)
        goes_on = condition.operator("LESS", [INT, constant(3)], BOOL)
        moved = body.operator("REVERSE_V2", [x, constant([0])], x)
        counted = body.operator("ADD", [INT, constant(1)], INT)
        return model_of(main.build(*results), condition.build(goes_on), body.build(moved, counted))

    def composite():
        options = {
            "name": "example",
            "composite_attributes": b"\0",
            "decomposition_subgraph_index": 1,
        }
        return model_of(one_step("STABLEHLO_COMPOSITE", [x], x, **options), reverse)

    def variable(value):
        main, setup = GraphBuilder(), GraphBuilder("setup")
        setup.operator("ASSIGN_VARIABLE", [handle(setup), constant(np.ones(4, value.dtype))], [])
        main.operator("CALL_ONCE", [], [], init_subgraph_index=1)
        before = main.operator("READ_VARIABLE", [handle(main)], value)
        main.operator("ASSIGN_VARIABLE", [handle(main), value], [])
        return model_of(main.build(before), setup.build())

    def table():
        keys, values = constant(np.array([1], np.int64)), constant(["one"])
        return table_model(keys, values, constant(["none"]), tensor((3,), "int64"))

    return {
        "IF": lambda: branches("IF", BOOL, then_subgraph_index=1, else_subgraph_index=2),
        "STABLEHLO_CASE": lambda: branches("STABLEHLO_CASE", INT, branch_subgraph_indices=(1, 2)),
        "STABLEHLO_COMPOSITE": composite,
        "STABLEHLO_WHILE": lambda: loop("STABLEHLO_WHILE"),
        "WHILE": lambda: loop("WHILE"),
        "ASSIGN_VARIABLE": lambda: variable(x),
        **dict.fromkeys(
            ("CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"), lambda: variable(tensor((4,)))
        ),
        **dict.fromkeys(("HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT"), table),
    }
