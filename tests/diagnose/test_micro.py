"""Each warning of TFLite Micro's is held against the wheel: it does give another result there."""

import numpy as np
import pytest

import qrt
from qrt.diagnose.inspection import inspect_model
from qrt.diagnose.micro import resolver_methods
from qrt.format import load
from qrt.predict.loaded import ModelOptions
from tests.format.trailing import with_trailing_buffers
from tests.kit import (
    GraphBuilder,
    constant,
    one_operator,
    random_array,
    random_inputs,
    sparse,
    tensor,
)
from tests.kit.micro import micro_runs, needs_micro
from tests.kit.portable import collecting_loop, dilated_convolution
from tests.kit.products import KINDS
from tests.runtime import models


def warnings(model, numerics="tflite"):
    return inspect_model(load(model), ModelOptions(numerics=numerics, jit=False)).warnings


def int8(shape, scale=0.1, zero_point=0):
    return tensor(shape, "int8", scale, zero_point)


def sparse_weights():
    weights = sparse(constant(np.triu(random_array((4, 8)), 1)))
    return one_operator("FULLY_CONNECTED", [tensor((1, 8)), weights, None], [tensor((1, 4))])


def depthwise_with_int32_bias():
    *inputs, output = KINDS["int16-bias32"].operands((1, 3, 3, 4), (1, 3, 3, 4), 3)
    output = tensor((1, 1, 1, 4), "int16", output.quantization.scale)
    options = {"padding": "VALID", "stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
    return one_operator("DEPTHWISE_CONV_2D", inputs, [output], **options)


MISHANDLED = {
    "past the flatbuffer": lambda: with_trailing_buffers(models.classifier()),
    "sparse weights": sparse_weights,
    "an int32 bias": depthwise_with_int32_bias,
    "per-channel scales": lambda: one_operator(
        "DEQUANTIZE", [constant(random_array((2, 3), "int8"), [0.1, 0.5])], [tensor((2, 3))]
    ),
    "in RELU6": lambda: one_operator("RELU6", [int8((64,))], [int8((64,), 6 / 255, -128)]),
    "in SPACE_TO_BATCH_ND": lambda: one_operator(
        "SPACE_TO_BATCH_ND",
        [int8((1, 2, 2, 1), 0.1, 9), constant([2, 2]), constant([[1, 1], [1, 1]])],
        [int8((4, 2, 2, 1), 0.1, 9)],
    ),
}


@pytest.mark.parametrize("words", MISHANDLED)
def test_a_silent_fault_is_warned_of(words):
    (warning,) = warnings(MISHANDLED[words]())
    assert warning.startswith("TFLite Micro") and words in warning


@needs_micro
@pytest.mark.parametrize("words", MISHANDLED)
def test_the_wheel_has_the_fault(words):
    model = MISHANDLED[words]()
    inputs = random_inputs(model)
    right = qrt.Executor(model, jit=False).run(*inputs)[0]
    assert not np.allclose(micro_runs(model, [inputs])[0], right, atol=1e-3)


def test_stale_shapes_are_warned_of():
    (warning,) = warnings(dilated_convolution())
    assert "stale" in warning and "SPACE_TO_BATCH_ND gives [2, 6, 3], not [1, 6, 3]" in warning


def test_so_is_a_size_that_changes():
    (warning,) = warnings(collecting_loop())
    assert "a SLICE whose size changes" in warning


@needs_micro  # without which there is a warning that its arena is unknown
def test_a_sound_model_gets_no_warning():
    same_scale = one_operator("RELU6", [int8((4,))], [int8((4,))])
    for model in models.classifier(), same_scale:
        assert warnings(model) == warnings(model, "micro") == []


def test_missing_kernels_are_listed_only_for_those_who_ask_for_micro():
    weights = constant(random_array((4, 8), "int8"), 0.1)
    hybrid = one_operator("FULLY_CONNECTED", [tensor((1, 8)), weights, None], [tensor((1, 4))])
    sign = one_operator("SIGN", [tensor((4,))], [tensor((4,))])
    exp = one_operator("EXP", [int8((4,))], [int8((4,))])
    kernels = {hybrid: "dynamic-range FULLY_CONNECTED", sign: "SIGN", exp: "int8 EXP"}
    for model, kernel in kernels.items():
        assert warnings(model) == []
        assert warnings(model, "micro") == [f"TFLite Micro has no kernel for {kernel}"]


def test_the_resolver_has_the_names_of_its_header():
    methods = {
        "ADD_N": "AddAddN",
        "BATCH_MATMUL": "AddBatchMatMul",
        "BATCH_TO_SPACE_ND": "AddBatchToSpaceNd",
        "CUMSUM": "AddCumSum",
        "DEPTHWISE_CONV_2D": "AddDepthwiseConv2D",
        "L2_POOL_2D": "AddL2Pool2D",
        "PADV2": "AddPadV2",
        "SELECT_V2": "AddSelectV2",
        "SignalPCAN": "AddPCAN",
        "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
        "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    }
    graph = GraphBuilder()
    outputs = [
        graph.operator(x, [tensor((1,))], [tensor((1,))]) for x in (*methods, "GELU", "ADD_N")
    ]
    assert resolver_methods(load(graph.model(*outputs))) == sorted(methods.values())


def test_the_resolver_serves_the_graphs_that_a_loop_calls():
    model = load(collecting_loop())
    called = {f"Add{op.name.title()}" for op in model.graphs[1].operators if "_" not in op.name}
    assert called and {"AddWhile", *called} <= set(resolver_methods(model))
