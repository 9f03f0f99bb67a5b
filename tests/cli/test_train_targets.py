"""From a table or a manifest to a model that runs, quantizes and is scored, for each task."""

import json

import numpy as np
import pytest
from PIL import Image

import qrt as library
from qrt.optimize.training.checkpoint import Checkpoint
from tests.compiler.networks import Network
from tests.kit import constant
from tests.optimize.training.models import classifier

metrics = pytest.importorskip("sklearn.metrics")

Z = np.random.default_rng(0).normal(size=(200, 3))
MEAN, DEVIATION = np.array([101300, 18, 0.55]), np.array([800, 6, 0.15])
X = (MEAN + DEVIATION * Z).astype("f4")
TITLES = ["Pressure", "Temperature", "Humidity"]


def dense(*layers):
    net = Network("float32")
    x = net.input(1, layers[0][0].shape[1])
    for at, (weights, bias) in enumerate(layers, 1):
        inputs = [x, constant(weights.astype("f4")), constant(bias.astype("f4"))]
        activation = "RELU" if at < len(layers) else "NONE"
        x = net.computed(
            "FULLY_CONNECTED", inputs, (1, len(weights)), fused_activation_function=activation
        )
    return net.model(x)


def untrained():
    """It knows nothing of the features' sizes."""
    rng = np.random.default_rng(1)
    return dense((rng.normal(0, 0.7, (24, 3)), np.zeros(24)), (np.ones((2, 24)), np.zeros(2)))


def write_table(path, titles, *columns):
    rows = [TITLES + titles, *([*x, *labels] for x, *labels in zip(X.tolist(), *columns))]
    lines = (";".join(f'"{cell}"'.replace(".", ",") for cell in row) for row in rows)
    path.write_text("\n".join(lines))


@pytest.fixture
def train(qrt, saved):
    def call(content, data, *options):
        return qrt("train", saved(content), data, "-o", "out.tflite", "--json", *options)

    return call


@pytest.fixture
def scores(qrt):
    """Of the trained model and of its quantized form."""

    def call():
        assert qrt("quantize", "out.tflite", "data.csv", "-o", "int8.tflite").status == 0
        return qrt("eval", "out.tflite", "int8.tflite", "data.csv", "--json").json["models"]

    return call


def outputs(x=X):
    return library.Executor("out.tflite").run(x).real().astype(float)


def test_humidity_counts_beside_pressure(qrt, train, scores, folder):
    labels = np.where(Z[:, 2] > 0, "wet", "dry")
    write_table(folder / "data.csv", ["Weather"], labels)
    assert train(untrained(), "data.csv", "--epochs", 8).status == 0
    assert min(score["top1"]["accuracy"] for score in scores()) > 0.95
    found = qrt("run", "out.tflite", "data.csv", "--json").json["predictions"]
    assert np.mean([one["classes"][0]["label"] for one in found] == labels) > 0.95


def test_a_scaling_for_other_data_is_replaced(train, folder):
    """Taking 1e9 from a humidity leaves nothing of it."""
    net = Network("float32")
    x = net.elementwise("SUB", net.input(1, 3), net.graph.add(constant(np.full(3, 1e9, "f4"))))
    write_table(folder / "data.csv", ["Target"], Z[:, 2])
    content = net.model(net.dense(net.dense(x, 8), 2))
    assert train(content, "data.csv").json["best"]["validation_score"] > 0.95


def test_a_kept_head_keeps_the_sizes_that_its_weights_were_made_for(train, folder):
    weights = np.array([[1, -1, 1], [-1, 1, -1]]) / DEVIATION
    content = dense((weights, -weights @ MEAN), (np.eye(2), np.zeros(2)))
    write_table(folder / "data.csv", ["Label"], (Z @ [1, -1, 1] < 0).astype(int))
    options = "--keep-head", "--trainable", "all", "--epochs", 2
    assert train(content, "data.csv", *options).status == 0
    np.testing.assert_allclose(outputs(), library.Executor(content).run(X).real(), atol=0.05)


def test_quantities_of_any_scale(qrt, train, scores, folder):
    y = np.transpose([5e5 + 3e4 * (Z[:, 0] - Z[:, 2]), 0.002 * Z[:, 1]])
    write_table(folder / "data.csv", ["Price", "Strain"], *y.T)
    assert "could be in column 'Pressure'" in train(untrained(), "data.csv").err
    named = "--target", "Price", "--target", "Strain"
    assert train(untrained(), "data.csv", *named).json["task"] == "regression"
    exact, rounded = scores()
    assert min(x["r2"] for score in (exact, rounded) for x in score["targets"].values()) > 0.95
    assert exact["mae"] == pytest.approx(metrics.mean_absolute_error(y, outputs()), 1e-4)
    assert exact["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, outputs()), 1e-4)
    assert exact["r2"] == pytest.approx(metrics.r2_score(y, outputs()), 1e-4)
    assert library.Executor("int8.tflite").outputs[0].type == "float32"
    last = qrt("run", "out.tflite", "data.csv", "--json").json["predictions"][-1]["values"]
    assert [one["label"] for one in last] == ["Price", "Strain"]
    assert [one["value"] for one in last] == pytest.approx(outputs()[-1], 1e-4)
    assert qrt("run", "out.tflite", "data.csv").out.split()[:3] == ["sample", "Price", "Strain"]
    assert "Strain" in qrt("eval", "out.tflite", "data.csv").out


def test_a_regressor_takes_whole_numbers_for_quantities(qrt, train, folder):
    write_table(folder / "data.csv", ["Stars"], np.rint(Z[:, 1]).astype(int) + 4)
    options = "--task", "regression", "--target", 4
    assert train(untrained(), "data.csv", *options).status == 0
    assert qrt("eval", "out.tflite", "data.csv", "--json").json["models"][0]["r2"] > 0.85


def test_several_labels(qrt, train, scores, folder):
    flags = np.greater(Z, [1, 0, 0.5])
    names = np.array(["high", "warm", "wet"])
    write_table(folder / "data.csv", ["Tags"], [";".join(names[own]) for own in flags])
    assert train(untrained(), "data.csv").json["task"] == "multilabel"
    assert min(score["macro_f1"] for score in scores()) > 0.9
    flags ^= np.random.default_rng(2).random(flags.shape) < 0.2  # so that no figure is 1
    write_table(folder / "data.csv", ["wet", "high", "warm"], *flags.T[[2, 0, 1]].astype(int))
    (score,) = qrt("eval", "int8.tflite", "data.csv", "--json").json["models"]
    found = library.Executor("int8.tflite").run(X).real()  # with ties
    for average in "micro", "macro":
        expected = metrics.f1_score(flags, found > 0.5, average=average)
        assert score[f"{average}_f1"] == pytest.approx(expected)
    expected = metrics.average_precision_score(flags, found)
    assert score["average_precision"] == pytest.approx(expected)
    assert "macro F1" in qrt("eval", "out.tflite", "data.csv").out


def test_a_row_with_a_gap_is_named_and_skipped(qrt, train, folder):
    write_table(folder / "data.csv", ["Label"], np.where(Z[:, 2] > 0, "wet", "dry"))
    with (folder / "data.csv").open("a") as file:
        file.write("\n101000;;0,5;wet")
    done = [train(untrained(), "data.csv", "--epochs", 1), qrt("eval", "out.tflite", "data.csv")]
    for one in *done, qrt("quantize", "out.tflite", "data.csv", "-o", "int8.tflite"):
        assert one.status == 1 and "data.csv:202: column 'Temperature' is empty" in one.err
    assert (folder / "int8.tflite").exists()


@pytest.mark.parametrize(
    ("type", "figure"), [("int8", "r2"), ("float32", "r2"), ("int8", "macro_f1")]
)
def test_a_manifest_of_pictures(qrt, train, folder, type, figure):
    lines = ["file,y"]
    for at, colour in enumerate(np.random.default_rng(0).integers(0, 256, (60, 3))):
        Image.new("RGB", (12, 12), tuple(colour)).save(f"{at}.png")
        tags = "|".join(np.array(["red", "green", "blue"])[colour > 127])
        lines.append(f"{at}.png,{1e5 + colour[0] / 7 if figure == 'r2' else tags}")
    (folder / "data.csv").write_text("\n".join(lines))
    assert train(classifier(type), "data.csv", "--epochs", 40).status == 0
    assert qrt("eval", "out.tflite", "data.csv", "--json").json["models"][0][figure] > 0.85


def uneven(path):
    """One in ten has class 1, and the classes overlap."""
    y = (np.arange(400) % 10 == 0).astype(int)
    x = (np.random.default_rng(0).normal(size=(400, 3)) + y[:, None] * [1.5, 0, 0]).astype("f4")
    np.savez(path, x=x, y=y)
    return x, y


def test_rare_classes_count_as_in_a_balanced_logistic_regression(train, folder):
    from sklearn.linear_model import LogisticRegression

    x, y = uneven("data.npz")
    linear = dense((np.ones((2, 3)), np.zeros(2)))
    for options, class_weight in ([], "balanced"), (["--no-balance"], None):
        assert train(linear, "data.npz", "--validation", 0, "--epochs", 40, *options).status == 0
        peer = LogisticRegression(class_weight=class_weight).fit(x, y)
        assert np.abs(outputs(x) - peer.predict_proba(x)).mean() < 0.03


def test_a_rare_label_among_several_is_found_more_often(train):
    x, y = uneven("data.npz")
    np.savez("data.npz", x=x, y=np.transpose([y, x[:, 1] > 0]))
    recalls = []
    for options in [], ["--no-balance"]:
        assert train(dense((np.ones((2, 3)), np.zeros(2))), "data.npz", *options).status == 0
        recalls.append(metrics.recall_score(y, outputs(x)[:, 0] > 0.5))
    assert recalls[0] > recalls[1] + 0.2


def test_models_side_by_side_get_the_columns_that_they_were_trained_on(qrt, train, folder):
    labels = np.where(Z[:, 2] > 0, "wet", "dry")
    write_table(folder / "data.csv", ["Label"], labels)
    lines = (line.split(";")[::-1] for line in (folder / "data.csv").read_text().splitlines())
    (folder / "mirrored.csv").write_text("\n".join(map(";".join, lines)))
    train(untrained(), "mirrored.csv", "--epochs", 1)
    (folder / "out.tflite").rename("mirrored.tflite")
    train(untrained(), "data.csv", "--epochs", 5)
    assert "score each alone" in qrt("eval", "mirrored.tflite", "out.tflite", "data.csv").err
    (folder / "plain.tflite").write_bytes(dense((np.zeros((2, 3)), np.zeros(2))))
    scores = qrt("eval", "plain.tflite", "out.tflite", "mirrored.csv", "--json").json["models"]
    assert scores[1]["top1"]["accuracy"] > 0.9


def test_the_best_epoch_has_the_best_balanced_accuracy(qrt, train):
    x, y = uneven("data.npz")
    result = train(untrained(), "data.npz", "--epochs", 6).json
    best = max(epoch["validation_score"] for epoch in result["epochs"])
    assert result["best"]["validation_score"] == best != result["best"]["validation_accuracy"]
    expected = metrics.balanced_accuracy_score(y, outputs(x).argmax(1))
    (score,) = qrt("eval", "out.tflite", "data.npz", "--json").json["models"]
    assert score["balanced_accuracy"] == pytest.approx(expected)
    assert f"over the classes: {expected:.1%}" in qrt("eval", "out.tflite", "data.npz").out


def test_a_run_from_before_balancing_resumes_without_it(train, folder):
    uneven("data.npz")
    expected = train(untrained(), "data.npz", "--no-balance", "--epochs", 3).json["epochs"]
    train(untrained(), "data.npz", "--no-balance", "--epochs", 1)
    checkpoint = Checkpoint.read(path := folder / "out.tflite.checkpoint")
    header = json.loads(json.dumps(checkpoint.header))
    del header["trainer"]["task"], header["anatomy"]["trains_scaling"]
    del header["run"]["balance"], header["run"]["flip"], header["run"]["crop"]
    del header["progress"]["epochs"][0]["validation_score"]
    Checkpoint(header, checkpoint.arrays).write(path)
    train(untrained(), "data.npz", "--resume", "--epochs", 2)
    assert train(untrained(), "data.npz", "--resume", "--epochs", 3).json["epochs"] == expected


def test_flips_teach_the_mirror_image(train):
    """Only the left half of a picture shows its class."""
    y = np.arange(20) % 2
    x = np.random.default_rng(0).integers(100, 120, (20, 8, 8), np.uint8)
    x[y == 1, :, :4] += 100
    np.savez("data.npz", x=x, y=y)
    linear, mirrored = dense((np.ones((2, 64)), np.zeros(2))), x[..., ::-1].reshape(20, 64) / 255
    for options, accuracy in ([], 0.5), (["--flip"], 1):
        assert train(linear, "data.npz", "--pixels", "0..1", *options).status == 0
        assert np.mean(outputs(mirrored.astype("f4")).argmax(1) == y) == accuracy


def test_crops_change_what_is_learned_and_resume_exactly(train, folder):
    x = np.random.default_rng(0).integers(0, 256, (10, 20, 20, 3), np.uint8)
    np.savez("data.npz", x=x, y=np.arange(10) % 2)

    def trained(*options):
        assert train(classifier("float32"), "data.npz", *options).status == 0
        return (folder / "out.tflite").read_bytes()

    plain, whole = trained("--epochs", 3), trained("--crop", "--epochs", 3)
    trained("--crop", "--epochs", 1)
    assert trained("--crop", "--epochs", 3, "--resume") == whole != plain
    uneven("data.npz")
    assert "are for pictures" in train(untrained(), "data.npz", "--crop").err


def test_a_regressor_trains_on_with_its_own_head(qrt, train, folder):
    pytest.importorskip("matplotlib")
    write_table(folder / "data.csv", ["Level"], Z[:, 1] + 0.1)
    content = dense((np.array([[0, 1 / 6, 0]]), np.array([-3])))
    options = "--keep-head", "--target", "Level", "--plot", "curves.svg"
    assert train(content, "data.csv", *options).json["best"]["validation_score"] > 0.999
    (found, *_) = qrt("run", "out.tflite", "data.csv", "--json").json["predictions"]
    assert found["values"][0]["label"] == "Level" and (folder / "curves.svg").exists()


def test_the_binary_cross_entropy_is_scikit_learns(folder):
    trainer = library.Trainer(untrained(), loss="binary_crossentropy", labels=["a", "b", "c"])
    x, flags = Z.astype("f4"), Z > 0.5
    for _ in range(20):
        trainer.step(x, flags)
    trainer.save("out.tflite")
    found, scores = trainer.evaluate(x, flags), outputs(x)
    assert found.loss == pytest.approx(metrics.log_loss(flags.ravel(), scores.ravel()), 1e-4)
    assert found.loss < 0.5 and found.accuracy == pytest.approx(np.mean((scores > 0.5) == flags))
