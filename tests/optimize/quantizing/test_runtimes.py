"""Quantized files in the runtimes that they are made for, as docs/runtimes.md promises."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import qrt
from qrt.diagnose.micro import micro_warnings
from qrt.format import load
from qrt.optimize.quantizing.api import quantize_loaded
from qrt.optimize.quantizing.recipe import Recipe
from qrt.predict.loaded import LoadedModel, ModelOptions
from qrt.runtime.values import as_input, to_real
from tests.kit import PEER, GraphBuilder, constant, needs_peer, one_operator, random_array, tensor
from tests.kit.micro import micro_runs, needs_micro
from tests.kit.portable import (
    FREE,
    collecting_loop,
    convolution_and_dense,
    dilated_convolution,
    free,
    two_signatures,
)
from tests.kit.quantizing import layers_of, mlp, quantized, real_peer_outputs, snr, weights

PAGE = Path(__file__).parents[3] / "docs" / "runtimes.md"
ROWS = re.findall(r"^\| `(--.*)` \| (.*) \| (.*) \| (.*) \|$", PAGE.read_text(), re.M)
X = tensor((1, 4, 6))
SAME = {"padding": "SAME", "stride_h": 1, "stride_w": 1}


def recipe_of(flags):
    options = {
        name.replace("-", "_"): value or True
        for name, value in re.findall(r"--([\w-]+) ?(\w*)", flags)
    }
    return {name: int(x) if name == "block_size" else x for name, x in options.items()}


def samples_for(model, shape=None):
    graph = load(model).graphs[0]
    shapes = [shape or graph.tensors[at].shape for at in graph.inputs]
    return [
        tuple(random_array(one, seed=10 * n + at) for at, one in enumerate(shapes))
        for n in range(5)
    ]


def float_result(model, sample):
    return qrt.Executor(model, jit=False).run(*sample)[0]


def for_micro(model, samples, **recipe):
    loaded = LoadedModel(model, ModelOptions(jit=False, numerics="micro"))
    return quantize_loaded(loaded, samples, None, Recipe(**recipe)).content


def snr_in_micro(model, content, sample):
    graph = load(content).graphs[0]
    stored = [as_input(x, graph.tensors[at]) for x, at in zip(sample, graph.inputs)]
    (output,) = micro_runs(content, [stored])
    want = float_result(model, sample)
    assert output.shape == want.shape
    return snr(want, to_real(output, graph.tensors[graph.outputs[0]]))


def snr_in_peer(model, content, sample, reference):
    want, got = float_result(model, sample), real_peer_outputs(content, sample, reference)[0]
    assert got.shape == want.shape
    return snr(want, got)


def least_snr(flags):
    return 12 if "int4" in flags or "block" in flags else 25


class TestTheTable:
    def test_it_was_found(self):
        assert len(ROWS) == 10

    @needs_peer
    @pytest.mark.parametrize(("flags", "litert", "tflite", "micro"), ROWS)
    def test_the_desktop_runtimes(self, flags, litert, tflite, micro):
        model, cell = convolution_and_dense(), {"litert": litert, "tflite": tflite}[PEER]
        samples = samples_for(model)
        content = quantized(model, samples, **recipe_of(flags)).content
        on_reference = {"Yes": (False, True), "Default kernels only": (False,), "No": ()}[cell]
        for reference in (False, True):
            if reference in on_reference:
                assert snr_in_peer(model, content, samples[0], reference) > least_snr(flags)
            else:
                with pytest.raises((RuntimeError, ValueError)):
                    real_peer_outputs(content, samples[0], reference)

    @needs_micro
    @pytest.mark.parametrize(("flags", "litert", "tflite", "micro"), ROWS)
    def test_micro(self, flags, litert, tflite, micro):
        model, recipe = convolution_and_dense(), recipe_of(flags)
        samples = samples_for(model)
        if micro == "Yes":
            content = for_micro(model, samples, **recipe)
            assert snr_in_micro(model, content, samples[0]) > least_snr(flags)
            return
        with pytest.raises(qrt.UnsupportedError, match="TFLite Micro has no"):
            for_micro(model, samples, **recipe)
        with pytest.raises(RuntimeError):
            snr_in_micro(model, quantized(model, samples, **recipe).content, samples[0])


def dense(x, y, channels=32):
    inputs = [x, weights(channels, x.shape[-1]), None]
    return one_operator("FULLY_CONNECTED", inputs, [y], keep_num_dims=True)


def convolution(filters):
    inputs = [tensor((1, 3, 3, 32)), filters, constant(random_array((8,)))]
    return one_operator("CONV_2D", inputs, [tensor((1, 3, 3, 8))], **SAME)


def summed(x, y):
    return one_operator("SUM", [x, constant(1)], [y])


# Each with the shape of its samples, if that is not the file's.
WRONG_IN_2_14 = {
    "dense on a vector": (dense(tensor((8,)), tensor((32,))), None),
    "dense on sequences": (dense(tensor((1, 5, 8)), tensor((1, 5, 32))), None),
    "dense of free length": (dense(free(1, FREE, 8), free(1, FREE, 32)), (1, 7, 8)),
    "dense of free size": (dense(free(1, FREE, FREE, 8), free(1, FREE, FREE, 32)), (1, 3, 5, 8)),
    "dense without inner shapes": (dense(tensor((1, 5, 8)), tensor(())), None),
    "sum": (summed(X, tensor((1, 6))), None),
}


@needs_peer
class TestDesktop:
    @pytest.mark.parametrize("activations", ["int8", "int16"])
    @pytest.mark.parametrize("case", WRONG_IN_2_14)
    def test_an_integer_layer_is_right(self, case, activations):
        model, shape = WRONG_IN_2_14[case]
        samples = samples_for(model, shape)
        content = quantized(model, samples, activations=activations).content
        assert not any(layer.endswith("float32") for layer in layers_of(content))
        for reference in (False, True):
            assert snr_in_peer(model, content, samples[0], reference) > 30

    def test_a_dense_layer_on_sequences_takes_a_batch(self):
        model, _ = WRONG_IN_2_14["dense on sequences"]
        samples = samples_for(model)
        content = quantized(model, samples, activations="int8").content
        batch = np.concatenate([x for (x,) in samples[:3]])
        assert snr_in_peer(model, content, [batch], reference=True) > 30

    def test_a_sum_of_free_length_stays_float(self):
        graph = GraphBuilder()
        y = graph.operator("ABS", [free(1, FREE, 6)], [free(1, FREE, 6)])
        model = graph.model(graph.operator("SUM", [y, constant(1)], [tensor((1, 6))]))
        samples = samples_for(model, (1, 9, 6))
        content = quantized(model, samples, activations="int8").content
        assert "SUM:float32" in layers_of(content)
        assert snr_in_peer(model, content, [samples[0][0][:, :4]], reference=True) > 30

    def test_a_product_that_broadcasts_above_rank_4_stays_float(self):
        """Of 2.14's kernels, only XNNPACK's float one takes it."""
        x = tensor((2, 3, 2, 3, 2))
        model = alone("MUL", X, constant(random_array((2, 1, 1, 3, 1))), shape=x.shape, x=x)
        samples = samples_for(model)
        content = quantized(model, samples, activations="int8").content
        assert {"TANH:int8", "MUL:float32"} <= set(layers_of(content))

    def test_dynamic_range_channels_with_equal_scales(self):
        model = convolution(constant(np.sign(random_array((8, 3, 3, 32)))))
        content = quantized(model, activations="float").content
        assert snr_in_peer(model, content, samples_for(model)[0], reference=True) > 30

    @pytest.mark.skipif(PEER != "tflite", reason="needs tflite-runtime")
    @pytest.mark.parametrize("model", [convolution(weights(8, 3, 3, 32)), mlp(64, 32)], ids=len)
    def test_dynamic_range_int4_is_refused_by_its_version(self, model):
        content = quantized(model, activations="float", weights="int4", per_tensor_dense=True)
        with pytest.raises(ValueError, match="version"):
            real_peer_outputs(content.content, samples_for(model)[0], reference=False)

    def test_a_long_softmax_takes_a_flat_row(self):
        row = tensor((1, 1000))
        model = one_operator("SOFTMAX", [row], [row], beta=1.0)
        samples = [4 * x for (x,) in samples_for(model)]
        content = quantized(model, samples, activations="int8").content
        assert layers_of(content)[1:] == ["SOFTMAX:float32", "QUANTIZE:int8"]
        assert real_peer_outputs(content, [0 * samples[0]])[0].max() < 0.004


def alone(name, *operands, shape=X.shape, x=X, **options):
    """After a layer that can be quantized, whatever becomes of this one."""
    graph = GraphBuilder()
    y = graph.operator("ABS" if name == "POW" else "TANH", [x], [x])
    inputs = [y if operand is X else operand for operand in operands]
    return graph.model(graph.operator(name, inputs, [tensor(shape)], **options))


def strided(shape, *indices, **masks):
    return alone("STRIDED_SLICE", X, *map(constant, indices), shape=shape, **masks)


NOT_AS_IT_IS_IN_MICRO = {
    "stale shapes": dilated_convolution(),
    "a loop that collects its steps": collecting_loop(),
    "two signatures": two_signatures(),
    "EXP": alone("EXP", X),
    "GELU": alone("GELU", X),
    "GELU by tanh": alone("GELU", X, approximate=True),
    "RELU_0_TO_1": alone("RELU_0_TO_1", X),
    "RELU_N1_TO_1": alone("RELU_N1_TO_1", X),
    **{f"POW {power}": alone("POW", X, constant(power)) for power in (0.5, 2.0, 3.0)},
    "TILE": alone("TILE", X, constant([2, 1, 12]), shape=(2, 4, 72)),
    "CONCATENATION": alone("CONCATENATION", *[X] * 25, shape=(1, 100, 6), axis=-2),
    "SELECT": alone("SELECT", constant(random_array(X.shape, "bool")), X, X),
    "REVERSE_V2": alone("REVERSE_V2", X, constant([-1])),
    "GATHER": alone("GATHER", X, constant(np.int64([3, 0])), shape=(1, 2, 6), axis=1),
    "PAD": alone("PAD", X, constant(np.int64([[0, 0], [1, 2], [0, 0]])), shape=(1, 7, 6)),
    "an ellipsis": strided((1, 4, 2), [0, 1], [0, 3], [1, 1], ellipsis_mask=1),
    "a new axis": strided((1, 1, 4, 6), [0, 0], [1, 0], [1, 1], new_axis_mask=2),
    "few indices": strided((1, 2, 6), [0, 2], [1, 0], [1, -2], end_mask=2),
    "a fused TANH": alone(
        "FULLY_CONNECTED", X, weights(3, 6), None, shape=(4, 3), fused_activation_function="TANH"
    ),
}


class TestMicro:
    @needs_micro
    @pytest.mark.parametrize("activations", ["int8", "int16"])
    @pytest.mark.parametrize("case", NOT_AS_IT_IS_IN_MICRO)
    def test_it_is_right_there(self, case, activations):
        model = NOT_AS_IT_IS_IN_MICRO[case]
        samples = samples_for(model)
        content = for_micro(model, samples, activations=activations)
        assert micro_warnings(load(content), targets_micro=True) == []
        assert snr_in_micro(model, content, samples[0]) > 25

    @needs_micro
    def test_free_sizes_become_those_of_the_samples(self):
        model, shape = WRONG_IN_2_14["dense of free size"]
        samples = samples_for(model, shape)
        assert snr_in_micro(model, for_micro(model, samples), samples[0]) > 30

    def test_samples_of_several_sizes_are_refused(self):
        model, shape = WRONG_IN_2_14["dense of free length"]
        samples = samples_for(model, shape) + samples_for(model, (1, 3, 8))
        with pytest.raises(qrt.InputError, match=r"one size.*\[1, 7, 8\] and \[1, 3, 8\]"):
            for_micro(model, samples)

    @needs_micro
    def test_a_c_array_is_made_for_it_unasked(self, tmp_path):
        model, path = collecting_loop(), tmp_path / "model.cc"
        samples = samples_for(model)
        quantize_loaded(LoadedModel(model, ModelOptions(jit=False)), samples, path, Recipe())
        assert snr_in_micro(model, bytes(load(path).content), samples[0]) > 25

    def test_a_dropped_signature_is_named(self):
        model = two_signatures()
        loaded = LoadedModel(model, ModelOptions(jit=False, numerics="micro"))
        report = quantize_loaded(loaded, samples_for(model), None, Recipe())
        assert any("lacks ['wide']" in warning for warning in report.warnings)

    def test_what_it_lacks_is_named(self):
        graph = GraphBuilder()
        y = graph.operator("SIGN", [graph.operator("TANH", [X], [X])], [X])
        largest = graph.operator("ARG_MAX", [y, constant(2)], [tensor((1, 4), "int64")])
        model = graph.model(largest)
        with pytest.raises(qrt.UnsupportedError, match="no kernel for SIGN, ARG_MAX to int64"):
            for_micro(model, samples_for(model))


class TestEnds:
    @pytest.mark.parametrize("io", ["int8", "uint8", "float"])
    @pytest.mark.parametrize("make", [convolution_and_dense, dilated_convolution, two_signatures])
    def test_they_keep_their_indices_and_names(self, make, io):
        model = make()
        content = quantized(model, samples_for(model), activations="int8", io=io).content
        assert ends_of(content) == ends_of(model)

    def test_also_where_fewer_tensors_are_left(self):
        graph = GraphBuilder()
        graph.add_all([replace(X, name=f"unread_{n}") for n in range(9)])
        model = graph.model(graph.operator("TANH", [X], [X]))
        assert ends_of(for_micro(model, samples_for(model))) == ends_of(model)


def ends_of(content):
    model = load(content)
    ends = [(at, one.tensors[at].name) for one in model.graphs for at in one.inputs + one.outputs]
    return ends, {key: vars(signature) for key, signature in model.signatures.items()}
