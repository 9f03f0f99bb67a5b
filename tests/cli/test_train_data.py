"""What `qrt train` learns from, what it holds out, and what OUT says about its inputs."""

import shutil

import numpy as np
import pytest

from qrt.format import load
from qrt.format.metadata import read_metadata
from qrt.optimize.training import learner
from tests.compiler.networks import Network
from tests.kit import constant, tensor, variable
from tests.optimize.training.models import RATE, classifier, listener, pictures, write_tones


def accuracy(qrt, data, model="out.tflite"):
    return qrt("eval", model, data, "--json").json["models"][0]["top1"]["accuracy"]


def said_of_input(folder):
    return read_metadata(load(folder / "out.tflite")).inputs[0]


@pytest.fixture
def train(qrt, saved):
    def call(content, data, *options):
        return qrt("train", saved(content), data, "-o", "out.tflite", "--json", *options)

    return call


@pytest.mark.parametrize("options", [[], ["--sample-rate", RATE]])
def test_the_sample_rate_that_was_used_is_saved(qrt, train, folder, options):
    pytest.importorskip("soxr")
    rate = 4 * RATE if options else RATE
    write_tones(folder / "sounds", [rate // 10] * 5, rate)
    assert train(listener(800), "sounds", *options).status == 0
    assert said_of_input(folder).sample_rate == RATE
    write_tones(folder / "others", [4410] * 3, 44100)
    assert accuracy(qrt, "others") == 1


def test_sounds_of_several_rates_need_the_models(train, folder):
    write_tones(folder / "sounds", [800] * 2)
    write_tones(folder / "faster", [1600], 2 * RATE)
    shutil.copy(folder / "faster/low/0.wav", folder / "sounds/low/faster.wav")
    finished = train(listener(800), "sounds")
    assert finished.status == 1 and "--sample-rate" in finished.err.splitlines()[-1].split()
    assert not (folder / "out.tflite").exists()


def test_a_long_sound_is_learned_whole_and_held_out_whole(qrt, train, folder):
    """Its first window is silent."""
    write_tones(folder / "sounds", [2400] * 5, silence=800)
    result = train(listener(800), "sounds").json
    assert (result["training_samples"], result["validation_samples"]) == (8, 2)
    assert result["best"]["validation_accuracy"] == accuracy(qrt, "sounds") == 1


@pytest.mark.parametrize("pools", [True, False])
@pytest.mark.parametrize(("trainable", "window"), [("head", None), ("all", 0.2)])
def test_sounds_of_unequal_lengths(qrt, train, folder, pools, trainable, window):
    write_tones(folder / "sounds", [800, 1200, 1000, 1600, 1400])
    result = train(listener(None, pools=pools), "sounds", "--trainable", trainable).json
    assert result["training_samples"] + result["validation_samples"] == 10
    assert said_of_input(folder).window == window
    assert accuracy(qrt, "sounds") == 1


def test_a_window_that_was_asked_for_is_used_afterwards(qrt, train, folder):
    write_tones(folder / "sounds", [1600] * 2)
    assert train(listener(None), "sounds", "--window", 0.1, "--epochs", 1).status == 0
    assert len(qrt("run", "out.tflite", "sounds/low/0.wav", "--json").out.splitlines()) == 2


def test_a_model_with_state_learns_from_the_end_of_each_stream(qrt, train):
    """Only the first frame tells the class."""
    net = Network("float32")
    identity, state = constant(np.eye(4, dtype="f4")), variable((1, 4))
    inputs = [net.input(1, 4), identity, identity, constant(np.zeros(4, "f4")), state]
    x = net.computed("RNN", inputs, (1, 4), fused_activation_function="NONE")
    content, classes = net.model(net.dense(x, 3)), np.arange(20) % 2
    frames = np.random.default_rng(0).normal(0, 0.1, (20, 3, 4)).astype("f4")
    frames[:, 0, 0] += 3 * classes
    np.savez("data.npz", x=frames, y=classes)
    assert train(content, "data.npz").status == 0 and accuracy(qrt, "data.npz") == 1
    assert "leave out --trainable" in train(content, "data.npz", "--trainable", "all").err


@pytest.mark.parametrize("type", ["float32", "int8"])
@pytest.mark.parametrize("is_logit", [False, True])
def test_a_single_score_keeps_its_head_and_gets_the_datas_names(qrt, train, type, is_logit):
    net = Network(type)
    score = net.dense(net.input(1, 4), 1)
    if not is_logit:
        probability = tensor((1, 1), type, *([] if type == "float32" else [1 / 256, -128]))
        score = net.graph.operator("LOGISTIC", [score], [probability])
    x = np.random.default_rng(0).uniform(0, 0.3, (20, 4)).astype("f4")
    x[::2, 0] += 1
    np.savez("data.npz", x=x, y=["yes", "no"] * 10)
    options = "--keep-head", "--learning-rate", 0.3, "--epochs", 40
    assert train(net.model(score), "data.npz", *options).json["best"]["accuracy"] == 1
    assert accuracy(qrt, "data.npz") == 1
    np.savez("one_class.npz", x=x[::2], y=["yes"] * 10)
    assert accuracy(qrt, "one_class.npz") == 1


def test_a_single_score_without_axes_trains_and_is_scored(qrt, train):
    net = Network("float32")
    score = net.elementwise("LOGISTIC", net.dense(net.input(1, 4), 1))
    score = net.graph.operator("RESHAPE", [score, constant(np.zeros(0, "i4"))], [tensor(())])
    np.savez("data.npz", x=np.eye(4, dtype="f4"), y=["yes", "no"] * 2)
    options = "--keep-head", "--learning-rate", 0.3, "--validation", 0
    assert train(net.model(score), "data.npz", *options).status == 0
    assert accuracy(qrt, "data.npz") == 1


def test_a_kept_head_is_the_output_that_scores_classes(qrt, train, folder):
    net = Network("float32")
    embedding = net.dense(net.reshape(net.reduce("MEAN", net.input(1, 12, 12, 3), 1, 2), 1, 3), 8)
    content = net.model(embedding, net.softmax(net.dense(embedding, 3), beta=1.0))
    np.savez("data.npz", *pictures(30))
    assert train(content, "data.npz", "--keep-head", "--learning-rate", 0.3).status == 0
    (graph,) = load(folder / "out.tflite").graphs
    assert [graph.tensors[at].shape for at in graph.outputs] == [(1, 8), (1, 3)]
    assert accuracy(qrt, "data.npz") == 1


def test_the_datas_own_splits_are_kept_apart(train):
    (x, y), (x_val, y_val) = pictures(12), pictures(9, seed=1)
    x_val[0], y_val[0] = x[0], y[0]
    unreadable = np.full_like(x, np.nan)
    np.savez(
        "data.npz", x_train=x, y_train=y, x_val=x_val, y_val=y_val, x_test=unreadable, y_test=y
    )
    result = train(classifier("float32"), "data.npz", "--epochs", 1).json
    assert (result["training_samples"], result["validation_samples"]) == (12, 8)
    result = train(classifier("float32"), "data.npz", "--epochs", 2, "--resume").json
    assert (result["validation_samples"], len(result["epochs"])) == (8, 2)


def test_copies_of_a_sample_are_not_split_between_training_and_validation(train):
    """The labels are random, so only a leak could be right on most."""
    net, rng = Network("float32"), np.random.default_rng(0)
    content = net.model(net.dense(net.input(1, 200), 2))
    x, y = rng.normal(size=(100, 200)).astype("f4"), np.arange(100) % 2
    np.savez("data.npz", x=x.repeat(4, 0), y=y.repeat(4))
    result = train(content, "data.npz", "--epochs", 3).json
    assert result["validation_samples"] == 80 and result["best"]["validation_accuracy"] < 0.8


def test_a_model_that_training_only_harmed_is_not_written(qrt, train, folder):
    (x, y), (x_val, y_val) = pictures(30), pictures(9, seed=1)
    np.savez("right.npz", x, y)
    assert train(classifier("float32"), "right.npz").status == 0
    good = (folder / "out.tflite").read_bytes()
    np.savez("wrong.npz", x_train=x, y_train=(y + 1) % 3, x_val=x_val, y_val=y_val)
    finished = train(good, "wrong.npz", "--keep-head", "--learning-rate", 10)
    assert finished.status == 1 and "on the held-out samples was 100.0% before" in finished.err
    assert (folder / "out.tflite").read_bytes() == good


def test_a_failed_write_loses_no_training(train, folder, monkeypatch):
    def fail(destination, content):
        raise OSError(28, "No space left on device", str(destination.path))

    np.savez("data.npz", *pictures(12))
    arguments = classifier("float32"), "data.npz", "--epochs", 2
    with monkeypatch.context() as patch:
        patch.setattr(learner.Destination, "save", fail)
        assert "--resume goes on from" in train(*arguments).err
    assert "add --resume" in train(*arguments).err
    resumed = train(*arguments, "--resume")
    assert "epoch 1" not in resumed.err and len(resumed.json["epochs"]) == 2
    assert (folder / "out.tflite").exists()


def test_folders_that_are_named_by_numbers_are_those_classes(train, folder):
    net = Network("float32")
    for number in range(11):
        (folder / f"data/{number}").mkdir(parents=True)
        np.save(folder / f"data/{number}/only.npy", np.full(4, number, "f4"))
    result = train(net.model(net.dense(net.input(1, 4), 2)), "data", "--epochs", 1).json
    assert result["classes"] == {str(number): number for number in range(11)}


def test_a_kept_head_does_not_learn_class_numbers_that_are_off_by_one(train, folder):
    net, x = Network("float32"), np.eye(6, dtype="f4")
    scores = net.computed("FULLY_CONNECTED", [net.input(1, 6), constant(x), None], (1, 6))
    np.savez("shifted.npz", x=x[1:], y=np.arange(5))
    finished = train(content := net.model(scores), "shifted.npz", "--keep-head")
    assert finished.status == 1 and "add 1 to the data's classes" in finished.err
    assert not (folder / "out.tflite").exists()
    np.savez("right.npz", x=x[1:], y=np.arange(1, 6))
    assert train(content, "right.npz", "--keep-head", "--epochs", 1).status == 0
