"""Activations whose channels differ widely in range."""

import numpy as np
import pytest

import qrt
from qrt.diagnose.quantization import compare_quantized
from qrt.diagnose.samples import Case
from qrt.format import load
from qrt.graph.builder import with_graph
from qrt.optimize.quantizing.equalizing import equalized
from qrt.optimize.quantizing.reading import Reading, gather
from qrt.optimize.quantizing.samples import no_progress
from qrt.predict.loaded import LoadedModel, ModelOptions
from tests.kit import GraphBuilder, constant, needs_peer, random_array, tensor
from tests.kit.micro import assert_matches_micro, needs_micro
from tests.kit.quantizing import layers_of, quantized, real_peer_outputs, snr, weights

SHAPE, POOLED = (1, 6, 6, 8), (1, 1, 1, 8)
SAMPLES, UNSEEN = random_array((40, *SHAPE[1:])), random_array(SHAPE, seed=5) * np.float32(0.8)
UNEQUAL = np.geomspace(0.2, 40, 8, dtype=np.float32)
STRIDES = {"stride_h": 1, "stride_w": 1}


def conv(graph, x, matrix, shape=SHAPE, name=""):
    bias = constant(np.abs(matrix).mean((1, 2, 3)))
    return graph.operator(
        "CONV_2D", [x, constant(matrix), bias], [tensor(shape, name=name)], **STRIDES
    )


def unary(graph, name, x, shape=SHAPE):
    return graph.operator(name, [x], [tensor(shape)])


def swish(graph, x):
    return graph.operator("MUL", [x, unary(graph, "LOGISTIC", x)], [tensor(SHAPE)])


def excited(graph, x):
    """A squeeze-and-excitation block."""
    mean = graph.operator("MEAN", [x, constant([1, 2])], [tensor(POOLED)], keep_dims=True)
    scores = conv(graph, mean, weights(8, 1, 1, 8, seed=3).data / UNEQUAL, POOLED)
    return graph.operator("MUL", [x, unary(graph, "LOGISTIC", scores, POOLED)], [tensor(SHAPE)])


BETWEEN = {
    "relu": lambda graph, x: unary(graph, "RELU", x),
    "swish": swish,
    "hard swish": lambda graph, x: unary(graph, "HARD_SWISH", x),
    "excitation": lambda graph, x: excited(graph, unary(graph, "HARD_SWISH", x)),
    "square": lambda graph, x: graph.operator("MUL", [x, x], [tensor(SHAPE)]),
    "relu6": lambda graph, x: unary(graph, "RELU6", x),
    "channel mean": lambda graph, x: graph.operator(
        "MUL",
        [x, graph.operator("MEAN", [x, constant([-1])], [tensor((1, 6, 6, 1))], keep_dims=True)],
        [tensor(SHAPE)],
    ),
}


def network(between, ranges=UNEQUAL):
    """Its last layer weights every channel's information alike."""
    graph = GraphBuilder()
    matrix = weights(8, 1, 1, 8).data * ranges[:, None, None, None]
    x = BETWEEN[between](graph, conv(graph, graph.input(tensor(SHAPE)), matrix, name="wide"))
    return graph.model(conv(graph, x, weights(8, 3, 3, 8, seed=1).data / ranges))


@needs_peer
@pytest.mark.parametrize("between", ["relu", "swish", "hard swish", "excitation"])
def test_narrow_channels_keep_their_information(between):
    model = network(between)
    exact = qrt.Executor(model, jit=False).run(UNSEEN)[0]

    def decibels(equalize):
        content = quantized(model, SAMPLES, equalize=equalize, activations="int8").content
        return snr(exact, real_peer_outputs(content, [UNSEEN])[0])

    assert decibels(True) > max(decibels(False) + 8, 20)


@pytest.mark.parametrize("between", BETWEEN)
def test_the_float_graph_computes_what_it_did(between):
    model = load(content := network(between))
    loaded = LoadedModel(content, ModelOptions(jit=False))
    graph, _ = equalized(model, 0, gather(loaded, SAMPLES, Reading(), no_progress))
    before, after = (
        qrt.Executor(one, jit=False).run(UNSEEN)[0] for one in (model, with_graph(model, 0, graph))
    )
    assert snr(before, after) > 100
    # A tensor whose values have changed must not pass for the float model's.
    is_renamed = "wide" not in [tensor.name for tensor in graph.tensors]
    assert is_renamed == (between not in ("square", "relu6", "channel mean"))


def test_similar_channels_get_no_gate_and_no_range_that_hard_swish_ignores():
    content = quantized(network("hard swish", np.full(8, 20, np.float32)), SAMPLES).content
    assert layers_of(content) == ["CONV_2D:int8", "HARD_SWISH:int8", "CONV_2D:int8"]
    (grid,) = (x.quantization for x in load(content).graphs[0].tensors if x.name == "wide")
    assert -4 < (-128 - grid.zero_point) * grid.scale <= -3


def test_a_kept_layer_keeps_its_weights():
    model = network("relu")
    before, after = (
        load(content).graphs[0]
        for content in (model, quantized(model, SAMPLES, keep=[0], activations="int8").content)
    )
    kept = [
        graph.tensors[next(op for op in graph.operators if op.name == "CONV_2D").inputs[1]].data
        for graph in (before, after)
    ]
    np.testing.assert_array_equal(*kept)


@needs_peer
def test_a_channel_that_the_samples_hardly_excite_is_not_clipped():
    """Half of the channels are rectified away on all samples but one, where they are faint."""
    samples = np.abs(SAMPLES)
    samples[..., 4:] *= -1
    samples[1, 0, 0, 4:], samples[1, 0, 1, 4:] = 0.01, 0
    graph, identity = GraphBuilder(), np.eye(8, dtype=np.float32).reshape(8, 1, 1, 8)
    inputs = [graph.input(tensor(SHAPE)), constant(identity), None]
    x = graph.operator(
        "CONV_2D", inputs, [tensor(SHAPE)], fused_activation_function="RELU", **STRIDES
    )
    model = graph.model(conv(graph, x, weights(8, 3, 3, 8).data))
    content, unseen = quantized(model, samples).content, np.abs(UNSEEN) / 2
    exact = qrt.Executor(model, jit=False).run(unseen)[0]
    assert snr(exact, real_peer_outputs(content, [unseen])[0]) > 20


@needs_micro
@pytest.mark.parametrize("between", ["swish", "hard swish"])
def test_tflite_micro_runs_a_gate(between):
    content = quantized(network(between), SAMPLES).content
    assert "DEPTHWISE_CONV_2D:int8" in layers_of(content)
    assert_matches_micro(content, jits=[False])


def test_compare_does_not_take_an_equalized_tensor_for_noise():
    model = network("relu")
    contents = model, quantized(model, SAMPLES).content
    pair = (LoadedModel(content, ModelOptions(jit=False)) for content in contents)
    report = compare_quantized(*pair, [Case("unseen", [UNSEEN])])
    assert report.unpaired == [0, 1]
    assert min(layer.total_snr for layer in report.layers) > 20
