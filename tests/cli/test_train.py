import re
import shlex
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageDraw

from qrt import Executor
from qrt.format import load
from qrt.format.metadata import read_metadata
from qrt.io.files import File
from qrt.io.inputs import read_sample
from qrt.optimize.training import fitting
from qrt.optimize.training.learner import Learner
from qrt.predict.loaded import LoadedModel
from tests.compiler.networks import Network
from tests.kit import assert_matches_peer, constant, needs_peer, one_operator, random_array, tensor
from tests.optimize.training.models import classifier, pictures

SHAPES = ("bar", "cross", "ring")
FLOAT = "models/digits_float32.tflite"


def draw(folder, count, seed):
    rng = np.random.default_rng(seed)
    for name in SHAPES:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            picture = Image.new("L", (32, 32))
            pen, (left, top, right, bottom) = (
                ImageDraw.Draw(picture),
                rng.integers(0, 7, 4).tolist(),
            )
            right, bottom = 31 - right, 31 - bottom
            if name == "ring":
                pen.ellipse((left, top, right, bottom), outline=255, width=4)
            elif name == "cross":
                pen.line((left, top, right, bottom), 255, 4)
                pen.line((left, bottom, right, top), 255, 4)
            else:
                pen.line((left, 13 + top, right, bottom - 13), 255, 5)
            picture.save(folder / name / f"{number}.png")


@pytest.fixture
def train(qrt, folder):
    draw(folder / "shapes/train", 10, seed=0)

    def call(*options, model=FLOAT, output="out.tflite"):
        return qrt("train", model, "shapes/train", "-o", output, "--batch-size", 8, *options)

    return call


def test_the_manuals_three_commands(qrt, train, folder, pytestconfig):
    draw(folder / "shapes/test", 10, seed=1)
    manual = (pytestconfig.rootpath / "docs/cli/train.md").read_text("utf-8")
    commands = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1].splitlines()
    results = [qrt(*shlex.split(command)[1:], "--json").json for command in commands]
    assert len(results) == 3
    assert [model["top1"]["accuracy"] for model in results[-1]["models"]] == [1, 1]


@needs_peer
@pytest.mark.parametrize("type", ["uint8", "int8"])
def test_a_quantized_model_stays_quantized(qrt, train, folder, type):
    result = train("--json", "--epochs", 5, model=f"models/digits_{type}.tflite").json
    assert result["classes"] == {"bar": 0, "cross": 1, "ring": 2}
    assert (result["training_samples"], result["validation_samples"]) == (24, 6)
    content = (folder / "out.tflite").read_bytes()
    assert "float32" not in {tensor.type for tensor in load(content).graphs[0].tensors}
    assert_matches_peer(content)
    assert (
        qrt("eval", "out.tflite", "shapes/train", "--json").json["models"][0]["top1"]["accuracy"]
        == 1
    )
    refused = train("--trainable", "all", model=f"models/digits_{type}.tflite")
    assert refused.status == 1 and "qrt quantize" in refused.err


def test_the_normalization_and_the_labels_go_into_the_metadata(qrt, train, folder):
    assert train("--mean", 10, "--std", 200, "--epochs", 3).status == 0
    (image,) = read_metadata(load(folder / "out.tflite")).inputs
    assert (image.mean, image.std, image.name) == ((10,), (200,), "image")
    assert (
        re.search(r"\b(bar|cross|ring)\b", qrt("run", "out.tflite", "shapes/train/ring/0.png").out)[
            1
        ]
        == "ring"
    )


@pytest.mark.parametrize("type", ["float32", "int8"])
def test_a_default_normalization_is_recorded_and_changes_nothing(qrt, train, saved, folder, type):
    name = saved(classifier(type))
    assert train("--epochs", 1, model=name).status == 0
    assert read_metadata(load(folder / "out.tflite")).inputs[0].mean
    file = [(0, File(folder / "shapes/train/ring/0.png"))]
    before, after = (read_sample(LoadedModel(path).ports, file) for path in (name, "out.tflite"))
    np.testing.assert_array_equal(before.arrays[0], after.arrays[0])


def test_the_best_epoch_is_kept(train, folder):
    """Half of the bars are filed as rings, so the fit gets worse on the held-out samples."""
    for number in range(5):
        (folder / f"shapes/train/bar/{number}.png").rename(
            folder / f"shapes/train/ring/b{number}.png"
        )
    result = train("--json", "--epochs", 12, "--validation", 0.4).json
    best = max(result["epochs"], key=lambda x: (x["validation_accuracy"], -x["validation_loss"]))
    assert result["best"] == best and best["epoch"] < 12
    train("--epochs", best["epoch"], "--validation", 0.4, output="short.tflite")
    assert (folder / "out.tflite").read_bytes() == (folder / "short.tflite").read_bytes()


@pytest.mark.parametrize("stop", [5, 7])
def test_a_resumed_run_writes_what_an_unbroken_one_does(train, folder, monkeypatch, stop):
    """An epoch has three steps. At the last stop, only the end of an epoch has a checkpoint."""
    options = ("--epochs", 3, "--trainable", "all", "--seed", 7, "--json")
    whole = train(*options, output="whole.tflite").json
    steps, learn = iter(range(1, 100)), Learner.learn

    def interrupted(*arguments):
        metrics = learn(*arguments)
        if next(steps) == stop:
            raise KeyboardInterrupt
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "learn", interrupted)
        patch.setattr(fitting, "CHECKPOINT_SECONDS", 0 if stop < 7 else 1000)
        stopped = train(*options)
    assert stopped.status == 130 and "--resume goes on from out.tflite.checkpoint" in stopped.err
    assert "add --resume" in train(*options).err
    assert train(*options, "--resume").json["epochs"] == whole["epochs"]
    assert (folder / "out.tflite").read_bytes() == (folder / "whole.tflite").read_bytes()


def test_another_run_is_not_resumed(train, folder):
    assert "starts from the beginning" in train("--epochs", 1, "--resume").err
    first = (folder / "out.tflite").read_bytes()
    assert "its seed: it has 0, not 1" in train("--resume", "--seed", 1).err
    assert train("--epochs", 1, "--seed", 1).status == 0
    assert (folder / "out.tflite").read_bytes() != first
    Image.new("L", (8, 8)).save(folder / "shapes/train/bar/0.png")
    assert "differs in its data" in train("--resume", "--seed", 1).err


def test_a_bad_file_is_named_and_skipped(train, folder):
    (folder / "shapes/train/bar/broken.png").write_bytes(b"no picture")
    np.save(folder / "shapes/train/bar/nan.npy", np.full((1, 8, 8, 1), np.nan, np.float32))
    np.save(folder / "shapes/train/bar/huge.npy", np.full((1, 8, 8, 1), 1e38, np.float32))
    finished = train("--epochs", 1)
    assert finished.status == 1 and "wrote out.tflite" in finished.out
    assert len(re.findall(r"skipped \S*(broken.png|nan.npy|huge.npy)", finished.err)) == 3
    assert "on 24 samples" in finished.err and "30 read, 3 skipped" in finished.err


@pytest.mark.parametrize("trainable", ["head", "all"])
def test_a_token_outside_the_vocabulary_is_named_and_skipped(qrt, saved, trainable):
    inputs = [constant(random_array((5, 4))), tensor((1, 3), "int32")]
    model = one_operator("GATHER", inputs, [tensor((1, 3, 4))])
    tokens = np.arange(18, dtype=np.int32).reshape(6, 3) % 5
    tokens[2, 1] = 5
    np.savez("data.npz", x=tokens, y=np.arange(6) % 2)
    options = "--trainable", trainable, "--epochs", 1
    finished = qrt("train", saved(model), "data.npz", "-o", "out.tflite", *options)
    assert finished.status == 1 and "wrote out.tflite" in finished.out
    assert re.search(r"skipped data.npz\[2\]: .*index 5 is outside", finished.err)


@pytest.mark.parametrize("options", [["--batch-size", 4], ["--epochs", 1, "--validation", 0]])
def test_divergence_stops_the_run_and_saves_the_last_good_weights(qrt, saved, options):
    """The first update is ruinous. With the second options, it is also the last."""
    content, (x, classes) = classifier("float32"), pictures(12)
    np.savez("data.npz", x, classes)
    options = [*options, "--keep-head", "--trainable", "all", "--learning-rate", 1e20]
    finished = qrt("train", saved(content), "data.npz", "-o", "out.tflite", *options)
    assert finished.status == 1 and re.search("not finite.*has the last good", finished.err)
    np.testing.assert_array_equal(Executor("out.tflite").run(x)[0], Executor(content).run(x)[0])


def test_the_models_own_head_on_arrays_with_a_plot(qrt, saved, folder):
    pytest.importorskip("matplotlib")
    np.savez("data.npz", *pictures(30))
    options = "--keep-head", "--learning-rate", 0.1, "--validation", 0, "--plot", "curves.svg"
    result = qrt(
        "train", saved(classifier("float32")), "data.npz", "-o", "out.tflite", *options, "--json"
    ).json
    assert result["best"] == result["epochs"][-1] and result["best"]["accuracy"] == 1
    assert not load(folder / "out.tflite").metadata
    assert "the saved epoch" in (folder / "curves.svg").read_text()


def test_class_numbers_that_do_not_start_at_zero_become_labels(qrt, saved):
    x, classes = pictures(30)
    np.savez("data.npz", x, classes * 2 + 1)
    assert qrt("train", saved(classifier("float32")), "data.npz", "-o", "out.tflite").status == 0
    (score,) = qrt("eval", "out.tflite", "data.npz", "--json").json["models"]
    assert list(score["classes"]) == ["1", "3", "5"] and score["top1"]["accuracy"] == 1


def test_memory_does_not_grow_with_the_data(qrt, saved, folder):
    """Each picture's features take 96 kB."""
    net = Network("float32")
    name = saved(net.model(net.dense(net.reshape(net.input(1, 80, 100, 3), 1, 24000), 2)))
    peaks, options = [], ("--epochs", 1, "--batch-size", 3)
    for count in 3, 3, 30:  # The first run imports.
        draw(data := folder / f"data{len(peaks)}", count, seed=0)
        tracemalloc.start()
        finished = qrt("train", name, data, "-o", "out.tflite", *options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert finished.status == 0
    assert peaks[2] - peaks[1] < 81 * 96_000 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", FLOAT], "is an input"),
        (["--checkpoint", "out.tflite"], "a name of their own"),
        (["--checkpoint", "models/digits_labels.txt"], "not a checkpoint"),
        (["--plot", "curves.txt"], "must end in"),
        (["--keep-head"], "do not match"),
    ],
)
def test_what_is_refused_before_any_work(train, options, message):
    finished = train(*options)
    assert finished.status == 1 and message in finished.err and "epoch" not in finished.err
