"""What `qrt run` makes of a model's metadata."""

import io
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qrt import ModelError
from qrt.format import load
from qrt.format.metadata import BUFFER_NAME, IDENTIFIER, SCHEMA
from qrt.io.files import File
from qrt.predict.loaded import LoadedModel
from qrt.predict.run import ReportOptions, run_files
from tests.kit import GraphBuilder, constant, model_of, tensor, write_flatbuffer

AXIS_LABELS, CALIBRATION = 2, 4


def giving(*outputs, shape=(1, 32, 32, 3)):
    """The graph of a model whose outputs are these, and then its input."""
    graph = GraphBuilder()
    x = graph.input(tensor(shape))
    results = [
        graph.operator("ABS", [constant(np.float32(y))], [tensor(np.shape(y), name=f"y{at}")])
        for at, y in enumerate(outputs)
    ]
    echo = graph.operator("NEG", [x], [tensor(shape, name="negated")])
    return load(graph.model(*results, echo)).graphs[0]


@pytest.fixture
def run(qrt, saved):
    Image.new("RGB", (200, 100), (51, 102, 255)).save("a.png")

    def call(graph, files, *flags, **described):
        content = write_flatbuffer(SCHEMA, "Model", {"subgraphs": [described]}, IDENTIFIER)
        file = io.BytesIO(model_of(graph, metadata={BUFFER_NAME: content} if described else {}))
        with zipfile.ZipFile(file, "a") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return qrt("run", saved(file.getvalue()), "a.png", "--json", "--no-jit", *flags).json

    return call


def labelled(name):
    return {"files": [{"name": name, "type": AXIS_LABELS}]}


def best(classes):
    return classes[0]["label"]


def test_labels_belong_to_their_own_output(run):
    graph, files = giving([[0.9, 0.1]], [[0.2, 0.8]]), {"a": "cat\ndog", "b": "1 dollar\n2 dollars"}
    (prediction,) = run(graph, files, outputs=[{}, labelled("b")])["predictions"]
    assert prediction["classes"][0] == {
        "index": 1,
        "label": "2 dollars",
        "score": pytest.approx(0.8),
    }
    (prediction,) = run(graph, files, outputs=[labelled("a"), labelled("b")])["predictions"]
    found = [(ranking["output"], best(ranking["classes"])) for ranking in prediction["rankings"]]
    assert found == [("y0", "cat"), ("y1", "2 dollars")]


@pytest.mark.parametrize(
    ("transformation", "g"), [(0, float), (1, math.log), (2, lambda x: math.log(x / (1 - x)))]
)
def test_scores_are_calibrated(run, transformation, g):
    output = labelled("labels")
    output["files"].append({"name": "sigmoids", "type": CALIBRATION})
    options = {"transformation": transformation, "default_score": 0.125}
    output["process_units"] = [{"options": (2, options)}]
    files = {"labels": "a\nb\nc\nd", "sigmoids": "0.9,2,3\r\n\r\n1,1,0,0.5\r\n0.5,1,-1,0.25\r\n"}
    record = run(giving([[0.2, 0.9, 0.5, 0.3]]), files, outputs=[output])
    scores = {one["label"]: one["score"] for one in record["predictions"][0]["classes"]}
    a, d = 0.9 / (1 + math.exp(-2 * g(0.2) - 3)), 0.5 / (1 + math.exp(1 - g(0.3)))
    assert scores == pytest.approx({"a": a, "b": 0.125, "c": 0.125, "d": d})
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


@pytest.mark.parametrize(
    ("mean", "std", "expected"), [([1, 2, 5], [50], [1, 2, 5]), ([0], [51, 51, 85], [1, 2, 3])]
)
def test_one_mean_or_std_serves_three_channels(run, mean, std, expected):
    image = {"process_units": [{"options": (1, {"mean": mean, "std": std})}]}
    values = run(giving(), {}, inputs=[image])["outputs"][0]["values"]
    assert np.negative(values[:3]).tolist() == expected


def test_the_models_labels_in_a_legacy_encoding_keep_their_bytes(run):
    legacy = "koń\nkot".encode("cp1250")
    record = run(giving([[0.9, 0.1]]), {"x": legacy}, outputs=[labelled("x")])
    assert record["predictions"][0]["classes"][0]["label"] == r"ko\xf1"


def test_a_calibration_that_cannot_be_read_stops_only_what_needs_it(run):
    output = {
        "files": [{"name": "labels", "type": AXIS_LABELS}, {"name": "absent", "type": CALIBRATION}],
        "process_units": [{"options": (2, {})}],
    }
    graph, files = giving([[0.9, 0.1]]), {"labels": "a\nb"}
    assert run(graph, files, "--decoder=none", "--std=1", outputs=[output])["outputs"]
    with pytest.raises(ModelError, match="absent: it is not zipped"):
        list(run_files(LoadedModel("model.tflite"), [(0, File(Path("a.png")))], ReportOptions()))


EXPORT = {"stride": 32, "task": "detect", "names": {0: "ball", 1: "children's shoe"}}


@pytest.mark.parametrize(
    ("files", "described"),
    [
        ({"metadata.json": json.dumps(EXPORT, indent=2)}, {}),
        ({"temp_meta.txt": repr(EXPORT)}, {"outputs": [labelled("temp_meta.txt")]}),
    ],
    ids=["new", "old"],
)
def test_an_ultralytics_export_is_letterboxed_decoded_and_drawn(run, files, described):
    head = np.zeros((1, 6, 21))
    head[0, :, 7] = 0.25, 0.5, 0.25, 0.25, 0.1, 0.9
    record = run(giving(head), files, "--values", "--draw=b.png", **described)
    (box,) = record["predictions"][0]["boxes"]
    assert (box["label"], box["pixels"]) == ("children's shoe", [25, 25, 75, 75])
    assert not record["warnings"]
    seen = -255 * np.array(record["outputs"][1]["values"])[0, :, 0]
    assert seen.round().tolist() == [[114] * 3] * 8 + [[51, 102, 255]] * 16 + [[114] * 3] * 8
    painted = (np.asarray(Image.open("b.png")) != (51, 102, 255)).any(axis=-1)
    assert np.flatnonzero(painted[50]) == pytest.approx([25, 75], abs=1)


def test_movenets_keypoints_are_drawn(qrt, saved):
    points = np.zeros((1, 1, 17, 3), np.float32)
    points[0, 0, [5, 7, 9]] = [0.5, 0.2, 0.9], [0.5, 0.6, 0.9], [0.9, 0.9, 0.1]  # an arm
    graph = GraphBuilder()
    graph.input(tensor((1, 8, 8, 3)))
    model = graph.model(graph.operator("ABS", [constant(points)], [tensor(points.shape)]))
    Image.new("RGB", (101, 51)).save("a.png")
    finished = qrt("run", saved(model), "a.png", "--draw=b.png")
    assert finished.out.splitlines()[6].split()[:4] == ["0.900", "0.200", "0.500", "5"]
    assert "(pixel - 0) / 1 from MoveNet's convention" in finished.err
    painted = np.asarray(Image.open("b.png")).any(axis=-1)
    assert painted[25, 24:57].all()
    assert not painted[30:].any()


@pytest.fixture
def damaged(saved):
    """A classifier whose metadata cannot be read, with these files zipped on."""

    def call(shape, *names):
        graph = giving([[0.9, 0.1]], shape=shape)
        file = io.BytesIO(model_of(graph, metadata={BUFFER_NAME: b"no flatbuffer"}))
        with zipfile.ZipFile(file, "a") as archive:
            for name in names:
                archive.writestr(name, "1,1,0")
        return saved(file.getvalue())

    return call


def test_unreadable_metadata_stops_pictures_but_not_arrays(qrt, damaged):
    Image.new("RGB", (4, 4)).save("a.png")
    np.save("a.npy", np.zeros((4, 4, 3)))
    model = damaged((1, 4, 4, 3), "labels.txt")
    assert "may state the pixel scale" in qrt("run", model, "a.png", "--top=1").err
    assert qrt("run", model, "a.png", "--pixels=0..1", "--top=1").status == 0
    assert qrt("run", model, "a.npy", "--top=1").status == 0


def test_unreadable_metadata_stops_sounds(qrt, damaged):
    pytest.importorskip("soundfile").write("a.wav", np.zeros(50), 16000)
    model = damaged((1, 50))
    assert "may state a rate" in qrt("run", model, "a.wav", "--top=1").err
    assert qrt("run", model, "a.wav", "--sample-rate=16000", "--top=1").status == 0


def test_unreadable_metadata_stops_scores_that_it_may_calibrate(qrt, damaged):
    np.save("a.npy", np.zeros(3))
    model = damaged((1, 3), "scores.csv")
    assert "calibration cannot be read" in qrt("run", model, "a.npy", "--top=1").err
    assert qrt("run", model, "a.npy", "--decoder=none", "--top=1").status == 0
