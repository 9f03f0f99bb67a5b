import numpy as np
import pytest

import qrt
from tests.kit import assert_matches_peer, assert_same, constant, one_operator, tensor, variable
from tests.kit.onednn_rnn import run_onednn
from tests.kit.recurrent import Weights, assert_runs_match_peer

WEIGHTS = [
    ("float32", {}),
    ("int8", {}),
    ("uint8", {"asymmetric_quantize_inputs": True}),
]


def direction(make, matrix, batch, units=6):
    weights = [make((units, 5), matrix), make((units, units), matrix)]
    return [*weights, make(units), variable((batch, units))]


@pytest.mark.parametrize(("matrix", "options"), WEIGHTS)
@pytest.mark.parametrize("activation", ["NONE", "RELU", "RELU6", "TANH"])
def test_rnn(matrix, options, activation):
    inputs = [tensor((3, 5)), *direction(Weights(), matrix, 3)]
    options = options | {"fused_activation_function": activation}
    assert_runs_match_peer(one_operator("RNN", inputs, [tensor(())], **options))


def test_dynamic_range_ties_round_as_the_peer_does():
    x = np.linspace(-100, 155, 511, dtype="float32")[None]
    weights = [constant(np.eye(511, dtype="int8"), 1.0)] * 2
    inputs = [tensor(x.shape), *weights, constant(0 * x[0]), variable(x.shape)]
    model = one_operator("RNN", inputs, [tensor(())], asymmetric_quantize_inputs=True)
    assert_matches_peer(model, x)


@pytest.mark.parametrize(("matrix", "options"), WEIGHTS)
@pytest.mark.parametrize("time_major", [False, True])
def test_sequence_rnn(matrix, options, time_major):
    inputs = [tensor((4, 3, 5)), *direction(Weights(), matrix, 3 if time_major else 4)]
    options = options | {"fused_activation_function": "TANH", "time_major": time_major}
    model = one_operator("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, [tensor(())], **options)
    assert_runs_match_peer(model)


# The peers crash on merged time-major outputs with symmetrically quantized inputs.
@pytest.mark.parametrize(("matrix", "options"), WEIGHTS[::2])
@pytest.mark.parametrize("aux", [None, "weighted", "unweighted"])
@pytest.mark.parametrize(("time_major", "merge"), [(False, True), (True, False), (True, True)])
def test_bidirectional_rnn(matrix, options, aux, time_major, merge):
    make, source, batch = Weights(), tensor((4, 3, 5)), 3 if time_major else 4
    extra = [make((units, 5), matrix) if aux == "weighted" else None for units in (6, 7)]
    directions = [*direction(make, matrix, batch, 6), *direction(make, matrix, batch, 7)]
    inputs, outputs = [source, *directions, aux and source, *extra], [tensor(())] * (2 - merge)
    options = options | {"time_major": time_major, "merge_outputs": merge}
    options["fused_activation_function"] = "TANH"
    assert_runs_match_peer(one_operator("BIDIRECTIONAL_SEQUENCE_RNN", inputs, outputs, **options))


def test_by_default_a_dynamic_range_bidirectional_rnn_runs_its_sequence_once():
    def run(x, time_major):
        make = Weights()
        directions = [*direction(make, "int8", 3, 6), *direction(make, "int8", 3, 7)]
        inputs = [tensor(x.shape), *directions, None, None, None]
        options = {"time_major": time_major, "merge_outputs": True}
        options["fused_activation_function"] = "TANH"
        model = one_operator("BIDIRECTIONAL_SEQUENCE_RNN", inputs, [tensor(())], **options)
        return qrt.Executor(model).run(x)[0]

    x = Weights()((4, 3, 5)).data
    assert_same(run(x, time_major=True), run(x.swapaxes(0, 1), time_major=False).swapaxes(0, 1))


def svdf(matrix, rank, biased=True, state="int16", **options):
    make, filters = Weights(), 6 * rank
    if options.pop("integer", False):
        time = make((filters, 3), state)
        memory = variable((2, filters * 3), state, 8 / np.iinfo(state).max)
        bias = make(6, "int32", time.quantization.scale * memory.quantization.scale)
        source, output = tensor((2, 9), "int8", 0.01, 7), tensor((), "int8", 0.03, -9)
    else:
        time, memory, bias = make((filters, 3), matrix), variable((2, filters * 3)), make(6)
        source, output = tensor((2, 9)), tensor(())
    inputs = [source, make((filters, 9), matrix), time, bias if biased else None, memory]
    options = {"rank": rank, "fused_activation_function": "RELU"} | options
    return one_operator("SVDF", inputs, [output], **options)


@pytest.mark.parametrize(("matrix", "options"), [*WEIGHTS, ("int8", {"integer": True})])
@pytest.mark.parametrize(("rank", "biased"), [(1, True), (3, False)])
def test_svdf(matrix, options, rank, biased):
    assert_runs_match_peer(svdf(matrix, rank, biased, **options), runs=5)


def test_svdf_with_int8_state_follows_the_one_with_int16():
    """TFLite Micro's form. Each of its three products is off by at most 0.7 half steps of 8/127."""
    narrow, wide = (qrt.Executor(svdf("int8", 1, state=s, integer=True)) for s in ("int8", "int16"))
    for x in np.random.default_rng(0).integers(-128, 128, (5, 2, 9), np.int8):
        assert np.abs(narrow.run(x)[0].astype(int) - wide.run(x)[0]).max() <= 3


def test_svdf_needs_a_rank_that_divides_its_filters():
    make = Weights()
    inputs = [tensor((1, 2)), make((6, 2)), make((6, 3)), None, variable((1, 18))]
    with pytest.raises(qrt.Error, match="rank 4 must divide 6 filters"):
        qrt.Executor(one_operator("SVDF", inputs, [tensor(())], rank=4)).run(np.ones((1, 2), "f"))


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize(("batch", "time_major"), [(1, False), (3, True), (3, False)])
def test_gru_is_onednns_linear_before_reset(return_sequences, batch, time_major):
    make = Weights()
    operands = make((12, 5)), make(12), make((12, 4)), make(12), make((batch, 4))
    matrix, bias, square, inner_bias, first = (item.data for item in operands)
    x = make((6, batch, 5)).data
    expected = run_onednn(
        qrt.cker.RNNParams("lbr_gru"),
        src_layer=x,
        weights_layer=matrix.T.reshape(1, 1, 5, 3, 4),
        weights_iter=square.T.reshape(1, 1, 4, 3, 4),
        bias=np.hstack([(bias + inner_bias)[:8], bias[8:], inner_bias[8:]]).reshape(1, 1, 4, 4),
        src_iter=first[None, None],
    )["dst_layer"][0 if return_sequences else -1 :]
    if not time_major and batch > 1:
        x, expected = x.swapaxes(0, 1), expected.swapaxes(0, 1)
    options = {"return_sequences": return_sequences, "time_major": time_major}
    model = one_operator("GRU", [tensor(x.shape), *operands], [tensor(())], **options)
    executor = qrt.Executor(model)
    for _ in range(2):
        assert_same(executor.run(x)[0], expected)
