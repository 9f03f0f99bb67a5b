"""Checkpoints of version 1, which users have stored."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qrt import Executor, InputError, Trainer
from qrt.format import load
from qrt.format.metadata import read_metadata
from qrt.optimize.training.checkpoint import Checkpoint
from tests.compiler.networks import Network
from tests.kit import constant, tensor
from tests.optimize.training.models import listener, write_tones

PATH = Path("out.tflite.checkpoint")
SCHEDULE = {"batch_size": 32, "validation": 0.2, "seed": 0}
EPOCH = {"loss": 1.0, "accuracy": 0.5, "validation_loss": 0.0, "validation_accuracy": 1.0}


def write_version_1(content, labels, depth, trainable=1, before_head=()):
    """Of a new head, after two epochs of `qrt train`. Returns its arrays."""
    rng = np.random.default_rng(0)
    weights = np.r_[before_head, rng.normal(size=len(labels) * (depth + 1))].astype("f4")
    arrays = {"weights": weights, "previous_weights": weights + 1}
    arrays |= {"first_moment": weights / 8, "second_moment": weights**2}
    arrays |= {"head_mean": np.zeros(depth, "f4"), "head_scale": np.ones(1, "f4")}
    arrays |= {"calibration": np.zeros((0, depth), "f4")}
    arrays |= {f"best_{name}": arrays[name] for name in ("head_mean", "head_scale", "calibration")}
    arrays |= {"best_weights": 2 * weights}
    trainer = {"model": hashlib.sha256(content).hexdigest(), "loss": "categorical_crossentropy"}
    trainer |= {"optimizer": "adam", "momentum": 0.9, "weight_decay": 0.0}
    trainer |= {"trainable": trainable, "labels": labels}
    header = {"trainer": trainer, "learning_rate": 0.01, "updates": 2, "largest_batch": 8}
    epochs = [{**EPOCH, "epoch": 1}, {**EPOCH, "epoch": 2, "validation_loss": 1e-9}]
    progress = {"epochs": epochs, "begun": {"count": 0, "loss": 0.0, "correct": 0}}
    header |= {"run": {"data": "0" * 64, **SCHEDULE}, "progress": progress, "finished": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qrt.optimize.training.checkpoint.VERSION", 1)
        Checkpoint(header, arrays).write(PATH)
    return arrays


def assert_holds(arrays):
    stored = Checkpoint.read(PATH).arrays
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored[name], array, name)


def head_of_out():
    (graph,) = load("out.tflite").graphs
    return next(x.data for x in graph.tensors if x.name == "head/weights")


@pytest.fixture
def resume(qrt, saved):
    def call(content, data, *options, epochs=2):
        options = "--resume", "--epochs", epochs, "--json", *options
        return qrt("train", saved(content), data, "-o", "out.tflite", *options)

    return call


def test_a_run_on_first_windows_goes_on_with_whole_sounds(resume, folder):
    write_tones(folder / "sounds", [2400] * 5)
    arrays = write_version_1(content := listener(800), ["high", "low"], 32)
    result = resume(content, "sounds").json
    assert_holds(arrays)
    np.testing.assert_array_equal(head_of_out().ravel(), arrays["best_weights"][:-2])
    assert "read it differently" in result["warnings"][0]
    # Its perfect figures were of other samples, and no later epoch could have beaten them.
    assert result["best"]["epoch"] == 1 and result["best"]["validation_loss"] > 0
    later = resume(content, "sounds", "--learning-rate", 1, epochs=30).json
    assert later["best"]["epoch"] > 2 and not later["warnings"]
    (folder / "sounds/low/0.wav").unlink()
    assert "differs in its data" in resume(content, "sounds").err


def test_classes_keep_their_places_also_if_only_the_test_split_has_one(resume, folder):
    net, labels = Network("float32"), ["1", "10", "11", "2"]
    arrays = write_version_1(content := net.model(net.dense(net.input(1, 4), 2)), labels, 4)
    for label in labels:
        np.save(f"{label}.npy", np.full(4, int(label), "f4"))
    rows = [f"{x}.npy,{x},{'test' if x == '11' else 'train'}" for x in labels]
    Path("data.csv").write_text("\n".join(["file,label,split", *rows]))
    assert resume(content, "data.csv").json["classes"] == {"1": 0, "10": 1, "2": 3}
    assert read_metadata(load("out.tflite")).files["labels.txt"].decode().split() == labels
    assert_holds(arrays)
    assert "its seed" in resume(content, "data.csv", "--seed", 1).err
    Path("data.csv").write_text("file,label\n1.npy,cat\n2.npy,dog")
    assert "it has ['1', '10', '11', '2'], not ['cat', 'dog']" in resume(content, "data.csv").err


@pytest.mark.parametrize(
    ("type", "options", "mean", "std"),
    [("float32", [], 127.5, 127.5), ("float32", ["--std", 2], 0, 2), ("int8", [], 0, 400)],
)
def test_pictures_keep_their_scale(resume, folder, type, options, mean, std):
    """The int8 input's range is one that 0..1 is likelier for."""
    net = Network(type)
    grid = [1 / 400, -128] if type == "int8" else []
    x = net.graph.input(tensor((1, 4, 4, 3), type, *grid))
    content = net.model(net.dense(net.reshape(net.conv(x, 2), 1, 32), 2))
    write_version_1(content, ["blue", "red"], 32)
    for colour in "blue", "red":
        (folder / "data" / colour).mkdir(parents=True)
        Image.new("RGB", (4, 4), colour).save(f"data/{colour}/0.png")
    for again in options, []:
        assert resume(content, "data", *again).status == 0
        (said,) = read_metadata(load("out.tflite")).inputs
        assert (*said.mean, *said.std) == pytest.approx((mean, std))


def reopened(content, **options):
    """Once from version 1, and once from what that was saved as."""
    for _ in range(2):
        trainer = Trainer(content, labels=["a", "b"], **options)
        trainer.load_checkpoint(PATH)
        trainer.save_checkpoint(PATH)
    trainer.save("out.tflite")
    return trainer


def test_a_filter_bank_that_trained_goes_on_training(folder):
    net, bank = Network("float32"), np.eye(4, dtype="f4") + 0.5
    x = net.elementwise("SQUARE", net.input(1, 4))
    x = net.computed("FULLY_CONNECTED", [x, constant(np.eye(4, dtype="f4")), None], (1, 4))
    content = net.model(net.dense(net.elementwise("LOG", x), 3))
    arrays = write_version_1(content, ["a", "b"], 4, None, bank.ravel())
    trainer = reopened(content, trainable="all")
    assert_holds({name: x for name, x in arrays.items() if not name.startswith("best_")})
    x = np.arange(1, 5, dtype="f4")[None]
    logits = head_of_out() @ np.log(bank @ x[0] ** 2) + arrays["weights"][-2:]
    scores = Executor("out.tflite", jit=False).run(x)[0][0]
    np.testing.assert_allclose(scores, np.exp(logits) / np.exp(logits).sum(), atol=1e-6)
    trainer.step(x, [0])
    trainer.save_checkpoint(PATH)
    assert (Checkpoint.read(PATH).arrays["weights"][:16] != bank.ravel()).all()


def test_a_head_stays_on_the_features_that_it_learned_from(folder):
    """Its 5 features are the columns of a map with its channels first."""
    net = Network("float32")
    content = net.model(net.transpose(net.conv(net.input(1, 5, 5, 3), 16), 0, 3, 1, 2))
    arrays = write_version_1(content, ["a", "b"], 5)
    reopened(content)
    np.testing.assert_array_equal(head_of_out().ravel(), arrays["weights"][:-2])

    checkpoint = Checkpoint.read(PATH)
    checkpoint.header["anatomy"]["new_head"]["features"] = 1000
    checkpoint.write(PATH)
    with pytest.raises(InputError, match="damaged"):
        reopened(content)
