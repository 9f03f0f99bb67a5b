"""The quantizer, the writer and the trainer know an operator by its registration alone."""

import numpy as np
import pytest

import qrt
from qrt.backend_cpu.arithmetic.products import product_arithmetic
from qrt.backend_cpu.checks import moved_input
from qrt.backend_cpu.layer import Layer
from qrt.backend_cpu.registry import FLOAT, Trait, Weights, operator, registrations
from qrt.cker.nn import matmul
from qrt.format import load
from qrt.optimize.quantizing import structure
from qrt.optimize.training.parameters import find_parameters
from tests.kit import constant
from tests.kit.quantizing import layers_of, quantized, snr, weights
from tests.optimize.quantizing import networks
from tests.optimize.quantizing.networks import Network, normal

TYPES = (*FLOAT, "int8", "int16")


@pytest.fixture
def new_operators():
    @operator("Cummax", TYPES, Trait.INT8 | Trait.SAME_SCALE)
    def configure_cummax(node):
        return Layer(lambda x: np.maximum.accumulate(x, axis=-1), [moved_input(node).shape])

    by_columns = Weights(position=0, bias_position=1, channel_axis=1)

    @operator("Affine", TYPES, Trait.MATMUL | Trait.QUANTIZES, data_input=2, weights=by_columns)
    def configure_affine(node):
        matrix, bias, x = (node.input(position) for position in range(3))
        units = matrix.shape[1]
        params = matmul.FullyConnectedParams(product_arithmetic(node, x, matrix, bias, units))

        def affine(matrix, bias, x):
            return matmul.fully_connected(params, x, matrix.T, bias)

        return Layer(affine, [(x.shape[0], units)], operands=(0, 1, 2))

    yield
    del registrations()["Cummax"], registrations()["Affine"]


@pytest.mark.parametrize(("type", "cummax_type"), [("int8", "int8"), ("int16", "float32")])
def test_new_operators_quantize_save_and_run(new_operators, type, cummax_type, tmp_path):
    net, samples = Network(1, 16), normal(60, 16)
    x = net.apply("Cummax", net.dense(net.x, 24))
    matrix = net.add(constant(weights(8, 24).data.T.copy()))
    model = net.model(net.apply("Affine", matrix, normal(8), x, shape=(1, 8)))
    path = tmp_path / "quantized.tflite"
    qrt.quantize(model, samples, path, activations=type)

    assert {f"Cummax:{cummax_type}", f"Affine:{type}"} <= set(layers_of(path))
    (graph,) = load(path).graphs
    by_name = {op.name: op for op in graph.operators}
    stored, bias, _ = (graph.tensors[at] for at in by_name["Affine"].inputs)
    assert (stored.type, stored.quantization.axis, bias.dtype.kind) == ("int8", 1, "i")
    assert stored.quantization.scales.shape == (8,)
    if cummax_type == "int8":
        ends = by_name["Cummax"].inputs + by_name["Cummax"].outputs
        given, result = (graph.tensors[at].quantization for at in ends)
        assert (given.scale, given.zero_point) == (result.scale, result.zero_point)
    exact, found = (qrt.Executor(one).run(samples[:1]).real(0) for one in (model, path))
    assert snr(exact, found) > 30


def test_traits_name_only_types_that_the_operator_takes():
    for name, known in registrations().items():
        for type, trait in ("int8", Trait.INT8), ("int16", Trait.INT16):
            assert known.accepts(type) or trait not in known.traits, name


def test_the_quantizer_and_the_trainer_agree_on_what_a_layer_is():
    net, window = Network(1, 2, 2, 2, 4), networks.STRIDE_1 | {"stride_d": 1}
    x = net.apply("CONV_3D", net.x, normal(1, 1, 1, 4, 4), **window)
    (graph,) = load(net.model(net.dense(net.apply("RELU", x), 3))).graphs
    assert structure.layers_of(graph) == set(find_parameters(graph, None, False).layers) == {0, 2}
    assert not structure.front_end(graph).operators


def test_logits_from_a_matrix_product_are_judged_as_classes():
    """A converter writes a dense layer with no bias so."""
    net, pictures = Network(1, 8, 8, 3), 0.1 * normal(40, 192) + np.eye(40, 192, dtype="f4")
    logits = net.apply("BATCH_MATMUL", net.reshape(net.x, 1, 192), np.eye(192, dtype="f4"))
    report = quantized(net.model(logits), pictures.reshape(40, 8, 8, 3), activations="int8")
    assert report.answers == "top class" and report.outputs[0].cosine is None


@pytest.mark.parametrize("compressor", ["LOG", "POW"])
def test_a_filter_bank_does_not_train_before_any_compressor(compressor):
    """One step would give it negative weights, and the next a loss of NaN."""
    model, sounds = networks.spectrogram(compressor)
    trainer = qrt.Trainer(model, trainable="all", learning_rate=0.01)
    losses = [trainer.step(sounds[:8], np.arange(8) % 4) for _ in range(5)]
    assert losses[-1] < losses[0]


def test_a_layer_before_the_root_of_a_normalization_trains():
    net = Network(1, 8)
    x = net.dense(net.x, 8)
    deviation = net.apply("SQRT", net.mean(net.apply("MUL", x, x), 1))
    (graph,) = load(net.model(net.dense(net.apply("DIV", x, deviation), 3))).graphs
    assert find_parameters(graph, None, False).layers == (0, 5)


def test_a_filter_bank_that_ends_a_model_does_not_train():
    net = Network(1, 4)
    bands = net.dense(net.apply("TANH", net.dense(net.x, 4)), 4, matrix=np.eye(4))
    with pytest.raises(qrt.InputError, match="no weights to train"):
        qrt.Trainer(net.model(net.apply("LOG", bands)), trainable="all")
