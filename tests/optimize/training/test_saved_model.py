"""Models as files really come, and what the trained file keeps and loses."""

import json
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.format.metadata import (
    BUFFER_NAME,
    EXTRA_BUFFER_NAME,
    IDENTIFIER,
    SCHEMA,
    read_metadata,
    root_record,
)
from qrt.format.writer import write_flatbuffer, write_model
from qrt.predict.loaded import LoadedModel
from tests.compiler.networks import Network
from tests.kit import assert_matches_peer, constant, model_of, needs_peer, tensor
from tests.optimize.training.models import classifier, listener, mobilenet, pictures

LABELS = ["red", "green", "blue"]
ROWS, CLASSES = np.random.default_rng(0).normal(size=(6, 4)).astype("f4"), np.arange(6) % 2


@pytest.fixture
def trained(tmp_path):
    def train(content, x, targets, **options):
        trainer = qrt.Trainer(content, **options)
        trainer.step(x, targets)
        trainer.save(tmp_path / "trained.tflite")
        return (tmp_path / "trained.tflite").read_bytes()

    return train


def with_metadata(content, files, **root):
    buffer = write_flatbuffer(SCHEMA, "Model", root, IDENTIFIER)
    return write_model(replace(load(content), metadata={BUFFER_NAME: buffer}), files=files)


def well_described():
    tokenizer = {"options": (6, {"delimiter": " ", "vocabulary": [{"name": "labels.txt"}]})}
    files = [
        {"name": "en.txt", "type": 2, "locale": "en"},
        {"name": "de.txt", "type": 2, "locale": "de"},
        {"name": "scores.csv", "type": 4},
    ]
    units = [{"options": (2, {"default_score": 0.5})}, {"options": (3, {"score": 0.9})}]
    subgraph = {
        "inputs": [{"process_units": [tokenizer]}],
        "outputs": [{"description": "old", "files": files, "process_units": units}],
        "custom": [{"name": "DETECTOR_METADATA", "data": b"old"}],
    }
    packed = dict.fromkeys(["en.txt", "de.txt", "labelmap.txt"], b"old0\nold1\nold2\n")
    packed |= {"scores.csv": b"1,1,0\n" * 3, "labels.txt": b"word 1\n", "LICENSE": b"terms"}
    about = {"description": "Finds old things", "license": "MIT", "subgraphs": [subgraph]}
    return with_metadata(classifier("float32"), packed, **about)


def test_a_new_head_loses_all_that_described_the_old_one(trained):
    content = trained(well_described(), *pictures(3), labels=LABELS)
    assert b"old" not in content
    metadata = read_metadata(load(content))
    assert set(metadata.files) == {"labels.txt", "LICENSE", "output_labels.txt"}
    assert (metadata.files["labels.txt"], metadata.license) == (b"word 1\n", "MIT")
    assert root_record(load(content))["subgraphs"][0]["inputs"][0]["process_units"]
    (head,) = LoadedModel(content).heads
    assert (head.labels, head.calibration, head.threshold) == (dict(enumerate(LABELS)), None, None)


def test_a_kept_head_keeps_its_names_and_loses_its_calibration(trained):
    metadata = read_metadata(load(trained(well_described(), *pictures(3))))
    (said,) = metadata.outputs
    assert said.label_files == ("en.txt", "de.txt") and "scores.csv" not in metadata.files
    assert (said.score_transformation, said.threshold) == (None, None)


@pytest.mark.parametrize(("task", "fit"), [("classify", "crop"), ("detect", "letterbox")])
def test_an_ultralytics_export_loses_its_names_and_keeps_its_pictures(trained, task, fit):
    export = json.dumps({"task": task, "stride": 1, "names": {"0": "a", "1": "b", "2": "c"}})
    source = write_model(load(classifier("float32")), files={"metadata.json": export.encode()})
    model = LoadedModel(trained(source, *pictures(3), labels=LABELS))
    assert model.export is None and model.labels == dict(enumerate(LABELS))
    (port,) = model.ports
    assert (port.fit, port.scale.mean, port.scale.std) == (fit, (0,), (255,))


@pytest.mark.parametrize("text", [b"{", b"[]", b'[{"fit": "fold"}]', b'[{"window": "long"}]'])
def test_a_fit_or_a_window_that_makes_no_sense_is_damage(text):
    with pytest.raises(qrt.ModelError, match=EXTRA_BUFFER_NAME):
        read_metadata(replace(load(classifier("float32")), metadata={EXTRA_BUFFER_NAME: text}))


@needs_peer
@pytest.mark.parametrize("labels", [None, LABELS])
@pytest.mark.parametrize("inner_shape", [(), (1, 7, 7, 5)])
def test_inner_shapes_that_are_missing_or_stale_change_nothing(trained, labels, inner_shape):
    model = load(mobilenet())
    (graph,), computed = model.graphs, {op.outputs[0] for op in model.graphs[0].operators}
    tensors = [
        replace(x, shape=inner_shape) if at in computed else x for at, x in enumerate(graph.tensors)
    ]
    stale = write_model(replace(model, graphs=(replace(graph, tensors=tuple(tensors)),)))
    content = trained(stale, *pictures(3), labels=labels)
    assert content == trained(mobilenet(), *pictures(3), labels=labels)
    assert_matches_peer(content, tolerance=1e-5)


def test_a_batch_of_waveforms_of_any_length():
    trainer, rng = qrt.Trainer(listener(None), labels=["a", "b"]), np.random.default_rng(0)
    assert trainer.step(rng.normal(size=(6, 200)), CLASSES) == pytest.approx(np.log(2))
    assert trainer.evaluate(rng.normal(size=60), [1]).loss > 0


def test_a_head_that_scored_each_step_gives_way_to_one_for_the_whole_sequence():
    net = Network("float32")
    x = net.graph.input(tensor((1, 1, 4), signature=(1, -1, 4)))
    content = net.model(net.computed("FULLY_CONNECTED", [x, net.constant(3, 4), None], (1, 3)))
    trainer = qrt.Trainer(content, labels=["a", "b"])
    first, second = (trainer.step(ROWS[:, None].repeat(steps, 1), CLASSES) for steps in (2, 5))
    assert second < first == pytest.approx(np.log(2))


def test_a_map_with_its_channels_first_is_averaged_over_its_places(trained):
    net = Network("float32")
    content = net.model(net.transpose(net.conv(net.input(1, 12, 12, 3), 16, 3), 0, 3, 1, 2))
    (graph,) = load(trained(content, *pictures(3), labels=LABELS)).graphs
    assert next(x.shape for x in graph.tensors if x.name == "head/weights") == (3, 16)


def test_a_filter_bank_stays_as_it_is(trained):
    net, bank = Network("float32"), np.eye(4, dtype="f4")
    x = net.elementwise("SQUARE", net.input(1, 4))
    x = net.computed("FULLY_CONNECTED", [x, constant(bank, name="bank"), None], (1, 4))
    content = net.model(net.dense(net.elementwise("LOG", x), 2))
    (graph,) = load(trained(content, ROWS, CLASSES, trainable="all")).graphs
    np.testing.assert_array_equal(next(x.data for x in graph.tensors if x.name == "bank"), bank)


@pytest.mark.parametrize("is_logit", [False, True])
def test_a_single_score_has_the_binary_crossentropy(is_logit):
    net = Network("float32")
    logit = net.dense(net.input(1, 4), 1)
    trainer = qrt.Trainer(net.model(logit if is_logit else net.elementwise("LOGISTIC", logit)))
    logits = qrt.Executor(net.model(logit), jit=False).run(ROWS * 50)[0].ravel().astype(float)
    metrics = trainer.evaluate(ROWS * 50, CLASSES)
    expected = np.logaddexp(0, np.where(CLASSES, -logits, logits)).mean()
    assert metrics.loss == pytest.approx(expected, rel=1e-5)
    assert metrics.accuracy == np.mean((logits > 0) == CLASSES)
    with pytest.raises(qrt.InputError, match="a target is 2"):
        trainer.step(ROWS, CLASSES * 2)


@needs_peer
def test_a_signature_that_would_give_the_old_answers_is_left_out(trained):
    def graph(batch, has_head):
        net = Network("float32")  # whose seed gives each graph the same weights
        x = net.dense(net.graph.input(tensor((batch, 4))), 5)
        return net.graph.build(net.dense(x, 2) if has_head else x)

    graphs = graph(1, True), graph(8, True), graph(1, False)
    source = model_of(*graphs, signatures={"one": 0, "eight": 1, "embed": 2})
    content = trained(source, ROWS, CLASSES)
    assert list(load(content).signatures) == ["one", "embed"]
    assert_matches_peer(content, tolerance=1e-5)
    assert list(load(trained(source, ROWS, CLASSES, trainable="all")).signatures) == ["one"]


@pytest.mark.parametrize("type", ["hybrid", "int8"])
def test_a_quantized_models_new_head_is_saved_as_accurate_as_it_trained(type, tmp_path):
    """The features differ little beside their mean, which magnifies any rounding of the head."""
    net, rng = Network(type), np.random.default_rng(0)
    features = tensor((1, 64)) if type == "hybrid" else tensor((1, 64), type, 0.1, -128)
    content = net.model(net.dense(net.graph.input(features), 3))
    classes, directions = np.arange(200) % 2, rng.normal(0, 0.03, (2, 64))
    x = rng.uniform(5, 25, 64) + directions[classes] + rng.normal(0, 0.05, (200, 64))
    x, trainer = x.astype("f4"), qrt.Trainer(content, labels=["a", "b"])
    for _ in range(5):
        trainer.step(x, classes)
    trainer.save(tmp_path / "trained.tflite")
    scores = qrt.Executor(tmp_path / "trained.tflite", jit=False).run(x).real()
    loss = -np.log(scores[np.arange(200), classes]).mean()
    assert loss == pytest.approx(trainer.evaluate(x, classes).loss, abs=0.005)
