import json
import re

import numpy as np
import pytest

from qrt.diagnose.peer import PACKAGES
from qrt.predict.loaded import LoadedModel
from tests.format.trailing import with_trailing_buffers
from tests.kit import (
    PEER,
    GraphBuilder,
    constant,
    litert_only,
    needs_peer,
    one_operator,
    random_array,
    tensor,
)
from tests.kit.micro import needs_micro
from tests.kit.portable import dilated_convolution
from tests.kit.recurrent import lstm
from tests.runtime import models

pytestmark = needs_peer

INT8, SAMPLE = "models/digits_int8.tflite", "models/digits_sample.png"


def faulty_in_the_middle():
    """Both peers' reference LOCAL_RESPONSE_NORMALIZATION is wrong."""
    graph, values = GraphBuilder(), tensor((1, 2, 2, 8))
    x = graph.operator("NEG", [values], values)
    x = graph.operator(
        "LOCAL_RESPONSE_NORMALIZATION", [x], values, radius=2, bias=1.0, alpha=1.0, beta=0.5
    )
    return graph.model(graph.operator("NEG", [x], values))


def in_place_chain():
    """2.14 writes each sum and product over its input."""
    graph, values = GraphBuilder(), tensor((1, 16))
    x = graph.operator("NEG", [values], values)
    for name in ("ADD", "MUL", "ADD"):
        x = graph.operator(name, [x, constant(random_array((1, 16)))], values)
    return graph.model(graph.operator("NEG", [x], values))


def amplifying(wrong=False):
    """Sums that differ in their last bits, of which a large multiple's fraction is all noise."""
    graph, values = GraphBuilder(), tensor((1, 2, 2, 8))
    inputs = [tensor((4, 300)), constant(random_array((8, 300))), None]
    x = graph.operator("FULLY_CONNECTED", inputs, tensor((4, 8)))
    x = graph.operator("RESHAPE", [x, constant(list(values.shape))], values)
    x = graph.operator("MUL", [x, constant([1e4])], values)
    x = graph.operator("SUB", [x, graph.operator("FLOOR", [x], values)], values)
    if wrong:
        options = {"radius": 2, "bias": 1.0, "alpha": 1.0, "beta": 0.5}
        x = graph.operator("LOCAL_RESPONSE_NORMALIZATION", [x], values, **options)
    return graph.model(x)


def test_roundings_that_add_up_pass_unless_a_tolerance_is_given(qrt, saved):
    model = saved(amplifying())
    for options in (), ("--layers",):
        finished = qrt("compare", model, "--random", 2, "--json", *options)
        found = finished.json
        assert (found["first_layer"], found["drifting_inputs"]) == (None, ["seed 0", "seed 1"])
        assert found["outputs"][0]["difference"]["differing"] > 0
        assert "each layer alone matches" in finished.err
        assert qrt("compare", model, "--random", 2, "--tolerance", 1e-4, *options).status == 1


def test_a_wrong_layer_is_found_behind_roundings_that_add_up(qrt, saved):
    finished = qrt("compare", saved(amplifying(wrong=True)), "--random", 2)
    assert finished.status == 1
    assert "first at layer 5, LOCAL_RESPONSE_NORMALIZATION" in finished.err


def test_a_fault_of_the_ordinary_run_alone_is_not_taken_for_rounding(qrt, saved, monkeypatch):
    def faulty(*arguments):
        model = LoadedModel(*arguments)
        run = model.executor.run
        model.executor.run = lambda *inputs: [-run(*inputs)[0]]
        return model

    monkeypatch.setattr("qrt.cli.commands.compare.LoadedModel", faulty)
    finished = qrt("compare", saved(amplifying()), "--random", 1)
    assert (finished.status, "arises between them" in finished.err) == (1, True)


def test_inputs_go_by_the_only_signatures_names_too(qrt, saved):
    model, x = saved(models.classifier()), random_array((1, 6), "int8")
    np.save("x.npy", x)
    np.savez("named.npz", features=x)
    for argument in "features=x.npy", "x=x.npy", "named.npz":
        assert qrt("compare", model, argument, "--json").json["runs"] == 1


@litert_only
def test_kernels_that_run_a_refused_model_are_suggested(qrt, saved):
    weights, bias = constant(random_array((2, 2, 2, 3))), constant(random_array((2,)))
    same_padding_and_strides = np.array([1, 2, 2], "<i4").tobytes()
    model = one_operator(
        "Convolution2DTransposeBias",
        [tensor((1, 4, 4, 3)), weights, bias],
        [tensor((1, 8, 8, 2))],
        custom_options=same_padding_and_strides,
    )
    finished = qrt("compare", saved(model), "--random", 1)
    assert (finished.status, "try --kernels xnnpack\n" in finished.err) == (1, True)
    assert qrt("compare", saved(model), "--random", 1, "--kernels", "xnnpack").status == 0


@needs_micro
@pytest.mark.parametrize(
    ("model", "layers"), [(lstm("int8", cells=16), 1), (models.classifier(), 3)], ids=["lstm", "fc"]
)
def test_tflite_micro_is_the_peer_of_its_numerics(qrt, saved, model, layers):
    found = qrt("compare", saved(model), "--numerics", "micro", "--layers", "--json").json
    assert (found["peer"]["package"], found["runs"]) == ("tflite-micro", 10)
    assert len(found["layers"]) == layers


@needs_micro
def test_what_tflite_micro_refuses_or_gets_wrong_is_explained(qrt, saved):
    def errors(model, *options):
        finished = qrt("compare", saved(model), "--numerics", "micro", "--random", 1, *options)
        assert finished.status == 1
        return finished.err

    assert "builtin opcode 'SIGN'" in errors(one_operator("SIGN", *[[tensor((4,))]] * 2))
    assert "past the flatbuffer" in errors(with_trailing_buffers(INT8))
    assert "only reference kernels" in errors(models.classifier(), "--kernels", "xnnpack")


@needs_micro
def test_stale_shapes_explain_a_difference_from_tflite_micro(qrt, saved):
    finished = qrt("compare", saved(dilated_convolution()), "--numerics", "micro", "--random", 1)
    assert finished.status == 1 and "stale after SPACE_TO_BATCH_ND" in finished.err


def test_no_other_peer_stands_in_for_tflite_micro(qrt, monkeypatch):
    monkeypatch.setitem(PACKAGES, "micro", "a_peer_that_is_not_installed")
    finished = qrt("compare", INT8, "--numerics", "micro")
    assert (finished.status, "pip install tflite-micro" in finished.err) == (1, True)


def test_it_says_which_peer_kernels_and_profile_it_used(qrt):
    found = qrt("compare", INT8, SAMPLE, "--json").json
    assert (found["matches"], found["runs"], found["kernels"]) == (True, 1, "reference")
    assert found["numerics"] == found["peer"]["numerics"] == PEER
    (output,) = found["outputs"]
    assert output["difference"] == {"values": 10, "differing": 0, "largest": 0}
    assert output["same_top_class"] == 1


def test_it_says_when_xnnpack_took_nothing(qrt, saved):
    def used(model):
        return qrt("compare", model, "--kernels", "xnnpack", "--random", 1, "--json").json[
            "kernels"
        ]

    assert used("models/digits_float32.tflite") == "xnnpack"
    assert used(saved(one_operator("LOGICAL_NOT", *[[tensor((4,), "bool")]] * 2))) == "optimized"


def test_layers_tell_an_own_error_from_an_inherited_one(qrt, saved):
    finished = qrt("compare", saved(faulty_in_the_middle()), "--layers", "--json")
    found = json.loads(finished.out)
    assert (finished.status, found["matches"], found["first_layer"]) == (1, False, 1)
    differ = [(x["total"]["differing"] > 0, x["own"]["differing"] > 0) for x in found["layers"]]
    assert differ == [(False, False), (True, True), (True, False)]
    assert [bool(layer["known_faults"]) for layer in found["layers"]] == [False, True, False]
    assert "first at layer 1, LOCAL_RESPONSE_NORMALIZATION" in finished.err


def test_a_known_fault_is_named_and_holds_for_its_kernels_only(qrt, saved):
    model = saved(faulty_in_the_middle())
    finished = qrt("compare", model, "--random", 2, "--seed", 7)
    assert finished.status == 1
    assert "in 2 of 2 runs, first on seed 7" in finished.err
    assert "leaves one channel out" in finished.err
    assert qrt("compare", model, "--kernels", "optimized").status == 0
    assert qrt("compare", model, "--tolerance", 10).status == 0


@pytest.mark.parametrize(
    ("model", "options", "layers"),
    [
        (in_place_chain, (), 5),
        (in_place_chain, ("--kernels", "xnnpack"), 5),
        (models.recurrent, (), 2),
        (models.accumulator, (), 2),
        (models.accumulator, ("--signature", "peek"), 2),
        (models.classifier, ("--signature", "serve"), 3),
    ],
)
def test_every_layer_matches_run_after_run(qrt, saved, model, options, layers):
    found = qrt("compare", saved(model()), "--layers", "--random", 3, "--json", *options).json
    assert (found["matches"], found["runs"], len(found["layers"])) == (True, 3, layers)


def test_a_batch_for_a_model_of_one_sample_is_compared_sample_by_sample(qrt, saved):
    np.save("batch.npy", random_array((4, 6), "int8"))
    assert qrt("compare", saved(models.classifier()), "batch.npy", "--json").json["runs"] == 4


def test_inputs_may_change_their_shapes(qrt, saved):
    free = tensor((1, 1), signature=(1, -1))
    graph = GraphBuilder()
    model = graph.model(graph.operator("NEG", [graph.operator("ABS", [free], free)], free))
    for size in (3, 5):
        np.save(f"{size}.npy", random_array((1, size)))
    found = qrt("compare", saved(model), "3.npy", "5.npy", "--layers", "--json").json
    assert [layer["own"]["values"] for layer in found["layers"]] == [8, 8]


def test_an_overflowing_softmax_is_the_peers_fault(qrt, saved):
    ends = [tensor((1, 1001), "int8", 0.1)], [tensor((1, 1001), "int8", 1 / 256, -128)]
    np.save("level.npy", np.zeros((1, 1001), np.int8))
    finished = qrt("compare", saved(one_operator("SOFTMAX", *ends, beta=1.0)), "level.npy")
    assert finished.status == 1
    # LiteRT aborts, and 2.14 gives wrong values.
    assert bool(re.search("level.npy: the peer, .* crashed", finished.err)) == (PEER == "litert")
    assert "add up to 512" in finished.err


def test_without_a_peer_it_says_how_to_get_one(qrt, no_peer):
    finished = qrt("compare", INT8)
    assert finished.status == 1
    assert "pip install ai-edge-litert" in finished.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--peer-python", "nowhere/python"), "nowhere/python"),
        (("missing.npy",), "missing.npy"),
        ((SAMPLE, "--random", 3), "leave them out"),
        (("--plot", "x.png"), "needs two models"),
        (("--tolerance", -1), "negative"),
    ],
)
def test_mistakes(qrt, arguments, message):
    finished = qrt("compare", INT8, *arguments)
    assert (finished.status, finished.out) == (1, "")
    assert message in finished.err
