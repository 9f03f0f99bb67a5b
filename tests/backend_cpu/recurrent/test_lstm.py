from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.format import load
from tests.kit import (
    PEER,
    assert_same,
    constant,
    litert_only,
    model_of,
    one_operator,
    random_inputs,
    run_peer,
    tensor,
    variable,
)
from tests.kit.recurrent import Weights, assert_runs_match_peer, basic_lstm, lstm, lstm_weights

FEATURES = [
    "",
    "cifg peephole",
    "cifg layer_norm",
    "layer_norm projection no_projection_bias",
    "peephole projection",
]


def edited(model, change):
    """The model with each tensor put through `change`, which also gets its input position."""
    graph = load(model).graphs[0]
    positions = {index: at for at, index in enumerate(graph.operators[0].inputs)}
    tensors = tuple(change(item, positions.get(at)) for at, item in enumerate(graph.tensors))
    return model_of(replace(graph, tensors=tensors))


@pytest.mark.parametrize("kind", ["float32", "hybrid", "int8"])
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize(
    "options",
    [
        {"shape": (3, 5), "asymmetric_quantize_inputs": True},
        {"time_major": True, "cell_clip": 0.6},
        {"time_major": False, "proj_clip": 0.4},
    ],
)
def test_lstm(kind, features, options):
    outputs = 4 if "projection" in features else None
    assert_runs_match_peer(lstm(kind, features, outputs=outputs, **options), 1e-4)


@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1", "SIGN_BIT"])
def test_activation(activation):
    assert_runs_match_peer(lstm("float32", fused_activation_function=activation))


@pytest.mark.parametrize("cell_bits", [0, 4, 6])
def test_cell_state_scale(cell_bits):
    assert_runs_match_peer(lstm("int8", shape=(9, 2, 5), cell_bits=cell_bits))


def test_signed_weights_labelled_uint8():
    assert_runs_match_peer(lstm("hybrid_uint8", "peephole projection"))


@litert_only
@pytest.mark.parametrize(
    ("kind", "features"),
    [("float32", "diagonal"), ("hybrid", "diagonal cifg"), ("float32", "mixed")],
)
def test_diagonal_recurrent_weights(kind, features):
    assert_runs_match_peer(lstm(kind, features, diagonal_recurrent_tensors=True))


@pytest.mark.parametrize("options", [{}, {"cell_clip": 0.3, "proj_clip": 0.5}, {"cell_clip": 1.5}])
def test_8x8_8(options):
    features = "cifg layer_norm projection"
    assert_runs_match_peer(lstm("narrow", features, (3, 5), 17, 6, cell_bits=0, **options))


@pytest.mark.parametrize("type", ["float32", "uint8"])
@pytest.mark.parametrize("stateful", [False, True])
def test_basic_kernel(type, stateful):
    assert_runs_match_peer(basic_lstm(type, stateful=stateful))


def dequantized(item, _):
    if item.quantization is None:
        return item
    data = None if item.data is None else np.float32(item.data * item.quantization.scale)
    return replace(item, type="float32", dtype=np.dtype("float32"), quantization=None, data=data)


@pytest.mark.parametrize("features", ["", "cifg peephole layer_norm projection"])
def test_int16_is_within_a_step_of_the_float_model(features):
    model = lstm("int16", features, cell_bits=3)
    graph, (x,) = load(model).graphs[0], random_inputs(model)
    source, output = (graph.tensors[at].quantization for at in (*graph.inputs, *graph.outputs))
    (real,) = run_peer(edited(model, dequantized), np.float32(x * source.scale))
    steps = np.clip(real / output.scale, -(2**15), 2**15 - 1)
    assert np.abs(qrt.Executor(model).run(x)[0] - steps).max() <= 1


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_two_halves_of_a_sequence_equal_the_whole(kind):
    model = lstm(kind, "peephole", shape=(6, 2, 5))
    (x,), executor = random_inputs(model), qrt.Executor(model)
    halves = [executor.run(part)[0] for part in (x[:2], x[2:2], x[2:])]
    assert_same(np.concatenate(halves), qrt.Executor(model).run(x)[0])


def bidirectional(matrix, features, aux=None, shape=(4, 2, 5), **options):
    make, source, features = Weights(), tensor(shape), features.split()
    batch = shape[options["time_major"]]
    cells, width = 6, 3 if "projection" in features else 6
    forward, backward = (
        lstm_weights(make, source, 1, cells, width, matrix, features)[0] for _ in range(2)
    )
    state = [variable((batch, width)), variable((batch, cells))] * 2
    # tflite-runtime 2.14 is wrong unless the aux input is as deep as the input.
    depth = 3 if aux == "weighted" and PEER == "litert" else shape[2]
    extra = [aux and tensor((*shape[:2], depth))]
    extra += [make((cells, depth), matrix) if aux == "weighted" else None for _ in range(8)]
    outputs = [tensor(())] * (1 if options["merge_outputs"] else 2)
    inputs = [source, *forward, *backward, *state, *extra]
    name, options["fused_activation_function"] = "BIDIRECTIONAL_SEQUENCE_LSTM", "TANH"
    return one_operator(name, inputs, outputs, **options)


@pytest.mark.parametrize("matrix", ["float32", "int8"])
@pytest.mark.parametrize(
    ("features", "aux", "time_major", "merge_outputs"),
    [
        ("", None, True, True),
        ("cifg peephole", None, False, False),
        ("projection", "weighted", True, False),
        ("", "weighted", False, False),
        ("peephole", "unweighted", True, True),
    ],
)
def test_bidirectional(matrix, features, aux, time_major, merge_outputs):
    options = {"time_major": time_major, "merge_outputs": merge_outputs, "cell_clip": 0.8}
    assert_runs_match_peer(bidirectional(matrix, features, aux, **options))


def test_batch_major_merged_outputs_are_the_separate_ones_joined():
    """The peers reach past their state tensors here, so they judge the unmerged model."""
    merged, apart = (
        bidirectional("float32", "", time_major=False, merge_outputs=merge)
        for merge in (True, False)
    )
    (x,) = random_inputs(merged)
    assert_same(qrt.Executor(merged).run(x)[0], np.concatenate(run_peer(apart, x), -1))


@pytest.mark.parametrize(
    ("kind", "position", "replacement", "message"),
    [
        ("float32", 2, constant(np.zeros((7, 4), "float32")), r"input 2 must be .* \[7, 5\]"),
        ("float32", 13, constant(np.zeros(7, "int32")), r"input 13 must be float32 \[7\]"),
        ("float32", 18, constant(np.zeros((2, 7), "float32")), "must be a variable"),
        ("float32", 19, variable((3, 7)), r"a batch of 2 needs \[2, 7\]"),
        ("int8", 19, variable((2, 7), "int16", 0.001), "must be a power of two"),
        ("int8", 3, constant(np.zeros((7, 5), "int8"), 1e30), "multiplier outside"),
    ],
)
def test_a_bad_tensor_is_named(kind, position, replacement, message):
    model = edited(lstm(kind), lambda item, at: replacement if at == position else item)
    with pytest.raises(qrt.Error, match=message):
        qrt.Executor(model).run(*random_inputs(model))
