"""The same arrays are the same samples to every command."""

from pathlib import Path

import numpy as np
import pytest

from qrt import Executor, Trainer
from tests.kit import GraphBuilder, constant, tensor

COUNT = 6
RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (COUNT, 4)).astype("f4")
GAINS = RNG.uniform(1, 2, COUNT).astype("f4")
WEIGHTS = RNG.uniform(-1, 1, (3, 4)).astype("f4")


def classifier(batch=1):
    """Scores for x times a gain, whose input has only the batch axis."""
    graph = GraphBuilder()
    x = graph.input(tensor((1, 4), name="x", signature=(batch, 4)))
    gain = graph.input(tensor((1,), name="gain", signature=(batch,)))
    column = graph.operator("RESHAPE", [gain, constant([-1, 1])], tensor((1, 1)))
    x = graph.operator("MUL", [x, column], tensor((1, 4)))
    x = graph.operator("FULLY_CONNECTED", [x, constant(WEIGHTS), None], tensor((1, 3)))
    return graph.model(graph.operator("SOFTMAX", [x], tensor((1, 3), name="scores"), beta=1.0))


def scores_of(gains):
    odds = np.exp((X * gains[:, None]) @ WEIGHTS.T)
    return odds / odds.sum(axis=1, keepdims=True)


def save(**arrays):
    """Each goes into the file that its name gives, as x_npy into x.npy."""
    for name, array in arrays.items():
        path = name.replace("_", ".")
        np.save(path, array) if path.endswith(".npy") else np.savetxt(path, array, delimiter=",")
    return [name.replace("_", ".") for name in arrays]


def archive(**arrays):
    np.savez("both.npz", **arrays)
    return ["both.npz"]


FORMS = {
    "an archive": (lambda: archive(x=X, gain=GAINS), GAINS),
    "a file each": (lambda: save(x_npy=X, gain_npy=GAINS), GAINS),
    "a table beside an array": (lambda: save(x_csv=X, gain_npy=GAINS), GAINS),
    "whole inputs, stacked": (lambda: archive(x=X[:, None], gain=GAINS[:, None]), GAINS),
    "one input shared": (lambda: archive(x=X, gain=GAINS[:1]), GAINS[:1]),
}


@pytest.mark.parametrize("batch", [1, -1], ids=["built for one", "free"])
@pytest.mark.parametrize("form", FORMS)
def test_files_are_the_same_samples_to_run_quantize_and_compare(qrt, saved, form, batch):
    model, (write, gains) = saved(classifier(batch)), FORMS[form]
    files = write()
    assert qrt("run", model, *files, "-o", "scores.npy").status == 0
    np.testing.assert_allclose(np.load("scores.npy"), scores_of(gains), atol=1e-5)
    assert qrt("run", model, *files, "-o", "golden.h", "--json").json["runs"] == COUNT
    report = qrt("quantize", model, *files, "-o", "small.tflite", "--no-jit", "--json").json
    assert report["calibrated_on"] + report["checked_on"] == COUNT
    assert qrt("compare", model, "small.tflite", *files, "--no-jit", "--json").json["runs"] == COUNT


def test_labelled_arrays_are_the_same_samples_to_eval_and_train(qrt, saved):
    model = saved(classifier())
    np.savez("data.npz", x=X, gain=GAINS, y=scores_of(GAINS).argmax(axis=1))
    scored = qrt("eval", model, "data.npz", "--json").json
    assert (scored["samples"], scored["models"][0]["top1"]["accuracy"]) == (COUNT, 1)
    flags = "--keep-head", "--epochs", 1, "--validation", 0, "--json"
    trained = qrt("train", model, "data.npz", "-o", "tuned.tflite", *flags).json
    assert (trained["training_samples"], trained["epochs"][0]["accuracy"]) == (COUNT, 1)


@pytest.mark.parametrize("gains", [GAINS, GAINS[:1]], ids=["a gain each", "one shared"])
def test_the_trainer_takes_the_executors_batches(gains):
    scores = Executor(classifier()).run(X, gains)[0]
    targets = np.arange(COUNT) % 3
    loss = Trainer(classifier()).evaluate([X, gains], targets).loss
    assert loss == pytest.approx(-np.log(scores[np.arange(COUNT), targets]).mean(), rel=1e-4)


def test_a_sequence_that_gives_one_answer_is_one_sample(qrt, saved):
    graph = GraphBuilder()
    frames = graph.input(tensor((1, 4), name="frames", signature=(-1, 4)))
    mean = graph.operator("MEAN", [frames, constant([0])], tensor((1, 4)), keep_dims=True)
    scores = graph.operator("FULLY_CONNECTED", [mean, constant(WEIGHTS), None], tensor((1, 3)))
    model = saved(graph.model(scores))
    Path("data").mkdir()
    for number in range(2):
        np.save(f"data/{number}.npy", X * (number + 1))
    assert qrt("run", model, "data/0.npy", "-o", "scores.npy").status == 0
    assert np.load("scores.npy").shape == (1, 3)
    report = qrt("quantize", model, "data", "-o", "small.tflite", "--json").json
    assert report["calibrated_on"] + report["checked_on"] == 2
    assert qrt("compare", model, "small.tflite", "data", "--json").json["runs"] == 2
    loss = Trainer(model).evaluate(X, [0]).loss
    logits = np.load("scores.npy")[0]
    assert loss == pytest.approx(np.log(np.exp(logits).sum()) - logits[0], rel=1e-4)
