from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qrt.predict.scoring import Accuracy, mcnemar
from tests.kit import constant, one_operator, tensor

DEMO, SAMPLE = "models/digits_int8.tflite", "models/digits_sample.png"
SCORES = np.random.default_rng(0).random((60, 8), np.float32)
ACTUAL = np.where(np.arange(60) % 3, SCORES.argmax(1), np.arange(60) % 8)
TILT = np.linspace(0, 0.3, 8, dtype=np.float32)


def adding(bias):
    return one_operator("ADD", [tensor((1, 8)), constant(bias)], [tensor((1, 8))])


@pytest.fixture
def models(saved):
    np.savez("data.npz", x=SCORES, y=ACTUAL)
    return saved(adding(0 * TILT), "plain.tflite"), saved(adding(TILT), "tilted.tflite")


def test_the_figures_are_scikit_learns(qrt, models):
    metrics = pytest.importorskip("sklearn.metrics")
    found = qrt("eval", *models, "data.npz", "--json", "--no-jit").json
    for score, scores in zip(found["models"], (SCORES, SCORES + TILT), strict=True):
        for top in (1, 5):
            expected = metrics.top_k_accuracy_score(ACTUAL, scores, k=top)
            assert score[f"top{top}"]["accuracy"] == pytest.approx(expected)
        matrix = np.diag([one["correct"] for one in score["classes"].values()])
        for pair in score["confusions"]:
            matrix[int(pair["actual"]), int(pair["predicted"])] = pair["count"]
        assert matrix.tolist() == metrics.confusion_matrix(ACTUAL, scores.argmax(1)).tolist()
    plain, tilted = SCORES.argmax(1), (SCORES + TILT).argmax(1)
    (disagreement,) = found["disagreements"]
    assert disagreement["count"] == (plain != tilted).sum() > 0
    assert disagreement["only_right"] == [
        ((x == ACTUAL) & (plain != tilted)).sum() for x in (plain, tilted)
    ]


@pytest.mark.parametrize(("correct", "count"), [(0, 7), (3, 10), (901, 1000), (20, 20)])
def test_the_statistics_are_scipys(correct, count):
    test = pytest.importorskip("scipy.stats").binomtest(correct, count)
    found = Accuracy.of(correct, count)
    assert (found.low, found.high) == pytest.approx(test.proportion_ci(method="wilson"), abs=1e-6)
    assert mcnemar(correct, count - correct) == pytest.approx(test.pvalue)


def test_the_report_and_its_chart(qrt, models):
    pytest.importorskip("matplotlib")
    Path("labels.txt").write_text("\n".join([r"$\bad{$", *"bcdefgh"]))
    finished = qrt("eval", *models, "data.npz", "--labels=labels.txt", "--plot=m.svg", "--no-jit")
    accuracy = f"{(SCORES.argmax(1) == ACTUAL).mean():.1%}"
    assert finished.out.splitlines()[1].split()[:3] == ["plain.tflite", "60", accuracy]
    assert "plain.tflite and tilted.tflite disagree on" in finished.out
    assert f"plain.tflite: {accuracy}" in Path("m.svg").read_text()


def test_no_text_of_the_chart_is_cut_off(qrt):
    pytest.importorskip("matplotlib")
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    np.savez("data.npz", [np.asarray(Image.open(SAMPLE))] * 10, names)
    qrt("eval", DEMO, DEMO, "data.npz", "--plot=m.png")
    pixels = np.asarray(Image.open("m.png").convert("L"))
    assert pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 255


def test_pictures_score_alike_in_folders_a_table_and_an_archive(qrt):
    for name in ("Three/a.png", "Three/b.png", "five/c.png"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(SAMPLE).save(Path("data", name))
    Path("data/list.csv").write_text("Three/a.png,3\nThree/b.png,3\nfive/c.png,5")
    np.savez("data.npz", [np.asarray(Image.open(SAMPLE))] * 3, [3, 3, 5])
    for data in ("data", "data/list.csv", "data.npz"):
        finished = qrt("eval", DEMO, data, "--json")
        (score,) = finished.json["models"]
        assert score["confusions"] == [{"actual": "five", "predicted": "three", "count": 1}]
        assert score["top1"]["correct"] == 2
        assert finished.err.count("(pixel - 127.5) / 127.5") == 1


def test_a_bad_file_is_named_and_the_rest_are_scored(qrt):
    Path("list.csv").write_text(f"{SAMPLE},three\nabsent.png,one")
    finished = qrt("eval", DEMO, "list.csv")
    assert finished.status == 1
    assert "skipped absent.png: No such file" in finished.err
    assert finished.out.splitlines()[1].split()[1:3] == ["1", "100.0%"]


def test_names_that_do_not_match_are_shown_beside_the_models(qrt):
    Path("list.csv").write_text(f"{SAMPLE},three\n{SAMPLE},drei")
    finished = qrt("eval", DEMO, "list.csv")
    assert (finished.status, finished.out) == (1, "")
    assert "in the data only: 'drei'" in finished.err
    assert "the model: 'zero', 'one'" in finished.err


@pytest.mark.parametrize(("shift", "advice"), [(-1, "add 1 to"), (1, "subtract 1 from")])
def test_class_numbers_that_are_shifted_are_refused(qrt, models, shift, advice):
    scores = np.eye(8, dtype="f4")[1:-1]
    np.savez("shifted.npz", x=scores, y=scores.argmax(1) + shift)
    finished = qrt("eval", models[0], "shifted.npz", "--no-jit")
    assert finished.status == 1 and advice in finished.err and not finished.out


def test_names_in_another_order_than_the_models_classes_are_refused(qrt, models):
    scores = np.tile(np.eye(8, dtype="f4"), (4, 1))
    np.savez("sorted.npz", x=scores, y=list("abcdefgh") * 4)
    assert qrt("eval", models[0], "sorted.npz", "--no-jit").status == 0
    np.savez("swapped.npz", x=scores, y=list("bacdefgh") * 4)
    assert "it answers 1 for 'a', 0 for 'b'" in qrt("eval", models[0], "swapped.npz").err


@pytest.mark.parametrize("labels", ["ant", "zebra\nant"])
def test_one_score_without_a_shape_is_two_classes(qrt, saved, labels):
    model = saved(one_operator("LOGISTIC", [tensor((1, 1))], [tensor(())]))
    np.savez("data.npz", x=np.float32([[-1], [0.2], [2]]), y=["zebra", "ant", "ant"])
    Path("labels.txt").write_text(labels)
    found = qrt("eval", model, "data.npz", "--labels=labels.txt", "--json", "--no-jit").json
    assert found["models"][0]["top1"]["accuracy"] == 1
