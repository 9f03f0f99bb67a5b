import hashlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.format.metadata import read_metadata
from qrt.graph import Model, is_quantized
from qrt.optimize.training import step
from qrt.predict.loaded import LoadedModel
from tests.compiler.networks import Network
from tests.kit import (
    GraphBuilder,
    assert_matches_peer,
    constant,
    model_of,
    needs_peer,
    tensor,
    variable,
)
from tests.optimize.training.models import classifier, encoder, mobilenet, pictures, sentences

LABELS = ["red", "green", "blue"]


@pytest.fixture
def saved(tmp_path):
    def save(trainer):
        trainer.save(tmp_path / "trained.tflite")
        return (tmp_path / "trained.tflite").read_bytes()

    return save


def weights_of(content):
    """The float constants, by name."""
    tensors = load(content).graphs[0].tensors
    return {x.name: x.data for x in tensors if x.data is not None and x.dtype.kind == "f"}


def outputs_of(model, x):
    executor = qrt.Executor(model, jit=False)
    samples = zip(*(x if isinstance(x, list) else [x]))
    return np.concatenate([executor.run(*(part[None] for part in one)).real() for one in samples])


def crossentropy(scores, classes, *, is_logits):
    scores = np.exp(scores.astype(float)) if is_logits else scores.astype(float)
    return -np.log(scores[np.arange(len(classes)), classes] / scores.sum(1)).mean()


def linear(*tail):
    net = Network("float32")
    x = net.dense(net.input(1, 4), 3)
    for name in tail:
        x = net.softmax(x, beta=0.5) if name == "SOFTMAX" else net.elementwise(name, x)
    return net.model(x)


ROWS, CLASSES = np.random.default_rng(0).normal(size=(5, 4)).astype("f4"), np.array([0, 2, 1, 1, 0])


@pytest.mark.parametrize(("make", "data"), [(mobilenet, pictures), (encoder, sentences)])
def test_a_whole_model_moves_down_the_slope_that_finite_differences_find(make, data, saved):
    """In micro-batches of two, the last of which is not full."""
    content, (x, classes) = make(), data(5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "_LARGEST_MICRO_BATCH", 2)
        trainer = qrt.Trainer(content, optimizer="sgd", learning_rate=1, trainable="all")
        first = trainer.step(x, classes)
    before, after, graph = weights_of(content), weights_of(saved(trainer)), load(content).graphs[0]

    def loss(name, change):
        tensors = [replace(t, data=t.data + change) if t.name == name else t for t in graph.tensors]
        scores = outputs_of(Model((replace(graph, tensors=tuple(tensors)),)), x)
        return crossentropy(scores, classes, is_logits=make is encoder)

    assert first == pytest.approx(loss(None, 0), rel=1e-5)
    assert any(weights.size > 1 for weights in before.values())
    for name, weights in before.items():
        gradient = weights - after[name]
        if weights.size == 1:
            assert not gradient.any(), "an epsilon or a mask's factor does not train"
            continue
        direction = gradient if np.linalg.norm(gradient) > 1e-5 else np.ones_like(gradient)
        nudge = direction / np.linalg.norm(direction) * np.float32(2e-3)
        slope = (loss(name, nudge) - loss(name, -nudge)) / 4e-3
        assert np.vdot(gradient, nudge) / 2e-3 == pytest.approx(slope, rel=0.02, abs=3e-4), name


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_optimizers_follow_their_formulas(optimizer, saved):
    content, targets = linear(), np.eye(3)[CLASSES]
    options = {"learning_rate": 0.1, "momentum": 0.8, "weight_decay": 0.3}
    trainer = qrt.Trainer(content, loss="mean_squared_error", optimizer=optimizer, **options)
    weights, rows = np.column_stack([*weights_of(content).values()]), np.c_[ROWS, np.ones(5)]
    first = second = 0
    for count, rate in enumerate([0.1, 0.1, 0.02], 1):
        errors = rows @ weights.T - targets
        trainer.learning_rate = rate
        assert trainer.step(ROWS, targets) == pytest.approx(np.mean(errors**2), rel=1e-5)
        gradient = 2 * errors.T @ rows / errors.size
        if optimizer == "sgd":
            first = change = 0.8 * first + gradient + 0.3 * weights
        else:
            first, second = 0.8 * first + 0.2 * gradient, 0.999 * second + 0.001 * gradient**2
            change = first / (1 - 0.8**count) / np.sqrt(second / (1 - 0.999**count)) + 0.3 * weights
        weights = weights - rate * change
    trained = np.column_stack([*weights_of(saved(trainer)).values()])
    np.testing.assert_allclose(trained, weights, atol=1e-5)


@pytest.mark.parametrize("tail", [[], ["SOFTMAX"], ["LOG_SOFTMAX"], ["LOGISTIC"]])
def test_the_loss_and_the_accuracy_are_those_of_the_models_output(tail):
    scores = outputs_of(linear(*tail), ROWS)
    expected = crossentropy(scores, CLASSES, is_logits=tail in ([], ["LOG_SOFTMAX"]))
    trainer = qrt.Trainer(linear(*tail))
    for targets in CLASSES, CLASSES[:, None].tolist(), np.eye(3)[CLASSES]:
        metrics = trainer.evaluate(ROWS, targets)
        assert metrics.loss == pytest.approx(expected, rel=1e-5)
        assert metrics.accuracy == np.mean(scores.argmax(1) == CLASSES)


def test_a_saturated_softmax_still_has_its_loss_and_learns():
    logits = outputs_of(linear(), ROWS * 1000).astype(float) * 0.5
    trainer = qrt.Trainer(linear("SOFTMAX"), learning_rate=0.1)
    first, second = (trainer.step(ROWS * 1000, CLASSES) for _ in range(2))
    assert first == pytest.approx(np.mean(logits.max(1) - logits[range(5), CLASSES]), rel=1e-4)
    assert second < first


def test_a_class_for_each_position():
    net = Network("float32")
    content = net.model(net.softmax(net.conv(net.input(1, 2, 3, 2), 3), beta=1.0))
    x = np.random.default_rng(0).normal(size=(4, 2, 3, 2)).astype("f4")
    classes = np.arange(24).reshape(4, 2, 3) % 3
    expected = crossentropy(outputs_of(content, x).reshape(-1, 3), classes.ravel(), is_logits=False)
    assert qrt.Trainer(content).step(x, classes) == pytest.approx(expected, rel=1e-5)


def test_batches_and_free_dimensions_may_change_between_steps(saved):
    net = Network("float32")
    x = net.graph.input(tensor((1, 1, 4), signature=(-1, -1, 4)))
    content = net.model(net.dense(net.reshape(net.reduce("MEAN", net.dense(x, 2), 1), 1, 2), 3))
    trainer, rng = (
        qrt.Trainer(content, trainable="all", learning_rate=0.1),
        np.random.default_rng(0),
    )
    for count, length in (2, 3), (5, 3), (1, 7), (3, 3):
        x, classes = rng.normal(size=(count, length, 4)).astype("f4"), CLASSES[:count]
        expected = crossentropy(outputs_of(saved(trainer), x), classes, is_logits=True)
        assert trainer.step(x, classes) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("trainable", "changed"), [("head", 2), (3, 6)])
def test_frozen_layers_keep_their_weights(trainable, changed, saved):
    trainer = qrt.Trainer(mobilenet(), trainable=trainable)
    trainer.step(*pictures(4))
    before, after = weights_of(mobilenet()), weights_of(saved(trainer))
    moved = [not np.array_equal(before[name], after[name]) for name in before]
    assert moved == [False] * (len(before) - changed) + [True] * changed


def test_merged_constants_part_and_shared_weights_stay_shared(saved):
    graph = GraphBuilder()
    weights, zeros = graph.add(constant(ROWS[:4])), graph.add(constant([0.0] * 4))
    x = graph.input(tensor((1, 4)))
    for _ in range(2):
        x = graph.operator("FULLY_CONNECTED", [x, weights, zeros], [tensor((1, 4))])
    trainer = qrt.Trainer(graph.model(x), trainable="all", optimizer="sgd", learning_rate=0.1)
    trainer.step(ROWS, CLASSES)
    first, second = load(saved(trainer)).graphs[0].operators
    assert first.inputs[1] == second.inputs[1] and first.inputs[2] != second.inputs[2]


@needs_peer
def test_a_composite_trains_as_its_decomposition(saved):
    body, net = Network("float32", seed=1), Network("float32")
    inner = body.graph.build(body.elementwise("TANH", body.dense(body.input(1, 4), 4)))
    options = {"name": "odml.block", "decomposition_subgraph_index": 1}
    x = net.graph.operator("STABLEHLO_COMPOSITE", [net.input(1, 4)], [tensor((1, 4))], **options)
    content = model_of(net.graph.build(net.dense(x, 3)), inner)
    for trainable, first in ("head", "STABLEHLO_COMPOSITE"), ("all", "FULLY_CONNECTED"):
        trainer = qrt.Trainer(content, trainable=trainable, learning_rate=0.1)
        losses = [trainer.step(ROWS, CLASSES), trainer.evaluate(ROWS, CLASSES).loss]
        for model, loss in zip((content, saved(trainer)), losses):
            expected = crossentropy(outputs_of(model, ROWS), CLASSES, is_logits=True)
            assert loss == pytest.approx(expected, rel=1e-5)
        assert load(saved(trainer)).graphs[0].operators[0].name == first
    assert_matches_peer(saved(trainer))


def test_float16_weights_train_as_float32(saved):
    graph = GraphBuilder()
    weights = graph.operator("DEQUANTIZE", [constant(ROWS[:3].astype("f2"))], [tensor((3, 4))])
    y = graph.operator("FULLY_CONNECTED", [tensor((1, 4)), weights, None], [tensor((1, 3))])
    trainer = qrt.Trainer(graph.model(y), learning_rate=1e-5)
    trainer.step(ROWS, CLASSES)
    (trained,) = weights_of(saved(trainer)).values()
    np.testing.assert_allclose(abs(trained - ROWS[:3].astype("f2")), 1e-5, rtol=0.05)


@needs_peer
@pytest.mark.parametrize("labels", [None, LABELS])
@pytest.mark.parametrize("type", ["float32", "hybrid", "uint8", "int8", "int16"])
def test_a_head_trains_on_the_models_own_features_and_is_stored_like_it(type, labels, saved):
    content, (x, classes) = classifier(type), pictures(24)
    trainer = qrt.Trainer(content, labels=labels, learning_rate=0.1)
    for _ in range(100):
        trainer.step(x, classes)
    metrics, trained = trainer.evaluate(x, classes), saved(trainer)
    scores = outputs_of(trained, x)
    assert metrics.accuracy == np.mean(scores.argmax(1) == classes) == 1
    assert crossentropy(scores, classes, is_logits=False) == pytest.approx(metrics.loss, abs=0.03)
    old, new = (load(model).graphs[0] for model in (content, trained))
    head = [op for op in new.operators if op.name in ("CONV_2D", "FULLY_CONNECTED")][-1]
    is_float = type == "float32" or (type == "hybrid" and labels)
    assert is_quantized(new.tensors[head.inputs[1]]) == (not is_float)
    assert str(new.tensors[new.outputs[0]]) == str(old.tensors[old.outputs[0]])
    assert_matches_peer(trained, tolerance=0.02 if type == "hybrid" else 1e-5)


@pytest.mark.parametrize("form", ["dequantized", "labelled uint8"])
def test_a_head_with_integer_weights_beside_floats_starts_from_them(form, saved):
    graph, steps = GraphBuilder(), np.rint(ROWS[:3] * 50).astype(np.int8)
    weights = constant(steps.view(np.uint8), 0.02)
    if form == "dequantized":
        weights = graph.operator("DEQUANTIZE", [constant(steps, 0.02)], [tensor((3, 4))])
    y = graph.operator("FULLY_CONNECTED", [tensor((1, 4)), weights, None], [tensor((1, 3))])
    trainer = qrt.Trainer(graph.model(y), learning_rate=1e-6)
    trainer.step(ROWS, CLASSES)
    np.testing.assert_allclose(outputs_of(saved(trainer), ROWS), ROWS @ steps.T * 0.02, atol=0.05)


def test_a_new_head_on_an_embedding_model(saved):
    (x, classes), labels = sentences(12), ["1 star", "2 stars", "3 stars"]
    trainer = qrt.Trainer(encoder(None), labels=labels, trainable="all", learning_rate=0.01)
    assert trainer.step(x, classes) == pytest.approx(np.log(3))
    for _ in range(30):
        trainer.step({"ids": x[0], "t1": x[1]}, classes)
    trained = saved(trainer)
    assert outputs_of(trained, x).argmax(1).tolist() == classes.tolist()
    assert LoadedModel(trained).labels == dict(enumerate(labels))


def test_a_new_head_keeps_the_rest_of_the_metadata(saved, pytestconfig):
    path = pytestconfig.rootpath / "models/digits_float32.tflite"
    trained = load(saved(qrt.Trainer(path, labels=["größer", "kleiner"])))
    before, after = read_metadata(load(path)), read_metadata(trained)
    # The model had left its resizing to the default, which the trained one states.
    assert after.inputs == (replace(before.inputs[0], fit="stretch"),)
    assert after.license == before.license
    assert dict(after.files) == {"labels.txt": "größer\nkleiner\n".encode()}
    assert trained.signatures["serving_default"].outputs == {"scores": trained.graphs[0].outputs[0]}


def test_a_frozen_recurrence_starts_each_sample_afresh():
    net = Network("float32")
    inputs = [net.input(1, 4), net.constant(3, 4), net.constant(3, 3), net.constant(3)]
    x = net.computed("RNN", [*inputs, variable((1, 3))], (1, 3), fused_activation_function="TANH")
    content = net.model(net.dense(x, 3))
    alone = np.concatenate([outputs_of(content, row[None]) for row in ROWS])
    for trainable in "head", "all":
        loss = qrt.Trainer(content, trainable=trainable).step(ROWS, CLASSES)
        assert loss == pytest.approx(crossentropy(alone, CLASSES, is_logits=True), rel=1e-5)


def test_frozen_layers_may_have_shapes_that_only_a_run_tells():
    """UNIQUE has no gradient either, and the constant before it stays frozen."""
    net = Network("float32")
    x = net.reshape(net.elementwise("MUL", net.input(1, 4), net.constant(4)), 4)
    x, _ = net.graph.operator("UNIQUE", [x], [tensor((4,)), tensor((4,), "int32")])
    content = net.model(net.dense(net.reshape(net.reduce("SUM", x, 0), 1, 1), 3))
    expected = crossentropy(outputs_of(content, ROWS), CLASSES, is_logits=True)
    assert qrt.Trainer(content).step(ROWS, CLASSES) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("type", ["hybrid", "int8"])
def test_a_quantized_model_trains_no_more_than_its_head(type):
    with pytest.raises(qrt.UnsupportedError, match=r"only its head.*qrt quantize"):
        qrt.Trainer(classifier(type), trainable=2)


def test_an_operator_without_a_gradient_is_named_with_the_way_out():
    net = Network("float32")
    x = net.dense(net.input(1, 4), 4)
    content = net.model(net.dense(net.dense(net.elementwise("ATAN2", x, x), 4), 3))
    with pytest.raises(qrt.UnsupportedError, match=r"operator 1, ATAN2, has no gradient.* 2 or"):
        qrt.Trainer(content, trainable="all")
    assert qrt.Trainer(content, trainable=2).step(ROWS, CLASSES) > 0


def test_a_file_cannot_hold_an_internal_operator():
    net = Network("float32")
    content = net.model(net.elementwise("qrt.eltwise_backward", net.input(3), net.input(3)))
    with pytest.raises(qrt.UnsupportedError, match="internal operator"):
        qrt.Executor(content).run(ROWS[0, :3], ROWS[0, :3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "unknown loss"),
        ({"optimizer": "Adam"}, "unknown optimizer"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"momentum": 1}, "momentum must be"),
        ({"trainable": 0}, "trainable must be"),
        ({"labels": "ab"}, "two classes or more"),
        ({"labels": ["a", "a"]}, "distinct"),
        ({"labels": ["a", "b\nc"]}, "one line"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qrt.InputError, match=message):
        qrt.Trainer(linear(), **options)


@pytest.mark.parametrize(
    ("x", "targets", "message"),
    [
        (ROWS[:, :3], CLASSES, r"takes batches \[n, 4\], not \[5, 3\]"),
        (ROWS[:0], [], "takes batches"),
        (ROWS * np.nan, CLASSES, "must be finite"),
        (ROWS, CLASSES[:4], r"class numbers \[5\], or values \[5, 3\]"),
        (ROWS, CLASSES + 1, "from 0 to 2, but a target is 3"),
        (ROWS, CLASSES / 2, "a target is 0.5"),
        (ROWS, ["cat"] * 5, "must hold numbers"),
    ],
)
def test_bad_batches(x, targets, message):
    with pytest.raises(qrt.InputError, match=message):
        qrt.Trainer(linear()).step(x, targets)


@pytest.mark.parametrize(("rate", "undone"), [(1e20, "last update is undone"), (1e38, "weights")])
def test_divergence_keeps_the_last_good_weights(rate, undone, saved):
    trainer = qrt.Trainer(linear(), loss="mean_squared_error", optimizer="sgd", momentum=0.9)
    trainer.step(ROWS, CLASSES)
    good, trainer.learning_rate = saved(trainer), rate
    with pytest.raises(FloatingPointError, match=undone):
        for _ in range(2):
            trainer.step(ROWS, CLASSES)
    assert saved(trainer) == good
    trainer.learning_rate = 0.01
    assert trainer.step(ROWS, CLASSES) > trainer.step(ROWS, CLASSES)


def test_a_batch_whose_loss_overflows_changes_nothing(saved):
    trainers = [qrt.Trainer(linear(), loss="mean_squared_error") for _ in range(2)]
    for trainer in trainers:
        trainer.step(ROWS, CLASSES)
    with pytest.raises(qrt.Error, match="not finite on this batch"):
        trainers[0].step(ROWS * 1e30, CLASSES)
    for trainer in trainers:
        trainer.step(ROWS, CLASSES)
    assert saved(trainers[0]) == saved(trainers[1])


@pytest.mark.parametrize(("type", "trainable"), [("float32", 2), ("int8", "head")])
def test_a_checkpoint_goes_on_exactly_with_any_number_of_threads(type, trainable, saved, tmp_path):
    first, second = (
        qrt.Trainer(classifier(type), labels=LABELS, trainable=trainable, threads=threads)
        for threads in (1, 2)
    )
    first.learning_rate = 0.03
    first.step(*pictures(6))
    first.save_checkpoint(tmp_path / "state")
    second.load_checkpoint(tmp_path / "state")
    for seed in 1, 2:
        assert first.step(*pictures(3, seed)) == second.step(*pictures(3, seed))
    assert saved(first) == saved(second)


def test_version_1_of_the_checkpoint_as_the_manual_describes_it(saved, tmp_path):
    """Users have stored these, so this test never changes."""
    content, weights = linear(), np.arange(1, 16, dtype=np.float32)
    options = {"loss": "mean_squared_error", "optimizer": "sgd", "momentum": 0.5}
    trainer = {"model": hashlib.sha256(content).hexdigest(), **options}
    trainer |= {"weight_decay": 0.0, "trainable": 1, "labels": []}
    header = {"format": "qrt-checkpoint", "version": 1, "trainer": trainer, "learning_rate": 0.25}
    text = json.dumps(header | {"updates": 3, "largest_batch": 1}).encode()
    arrays = {"weights": weights, "previous_weights": weights, "velocity": np.full(15, 8, "f4")}
    calibration = np.zeros((0, 4), "f4")
    np.savez(
        tmp_path / "1.npz", header=np.frombuffer(text, "u1"), calibration=calibration, **arrays
    )
    resumed = qrt.Trainer(content, **options)
    resumed.load_checkpoint(tmp_path / "1.npz")
    assert resumed.step(np.zeros((1, 4), "f4"), [[13, 14, 15]]) == 0
    trained = np.concatenate([x.ravel() for x in weights_of(saved(resumed)).values()])
    assert trained.tolist() == (weights - 0.25 * 0.5 * 8).tolist()


def test_checkpoints_that_do_not_fit(tmp_path):
    path, trainer = tmp_path / "state", qrt.Trainer(linear())
    trainer.save_checkpoint(path)
    content, arrays = path.read_bytes(), dict(np.load(io.BytesIO(path.read_bytes())))
    with pytest.raises(qrt.InputError, match="differs in its optimizer: it has 'adam', not 'sgd'"):
        qrt.Trainer(linear(), optimizer="sgd").load_checkpoint(path)
    with pytest.raises(qrt.InputError, match="differs in its model"):
        qrt.Trainer(linear("SOFTMAX")).load_checkpoint(path)

    def changed(**changes):
        np.savez(file := io.BytesIO(), **arrays | changes)
        return file.getvalue()

    newer = json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 3}).encode()
    for damaged, message in [
        (b"", "damaged"),
        (content[:-30], "damaged"),
        (changed(weights=np.array([{}], object)), "damaged"),
        (changed(weights=arrays["weights"][1:]), "'weights' does not fit"),
        (changed(header=np.frombuffer(newer, np.uint8)), "version 3.*upgrade"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(qrt.InputError, match=message):
            trainer.load_checkpoint(path)


def test_a_sample_that_is_too_short_for_the_layers_is_refused():
    graph = GraphBuilder()
    x = graph.input(tensor((1, 8, 4), signature=(1, -1, 4)))
    rest = [constant([0, 2, 0]), constant([0, 0, 0]), constant([1, 1, 1])]
    x = graph.operator("STRIDED_SLICE", [x, *rest], [tensor((1, 6, 4))], end_mask=7)
    matrix = constant(np.eye(4, dtype="f4"))
    x = graph.operator("FULLY_CONNECTED", [x, matrix], [tensor((1, 6, 4))], keep_num_dims=True)
    model = graph.model(graph.operator("SUM", [x, constant([1])], [tensor((1, 4))]))
    trainer = qrt.Trainer(model, trainable="all")
    with pytest.raises(qrt.InputError, match=r"a sample of \[1, 2, 4\] leaves a layer no values"):
        trainer.step(np.ones((1, 2, 4), "f4"), [0])
    assert trainer.step(np.ones((1, 3, 4), "f4"), [0]) > 0
