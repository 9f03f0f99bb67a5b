"""The default recipe gives a model that works, judged by a peer on inputs that it never saw."""

import numpy as np
import pytest

import qrt
from qrt.format import load
from tests.kit import litert_only, needs_peer
from tests.kit.quantizing import layers_of, quantized, real_peer_outputs, snr
from tests.optimize.quantizing import networks

pytestmark = needs_peer


def tried(network, **recipe):
    """The report, and the float and the quantized outputs for the last quarter of the samples."""
    model, samples = network
    order = np.random.default_rng(1).permutation(len(samples))
    given, unseen = np.split(samples[order], [3 * len(samples) // 4])
    report = quantized(model, given, **recipe)
    exact, found = (
        np.concatenate([real_peer_outputs(content, [x[None]], False)[0] for x in unseen])
        for content in (model, report.content)
    )
    return report, exact, found


def end_types(report):
    graph = load(report.content).graphs[0]
    return graph.tensors[graph.inputs[0]].type, graph.tensors[graph.outputs[0]].type


def product_types(report):
    return [x.activations for x in report.layers if x.operator == "FULLY_CONNECTED"]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("features", [{}, {"means": [101300] * 3, "deviations": [300] * 3}])
def test_unlike_features_are_normalized_in_float(is_folded, features):
    report, exact, found = tried(networks.sensors(is_folded=is_folded, **features))
    assert np.abs(exact - found).max() < 0.05
    assert end_types(report) == ("float32", "int8")
    assert product_types(report) == ["float32"] * is_folded + ["int8"] * 2
    assert report.activations == "int8" and "the front end stays float" in report.reasons[0]


@pytest.mark.parametrize("form", [["LOG"], ["POW"], ["LOG", "RELU"]])
def test_a_spectrogram_stays_float(form):
    report, exact, found = tried(networks.spectrogram(*form))
    assert np.abs(exact - found).max() < 0.1 * exact.std(0).max()
    assert product_types(report) == ["float32"] * 3 + ["int8"] * 2


@litert_only
def test_a_spectrogram_stays_float_in_dynamic_range():
    report, exact, found = tried(networks.spectrogram("LOG"), activations="float")
    assert np.abs(exact - found).max() < 0.1 * exact.std(0).max()
    assert [x.weights for x in report.layers if x.weights][:4] == ["float32"] * 3 + ["int8"]


def test_dynamic_range_is_as_good_in_the_peer_as_the_report_says():
    report, exact, found = tried(networks.depthwise_on_unlike_channels(), activations="float")
    assert snr(exact, found) > max(report.snr - 6, 30)


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("targets", [{}, {"means": [101300], "deviations": [300]}])
def test_each_regression_output_keeps_its_precision(is_folded, targets):
    report, exact, found = tried(networks.regression(is_folded=is_folded, **targets))
    assert ((exact - found).std(0) < 0.05 * exact.std(0)).all()
    assert end_types(report) == ("int8", "float32")
    assert product_types(report) == ["int8", "float32"]
    assert report.outputs[0].channel_snr > 25


@pytest.mark.parametrize("is_folded", [False, True])
def test_one_small_output_among_dozens_keeps_its_precision(is_folded):
    targets = {"means": [0] * 40, "deviations": [1000] * 39 + [1]}
    _, exact, found = tried(networks.regression(is_folded=is_folded, **targets))
    assert ((exact - found).std(0) < 0.05 * exact.std(0)).all()


def test_measurements_from_a_picture_are_not_taken_for_logits():
    _, exact, found = tried(networks.measurements_from_a_picture())
    assert ((exact - found).std(0) < 0.05 * exact.std(0)).all()


@pytest.mark.parametrize("has_objects", [True, False])
def test_boxes_in_pixels_do_not_share_a_scale_with_scores(has_objects):
    report, exact, found = tried(networks.detector(unit=64, has_objects=has_objects))
    assert np.abs(exact - found)[:, :4].max() < 0.5 and np.abs(exact - found)[:, 4:].max() < 0.03
    assert product_types(report) == ["int8"] * 6 and "the head stays float" in report.reasons[0]
    assert (report.answers, report.agreement) == (("boxes", 1) if has_objects else (None, None))


def test_boxes_in_fractions_stay_int8():
    report, _, _ = tried(networks.detector(unit=1))
    assert end_types(report) == ("int8", "int8") and not report.reasons


def test_a_detector_is_judged_by_its_boxes():
    report, _, _ = tried(networks.detector(unit=640), activations="int8")
    assert report.agreement == 0 and any("0% of the boxes" in text for text in report.warnings)


def test_the_order_of_boxes_below_the_threshold_does_not_count():
    report = quantized(*networks.ssd())
    assert (report.answers, report.agreement, report.reasons) == ("boxes", 1, [])
    assert report.snr > 30 and not any("answers" in text for text in report.warnings)


@litert_only
def test_a_transformer_gets_dynamic_range():
    report, exact, found = tried(networks.transformer())
    assert cosines(exact, found).min() > 0.995 and report.outputs[0].cosine > 0.995
    assert (report.weights, report.activations) == ("int8", "float32")
    assert "transformer" in report.reasons[0]


@pytest.mark.parametrize("network", [networks.transformer, networks.loud_and_quiet])
def test_tflite_micro_gets_int16_in_place_of_dynamic_range(network):
    model, samples = network()
    report = quantized(model, samples, numerics="micro")
    assert report.activations == "int16" and report.outputs[0].cosine > 0.99
    assert "with int8 activations, output" in report.reasons[0]


@litert_only
def test_a_quiet_input_counts_as_much_as_a_loud_one():
    report, exact, found = tried(networks.loud_and_quiet())
    assert cosines(exact, found).min() > 0.995
    assert report.activations == "float32" and "cosine" in report.reasons[0]


@litert_only
def test_the_probabilities_of_a_few_classes_count_beside_their_order():
    _, exact, found = tried(networks.unsure_when_quiet())
    assert snr(exact, found) > 20


@pytest.mark.parametrize("has_softmax", [False, True])
def test_an_ordinary_classifier_is_int8_throughout(has_softmax):
    report = quantized(*networks.classifier(has_softmax=has_softmax))
    assert {layer.partition(":")[2] for layer in layers_of(report.content)} == {"int8"}
    assert not report.reasons


def test_layers_that_no_recipe_holds_stay_float():
    report, exact, found = tried(networks.one_fragile_layer())
    assert cosines(exact, found).min() > 0.99
    assert product_types(report) == ["int16", "float32", "float32", "int16"]


def test_inputs_that_are_far_too_small_and_all_get_one_class_are_refused():
    model, samples = networks.classifier(has_softmax=True)
    with pytest.raises(qrt.InputError, match=r"to every input that was checked.*very small"):
        quantized(model, (samples + 2) / 255)


def test_a_ruined_model_is_not_written(tmp_path):
    with pytest.raises(qrt.InputError, match=r"ruins this model.*--activations int8"):
        qrt.quantize(*networks.cancelling(), tmp_path / "out.tflite")
    assert not list(tmp_path.iterdir())


def test_a_refusal_names_too_few_inputs_as_a_likely_cause():
    model, samples = networks.cancelling()
    with pytest.raises(qrt.InputError, match="Give about 100 inputs, as 5 may be too few"):
        quantized(model, samples[:5])


@pytest.mark.parametrize("recipe", [{"activations": "int8"}, {"weights": "int4"}, {"io": "uint8"}])
def test_a_recipe_that_was_asked_for_is_written_with_a_warning(recipe):
    report = quantized(*networks.cancelling(), **recipe)
    assert report.activations == "int8"
    assert any("does not keep the model's answers" in text for text in report.warnings)


def test_named_activations_leave_no_end_float():
    report = quantized(*networks.sensors(is_folded=False), activations="int8")
    assert {layer.activations for layer in report.layers} == {"int8"} and not report.reasons
