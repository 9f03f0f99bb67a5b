from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.cker import RNNParams, rnn, rnn_backward
from tests.kit import assert_same
from tests.kit.onednn_rnn import run_onednn

OUTPUTS = ("dst_layer", "dst_iter", "dst_iter_c")
CELLS = {
    "relu": (RNNParams("vanilla_rnn", activation_kind="relu", alpha=0.2), ""),
    "tanh": (RNNParams("vanilla_rnn", activation_kind="tanh"), ""),
    "logistic": (RNNParams("vanilla_rnn", activation_kind="logistic"), ""),
    "lstm": (RNNParams("vanilla_lstm"), ""),
    "peephole": (RNNParams("vanilla_lstm"), "peephole"),
    "projection": (RNNParams("vanilla_lstm"), "projection"),
    "both": (RNNParams("vanilla_lstm"), "peephole projection"),
    "gru": (RNNParams("vanilla_gru"), ""),
    "lbr_gru": (RNNParams("lbr_gru"), ""),
}
DIRECTIONS = ["left2right", "right2left", "bidirectional_concat", "bidirectional_sum"]


def problem(cell, direction="left2right", layers=1, dtype="float64"):
    """Params, inputs, and gradients for the outputs."""
    params, features = CELLS[cell]
    params, rng = replace(params, direction=direction), np.random.default_rng(0)
    stack, steps, batch, cells = (layers, 1 + direction.startswith("bi")), 4, 2, 5
    outputs = 3 if "projection" in features else cells
    inputs = outputs if layers > 1 else 6
    gates = {"vanilla_rnn": 1, "vanilla_lstm": 4}.get(params.cell_kind, 3)
    shapes = {
        "src_layer": (steps, batch, inputs),
        "weights_layer": (*stack, inputs, gates, cells),
        "weights_iter": (*stack, outputs, gates, cells),
        "bias": (*stack, gates + (cell == "lbr_gru"), cells),
        "src_iter": (*stack, batch, outputs),
        "src_iter_c": gates == 4 and (*stack, batch, cells),
        "weights_peephole": "peephole" in features and (*stack, 3, cells),
        "weights_projection": "projection" in features and (*stack, cells, outputs),
    }
    diff_shapes = {
        "diff_dst_layer": (steps, batch, outputs * (1 + direction.endswith("concat"))),
        "diff_dst_iter": shapes["src_iter"],
        "diff_dst_iter_c": shapes["src_iter_c"],
    }
    tensors, diffs = (
        {name: rng.uniform(-1, 1, shape).astype(dtype) for name, shape in group.items() if shape}
        for group in (shapes, diff_shapes)
    )
    return params, tensors, diffs


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_matches_onednn(cell, direction, layers):
    params, tensors, diffs = problem(cell, direction, layers, "float32")
    expected = run_onednn(params, diffs, **tensors)
    result = rnn(params, **tensors)
    found = {name: getattr(result, name) for name in OUTPUTS}
    for name, array in (found | vars(rnn_backward(params, result, **diffs))).items():
        assert (array is None) == (name not in expected), name
        if array is not None:
            assert_same(array, expected[name], message=name)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_backward_matches_finite_differences(cell, direction):
    params, tensors, diffs = problem(cell, direction, layers=2)
    gradients = rnn_backward(params, rnn(params, **tensors), **diffs)

    def loss(**changed):
        result = rnn(params, **tensors | changed)
        return sum(np.vdot(getattr(result, name[5:]), diff) for name, diff in diffs.items())

    for name, x in tensors.items():
        nudge = np.random.default_rng(1).normal(0, 1e-6, x.shape)
        change = (loss(**{name: x + nudge}) - loss(**{name: x - nudge})) / 2
        predicted = np.vdot(getattr(gradients, f"diff_{name}"), nudge)
        assert predicted == pytest.approx(change, rel=1e-6, abs=1e-13), name


def test_what_is_left_out_is_zero():
    params, tensors, diffs = problem("lstm")
    zeros = {name: 0 * tensors.pop(name) for name in ("bias", "src_iter", "src_iter_c")}
    short, full = rnn(params, **tensors), rnn(params, **tensors, **zeros)
    assert_same(short.dst_layer, full.dst_layer, 0)
    only = {"diff_dst_iter_c": diffs["diff_dst_iter_c"]}
    padded = {name: 0 * diff for name, diff in diffs.items()} | only
    expected = rnn_backward(params, full, **padded).diff_src_iter
    assert_same(rnn_backward(params, short, **only).diff_src_iter, expected, 0)


def test_arguments_and_workspace_survive_a_backward_pass():
    params, tensors, diffs = problem("both", "bidirectional_sum", 2)
    for array in (*tensors.values(), *diffs.values()):
        array.flags.writeable = False
    result = rnn(params, **tensors)
    first, second = (rnn_backward(params, result, **diffs) for _ in range(2))
    assert_same(first.diff_weights_iter, second.diff_weights_iter, 0)


def test_arguments_may_change_before_the_backward_pass():
    params, tensors, diffs = problem("both", "bidirectional_sum", 2)
    result = rnn(params, **tensors)
    before = rnn_backward(params, result, **diffs)
    for array in tensors.values():
        array[...] = 0
    for name, after in vars(rnn_backward(params, result, **diffs)).items():
        assert_same(after, getattr(before, name), 0)


def test_inference_gives_the_same_results_and_keeps_no_workspace():
    training, tensors, diffs = problem("gru")
    params = replace(training, prop_kind="forward_inference")
    result = rnn(params, **tensors)
    assert_same(result.dst_layer, rnn(training, **tensors).dst_layer, 0)
    with pytest.raises(qrt.Error, match=r"no workspace.*forward_training"):
        rnn_backward(params, result, **diffs)


@pytest.mark.parametrize(
    ("cell", "name", "value", "message"),
    [
        ("lstm", "src_layer", np.ones((4, 6)), r"src_layer .* expected \(steps, batch, inputs\)"),
        ("lstm", "src_layer", np.ones((0, 2, 6)), "src_layer .* no axis may be empty"),
        ("lstm", "src_layer", np.ones((4, 2, 6), "uint8"), "src_layer must hold floats"),
        ("lstm", "weights_layer", np.ones((1, 2, 6, 4, 5)), r"expected \(layers, 1, 6, 4, cells\)"),
        ("lstm", "weights_iter", np.ones((1, 1, 3, 4, 5)), r"weights_iter .* \(1, 1, 5, 4, 5\)"),
        ("lstm", "weights_iter", None, "weights_iter is required"),
        ("lstm", "weights_peephole", np.ones((1, 1, 4, 5)), r"peephole .* \(1, 1, 3, 5\)"),
        ("projection", "src_iter", np.ones((1, 1, 2, 5)), r"src_iter .* \(1, 1, 2, 3\)"),
        ("lbr_gru", "bias", np.ones((1, 1, 3, 5)), r"bias .* expected \(1, 1, 4, 5\)"),
        ("gru", "src_iter_c", np.ones((1, 1, 2, 5)), "src_iter_c is for vanilla_lstm"),
        ("gru", "diff_dst_layer", np.ones((4, 2)), r"diff_dst_layer .* expected \(4, 2, 5\)"),
        ("gru", "diff_dst_iter_c", np.ones((1, 1, 2, 5)), "diff_dst_iter_c is for vanilla_lstm"),
    ],
)
def test_a_bad_tensor_is_named(cell, name, value, message):
    params, tensors, diffs = problem(cell)
    (diffs if name.startswith("diff") else tensors)[name] = value
    with pytest.raises(qrt.Error, match=message):
        rnn_backward(params, rnn(params, **tensors), **diffs)


def test_a_stack_needs_as_many_inputs_as_outputs():
    with pytest.raises(qrt.Error, match=r"src_layer has shape \(4, 2, 6\), expected \(4, 2, 5\)"):
        rnn(
            RNNParams("vanilla_rnn"),
            src_layer=np.ones((4, 2, 6)),
            weights_layer=np.ones((2, 1, 6, 1, 5)),
            weights_iter=np.ones((2, 1, 5, 1, 5)),
        )


def test_backward_needs_the_params_of_the_forward_pass():
    params, tensors, diffs = problem("tanh")
    with pytest.raises(qrt.Error, match="other params"):
        rnn_backward(replace(params, direction="right2left"), rnn(params, **tensors), **diffs)


@pytest.mark.parametrize("field", ["cell_kind", "direction", "prop_kind", "activation_kind"])
def test_an_unknown_choice_lists_the_known_ones(field):
    with pytest.raises(qrt.Error, match=f"unknown {field} 'other': choose from"):
        replace(RNNParams("vanilla_rnn"), **{field: "other"})
