"""Whole models, from a float file to a quantized one."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.format import load
from tests.kit import (
    GraphBuilder,
    constant,
    litert_only,
    model_of,
    one_operator,
    random_array,
    tensor,
    variable,
)
from tests.kit.micro import assert_matches_micro, needs_micro
from tests.kit.quantizing import (
    correlated,
    dense,
    layers_of,
    mlp,
    quantized,
    real_peer_outputs,
    snr,
    snr_in_qrt,
    weights,
)
from tests.optimize.quantizing.networks import unrolled_rnn

MLP = mlp(64, 64, 32, 10)
SAMPLES, UNSEEN = correlated(60, 64), correlated(40, 64, seed=7)
ROW = tensor((1, 64))


def products(content):
    """The input, weights and bias of each FULLY_CONNECTED."""
    graph = load(content).graphs[0]
    found = [op for op in graph.operators if op.name == "FULLY_CONNECTED"]
    return [[graph.tensors[at] for at in op.inputs] for op in found]


def peer_snr(model, content, x, reference=True):
    exact = qrt.Executor(model, jit=False).run(x)[0]
    return snr(exact, real_peer_outputs(content, [x], reference)[0])


def test_the_file_follows_the_specification():
    content = qrt.quantize(MLP, SAMPLES).content
    assert layers_of(content) == ["FULLY_CONNECTED:int8"] * 3
    assert {op.version for op in load(content).graphs[0].operators} == {4}
    for x, matrix, bias in products(content):
        assert (x.type, matrix.type, bias.type) == ("int8", "int8", "int32")
        assert matrix.data.min() >= -127 and not matrix.quantization.zero_points.any()
        expected = x.quantization.scales * matrix.quantization.scales
        np.testing.assert_array_equal(bias.quantization.scales, expected)
    assert peer_snr(MLP, content, UNSEEN) > 33


@pytest.mark.parametrize(
    ("recipe", "end", "matrix", "least_snr"),
    [
        ({"io": "uint8"}, "uint8", "int8", 33),
        ({"io": "float"}, "float32", "int8", 33),
        ({"activations": "int16"}, "int16", "int8", 50),
        ({"activations": "int16", "io": "uint8"}, "uint8", "int8", 33),
        ({"activations": "float", "per_tensor_dense": True}, "float32", "int8", 35),
        pytest.param({"activations": "float"}, "float32", "int8", 35, marks=litert_only),
        pytest.param({"weights": "int4"}, "int8", "int4", 27, marks=litert_only),
        pytest.param({"block_size": 32}, "float32", "int4", 27, marks=litert_only),
    ],
)
def test_types(recipe, end, matrix, least_snr):
    content = quantized(MLP, SAMPLES, **recipe).content
    executor = qrt.Executor(content, jit=False)
    ends = [(item.name, item.type) for item in (*executor.inputs, *executor.outputs)]
    assert ends == [("x", end), ("dense_2", end)]
    assert products(content)[0][1].type == matrix
    assert products(content)[0][1].quantization.block_size == recipe.get("block_size", 0)
    assert peer_snr(MLP, content, UNSEEN, reference="block_size" not in recipe) > least_snr


@needs_micro
@pytest.mark.parametrize("recipe", [{}, {"weights": "int4", "per_tensor_dense": True}])
def test_tflite_micro_runs_it(recipe):
    assert_matches_micro(quantized(MLP, SAMPLES, **recipe).content, jits=[False])


def test_inputs_make_four_bit_weights_far_better():
    blind, fitted = (
        quantized(MLP, x, weights="int4", activations="float") for x in (None, SAMPLES)
    )
    assert (blind.snr, blind.checked_on) == (None, 0)
    assert snr_in_qrt(MLP, fitted.content, UNSEEN) > snr_in_qrt(MLP, blind.content, UNSEEN) + 10


def test_the_figures_are_from_inputs_that_did_not_calibrate():
    samples = SAMPLES[:10].copy()
    samples[4::5] *= 10
    report = quantized(MLP, samples, activations="int8")
    assert (report.calibrated_on, report.checked_on) == (8, 2)
    assert report.snr == pytest.approx(snr_in_qrt(MLP, report.content, samples[4::5]), abs=0.01)
    assert report.snr < 5 and any("--min-snr" in text for text in report.warnings)


def test_any_form_of_the_same_inputs_gives_the_same_file():
    x = SAMPLES[:10]
    forms = x, (row for row in x), [{"x": row[None]} for row in x], {"x": x}, [(row,) for row in x]
    assert len({quantized(MLP, form).content for form in forms}) == 1


def test_memory_does_not_grow_with_the_inputs():
    model = one_operator("TANH", [tensor((1, 2**14))], [tensor((1, 2**14))])

    def peak(count):
        tracemalloc.start()
        quantized(model, (random_array((1, 2**14), seed=n) for n in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Twice, since any one run may happen to import, or to grow one of Python's own tables.
    assert min(peak(100), peak(100)) < peak(10) + 2**20  # the other 90 take 6 MB


def test_dead_channels_and_large_biases_fit():
    matrix = random_array((3, 64)) * np.float32([[1], [0], [1e-12]])
    graph = GraphBuilder()
    model = graph.model(dense(graph, ROW, constant(matrix), constant([0.0, 0.0, 30.0])))
    content = quantized(model, SAMPLES).content
    ((_, stored, bias),) = products(content)
    assert (stored.quantization.scales > 0).all() and np.abs(bias.data).max() < 1.01 * 2**30
    assert peer_snr(model, content, UNSEEN) > 35


def test_inputs_that_are_all_zero_give_no_zero_scale():
    tensors = load(quantized(MLP, np.zeros((3, 64), "f")).content).graphs[0].tensors
    assert all((item.quantization.scales > 0).all() for item in tensors)


def test_float16_weights():
    graph = GraphBuilder()
    matrix = graph.operator(
        "DEQUANTIZE", [constant(np.float16(weights(8, 64).data))], [tensor((8, 64))]
    )
    model = graph.model(graph.operator("FULLY_CONNECTED", [ROW, matrix, None], [tensor((1, 8))]))
    report = quantized(model, SAMPLES)
    assert layers_of(report.content) == ["FULLY_CONNECTED:int8"]
    assert [layer.index for layer in report.layers] == [1] and report.snr > 30


def test_a_float16_lstm_starts_from_zeros():
    graph = GraphBuilder()
    cell = graph.operator("DEQUANTIZE", [constant(np.zeros((1, 4), "e"))], [variable((1, 4))])
    x, gates = tensor((1, 5, 4)), [weights(4, 4, seed=n) for n in range(8)]
    biases = [constant(random_array((4,)))] * 4
    inputs = [x, *gates, *[None] * 3, *biases, None, None, variable((1, 4)), cell]
    y = graph.operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [x], fused_activation_function="TANH"
    )
    report = quantized(graph.model(y), random_array((20, 5, 4)))
    assert layers_of(report.content) == ["UNIDIRECTIONAL_SEQUENCE_LSTM:int8"] and report.snr > 25


@pytest.mark.parametrize(
    ("name", "operands", "becomes"),
    [
        ("DIV", [constant(6.0)], "MUL"),
        ("NEG", [], "MUL"),
        ("SQUARE", [], "MUL"),
        ("BATCH_MATMUL", [weights(64, 64)], "FULLY_CONNECTED"),
    ],
)
def test_an_equivalent_with_a_better_kernel(name, operands, becomes):
    model = one_operator(name, [ROW, *operands], [ROW])
    content = quantized(model, SAMPLES).content
    assert layers_of(content) == [f"{becomes}:int8"]
    assert peer_snr(model, content, SAMPLES[:1]) > 28


def test_an_operator_with_no_kernel_stays_float():
    graph = GraphBuilder()
    y = graph.operator("SIN", [dense(graph, ROW, weights(64, 64))], [ROW])
    model = graph.model(graph.operator("COS", [dense(graph, y, weights(64, 64))], [ROW]))
    report = quantized(model, SAMPLES)
    assert " ".join(layers_of(report.content)) == (
        "FULLY_CONNECTED:int8 DEQUANTIZE:float32 SIN:float32 QUANTIZE:int8 "
        "FULLY_CONNECTED:int8 DEQUANTIZE:float32 COS:float32"
    )
    assert [layer.reason for layer in report.layers] == [None, "it has no int8 kernel"] * 2
    assert "stays float" in report.notes[0]
    assert peer_snr(model, report.content, UNSEEN) > 28


def test_a_mask_stays_float_even_if_no_sample_masks_anything():
    graph = GraphBuilder()
    scores = dense(graph, ROW, weights(8, 64))
    mask = graph.operator("MUL", [tensor((1, 8)), constant(-1e9)], [tensor((1, 8))])
    masked = graph.operator("ADD", [scores, mask], [tensor((1, 8))])
    model = graph.model(graph.operator("SOFTMAX", [masked], [tensor((1, 8))], beta=1.0))
    content = quantized(model, [(x, np.zeros(8, "f")) for x in SAMPLES]).content
    assert snr_in_qrt(model, content, UNSEEN[:1], np.float32([[0, 1] * 4])) > 30


def test_minus_infinity_before_a_max_pool_is_int8():
    graph = GraphBuilder()
    padding = constant([[0, 0], [1, 1], [1, 1], [0, 0]])
    x = graph.operator(
        "PADV2", [tensor((1, 4, 4, 4)), padding, constant(-np.inf)], [tensor((1, 6, 6, 4))]
    )
    pool = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1, "padding": "VALID"}
    model = graph.model(graph.operator("MAX_POOL_2D", [x], [tensor((1, 4, 4, 4))], **pool))
    samples = -np.abs(random_array((10, 4, 4, 4)))
    content = quantized(model, samples).content
    assert layers_of(content) == ["PADV2:int8", "MAX_POOL_2D:int8"]
    assert peer_snr(model, content, samples[:1]) > 25


def test_a_fixed_scale_is_converted_for_a_concatenation():
    graph = GraphBuilder()
    x = graph.input(ROW)
    parts = [graph.operator("LOGISTIC", [x], [ROW]), x]
    model = graph.model(graph.operator("CONCATENATION", parts, [tensor((1, 128))], axis=1))
    content = quantized(model, SAMPLES).content
    assert layers_of(content) == ["LOGISTIC:int8", "QUANTIZE:int8", "CONCATENATION:int8"]
    assert peer_snr(model, content, SAMPLES[:1]) > 35


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize("spread", [1, 30])
def test_a_normalization_is_integer_unless_its_variances_differ_widely(spread, type):
    graph, one = GraphBuilder(), tensor((1, 1))
    x = graph.input(ROW)
    squares = graph.operator("MUL", [x, x], [ROW])
    variance = graph.operator("MEAN", [squares, constant([1])], [one], keep_dims=True)
    factor = graph.operator(
        "RSQRT", [graph.operator("ADD", [variance, constant(1e-6)], [one])], [one]
    )
    samples = random_array((20, 64))
    samples[0] *= spread
    report = quantized(
        graph.model(graph.operator("MUL", [x, factor], [ROW])), samples, activations=type
    )
    statistics = type if spread == 1 else "float32"
    assert [layer.activations for layer in report.layers] == [*[statistics] * 4, type]
    assert report.snr > (30 if spread == 1 or type == "int16" else 10)


def test_a_flat_softmax_would_abort_the_reference_kernel():
    graph, wide = GraphBuilder(), tensor((1, 1000))
    logits = dense(graph, ROW, constant(weights(1000, 64).data / 100))
    report = quantized(
        graph.model(graph.operator("SOFTMAX", [logits], [wide], beta=1.0)), SAMPLES[:5]
    )
    assert layers_of(report.content)[-1] == "SOFTMAX:float32"


def test_a_composite_is_inlined_and_a_branch_gets_integer_weights():
    callee, graph = load(mlp(64, 64)).graphs[0], GraphBuilder()
    y = graph.operator(
        "STABLEHLO_COMPOSITE", [ROW], [ROW], name="a", decomposition_subgraph_index=1
    )
    z = graph.operator(
        "IF", [tensor((), "bool"), y], [ROW], then_subgraph_index=1, else_subgraph_index=1
    )
    model, samples = model_of(graph.build(z), callee), [(x, True) for x in SAMPLES]
    report = quantized(model, samples)
    assert layers_of(report.content)[0] == "FULLY_CONNECTED:int8" and report.snr > 33

    def branch_types(content):
        return {item.type for item in load(content).graphs[1].tensors}

    assert branch_types(report.content) == {"float32", "int8"}
    assert branch_types(quantized(model, samples, keep=["IF"]).content) == {"float32"}


def test_an_inlined_body_leaves_nothing_behind():
    graph = GraphBuilder()
    y = graph.operator(
        "STABLEHLO_COMPOSITE", [ROW], [ROW], name="a", decomposition_subgraph_index=1
    )
    model = model_of(graph.build(y), load(mlp(64, 64)).graphs[0])
    report = quantized(model, SAMPLES)
    assert not load(report.content).graphs[1].tensors and not report.notes
    assert peer_snr(model, report.content, SAMPLES[:1]) > 30


@pytest.mark.parametrize("activations", ["int8", "float"])
def test_the_steps_of_an_unrolled_rnn_go_on_sharing_their_weights(activations):
    report = quantized(*unrolled_rnn(), activations=activations)
    assert len(report.content) < 3 * 128 * 128 and report.snr > 20


@pytest.mark.parametrize("inputs", [None, correlated(20, 256)])
@pytest.mark.parametrize(("block_size", "share"), [(None, 0.3), (32, 0.155)])
def test_signatures_go_on_sharing_their_weights(inputs, block_size, share):
    graph = load(mlp(256, 256)).graphs[0]
    model = model_of(graph, graph, signatures={"a": 0, "b": 1})
    report = quantized(model, inputs, activations="float", block_size=block_size)
    assert report.bytes_after < share * report.bytes_before
    assert list(load(report.content).signatures) == ["a", "b"]


@pytest.mark.parametrize("name", ["GATHER", "EMBEDDING_LOOKUP"])
def test_a_table_needs_no_inputs(name):
    operands = [weights(100, 32), tensor((3,), "int32")]
    model = one_operator(name, operands if name == "GATHER" else operands[::-1], [tensor((3, 32))])
    content = quantized(model, activations="float").content
    assert len(content) < len(model) / 2
    assert snr_in_qrt(model, content, np.int32([5, 0, 99])) > 35


def test_inputs_of_many_shapes():
    free = tensor((1, 1, 64), signature=(1, -1, 64))
    y = replace(free, name="y")
    model = one_operator("FULLY_CONNECTED", [free, weights(64, 64), None], [y], keep_num_dims=True)
    report = qrt.quantize(model, [SAMPLES[None, n : 2 * n + 9] for n in range(10)])
    assert qrt.Executor(report.content).inputs[0].shape_signature == (1, -1, 64)
    assert report.snr > 35


@pytest.mark.parametrize("key", [1, "dense_1", "se_1"])
def test_keeping_a_layer(key):
    report = quantized(MLP, SAMPLES, keep=[key])
    assert [x.type for x, _, _ in products(report.content)] == ["int8", "float32", "int8"]
    np.testing.assert_array_equal(products(report.content)[1][1].data, products(MLP)[1][1].data)


class TestMending:
    def test_only_the_layers_around_a_coarse_tensor_move(self):
        """One channel of the second layer is huge, and the third ignores it."""
        graph, gains = GraphBuilder(), np.float32([300] + [1] * 63)
        matrices = [weights(64, 64, seed=n).data for n in range(5)]
        matrices[1], matrices[2] = matrices[1] * gains[:, None], matrices[2] * (gains == 1)
        x = ROW
        for matrix in matrices:
            x = dense(graph, x, constant(matrix))
        model = graph.model(x)
        plain = quantized(model, SAMPLES, activations="int8")
        mended = quantized(model, SAMPLES, min_snr=28)
        assert plain.snr < 20 and mended.snr >= 28
        assert [layer.activations for layer in mended.layers] == [
            "int8",
            "int16",
            "int16",
            "int8",
            "int8",
        ]
        assert peer_snr(model, mended.content, UNSEEN) > 26

    def test_four_bit_weights_go_to_eight(self):
        plain = quantized(MLP, SAMPLES, weights="int4")
        mended = quantized(MLP, SAMPLES, weights="int4", min_snr=plain.snr + 1)
        assert mended.snr >= plain.snr + 1
        assert sorted(layer.weights for layer in mended.layers) == ["int4", "int8", "int8"]

    def test_a_goal_that_is_met_changes_nothing(self):
        assert quantized(MLP, SAMPLES, min_agreement=0.5).content == quantized(MLP, SAMPLES).content

    def test_integer_ends_bound_what_can_be_reached(self):
        with pytest.raises(qrt.InputError, match=r"out of reach.*--io float"):
            quantized(MLP, SAMPLES[:10], min_snr=70)
        assert quantized(MLP, SAMPLES[:10], min_snr=70, io="float").snr >= 70


@pytest.mark.parametrize(
    ("factor", "words"), [(1, None), (255, "very large"), (1 / 255, "very small")]
)
def test_wrongly_scaled_pictures(factor, words):
    inputs = [tensor((1, 8, 8, 3)), weights(4, 3, 3, 3), None]
    model = one_operator("CONV_2D", inputs, [tensor((1, 8, 8, 4))], stride_h=1, stride_w=1)
    warnings = quantized(model, random_array((40, 8, 8, 3)) * np.float32(factor)).warnings
    assert [words in text for text in warnings if "scaled" in text] == ([True] if words else [])


@pytest.mark.parametrize(
    ("inputs", "recipe", "message"),
    [
        (None, {}, "--activations float"),
        (None, {"activations": "float", "min_snr": 20}, "needs inputs"),
        (SAMPLES * np.nan, {}, "sample 0: input 'x' has a NaN"),
        (SAMPLES[:, :5], {}, "sample 0: its shape"),
        ([{"y": SAMPLES}], {}, "an array for each input"),
        (3, {}, "paths or arrays"),
        (SAMPLES, {"keep": [3]}, "no layer 3"),
        (SAMPLES, {"weights": "int2"}, "int2"),
        (SAMPLES, {"block_size": 20}, "multiple of 32"),
        (SAMPLES, {"block_size": 32, "activations": "int8"}, "float activations"),
        (SAMPLES, {"activations": "float", "io": "int8"}, "float too"),
        (SAMPLES, {"min_agreement": 95}, "from 0 to 1"),
    ],
)
def test_mistakes(inputs, recipe, message):
    with pytest.raises(qrt.InputError, match=message):
        qrt.quantize(MLP, inputs, **recipe)


def test_a_model_with_nothing_to_quantize():
    with pytest.raises(qrt.UnsupportedError, match="SIN stays float, as it has no int8 kernel"):
        quantized(one_operator("SIN", [ROW], [ROW]), SAMPLES)
