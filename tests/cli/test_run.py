import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.kit import PEER, GraphBuilder, constant, needs_peer, one_operator, run_peer, tensor

DEMO, SAMPLE = "models/digits_int8.tflite", "models/digits_sample.png"


def save(name, model):
    Path(name).write_bytes(model)
    return name


def subtraction():
    inputs = [tensor((1, 2), name="a"), tensor((1, 2), name="b")]
    return save("sub.tflite", one_operator("SUB", inputs, [tensor((1, 2), name="file")]))


def best(record):
    return record["predictions"][0]["classes"][0]["label"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo_runs_from_any_folder(qrt, folder, monkeypatch):
    monkeypatch.chdir(folder / "models")
    assert qrt("run").out.splitlines()[1].split()[1:] == ["3", "three"]


@pytest.mark.parametrize("type", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("options", [[], ["--no-jit", "--numerics=onert", "--threads=1"]])
def test_each_demo_model_reads_the_sample(qrt, type, options):
    assert (
        best(qrt("run", f"models/digits_{type}.tflite", *options, SAMPLE, "--json").json) == "three"
    )


@needs_peer
def test_saved_outputs_are_the_peers_bytes(qrt):
    x = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 1), np.int8)
    np.save("x.npy", x)
    (expected,) = run_peer(Path(DEMO).read_bytes(), x)
    for name in ("y.npy", "y.npz", "y.json", "y.bin"):
        assert qrt("run", DEMO, "x.npy", "-o", name, "--numerics", PEER).status == 0
    assert np.load("y.npy").tolist() == np.load("y.npz")["scores"].tolist() == expected.tolist()
    assert json.loads(Path("y.json").read_text()) == {"scores": expected.tolist()}
    assert Path("y.bin").read_bytes() == expected.tobytes()
    qrt("run", DEMO, "x.npy", "-o", "y.npy", "--dequantize", "--numerics", PEER)
    assert np.array_equal(np.load("y.npy"), (expected + 128.0) / 256)


@pytest.mark.parametrize(
    "inputs", ["a.csv b.json", "b=b.json a=a.csv", "0=a.csv b.json", "named.npz", "ordered.npz"]
)
def test_several_inputs(qrt, inputs):
    Path("a.csv").write_text("x,y\n5,7\n")
    Path("b.json").write_text("[1, 2]")
    np.savez("named.npz", b=[1, 2], a=[5, 7])
    np.savez("ordered.npz", [5, 7], [1, 2])
    printed = qrt("run", subtraction(), *inputs.split(), "-o", "y.npz").out
    assert printed.splitlines()[1].split() == [
        "file",
        "float32[1,",
        "2]",
        "4",
        "5",
        "4.5",
        "4",
        "5",
    ]
    assert np.load("y.npz")["file"].tolist() == [[4, 5]]


def test_an_input_without_a_file_is_zeros_only_on_request(qrt):
    Path("b.json").write_text("[1, 2]")
    for command in "run", "profile":
        finished = qrt(command, subtraction(), "b=b.json")
        assert (finished.status, finished.out) == (1, "")
        assert "add a=FILE, or --zeros a" in finished.err
    finished = qrt("run", subtraction(), "b=b.json", "--zeros", "a", "--json", "--values")
    assert finished.json["outputs"][0]["values"] == [[-1, -2]]
    assert "has no input 'c'" in qrt("run", subtraction(), "b=b.json", "--zeros", "c").err


def test_a_batch_gives_a_result_for_each_sample(qrt):
    picture = np.asarray(Image.open(SAMPLE))[::32, ::32] / 127.5 - 1
    one = np.full((8, 8), -1.0)
    one[:, 3:5] = 1
    np.savetxt("rows.csv", [picture.ravel(), one.ravel()], delimiter=",")
    lines = qrt("run", DEMO, "rows.csv", "--top", 1).out.splitlines()
    assert [line.split()[-1] for line in lines] == ["0", "label", "three", "1", "label", "one"]


def test_given_labels_replace_the_models_and_a_wrong_count_is_refused(qrt):
    Path("labels.txt").write_text("\n".join("abcdefghij"))
    assert best(qrt("run", DEMO, SAMPLE, "--labels", "labels.txt", "--json").json) == "d"
    Path("labels.txt").write_text("\n".join("abcdefghijk"))
    finished = qrt("run", DEMO, SAMPLE, "--labels", "labels.txt")
    assert finished.status == 1 and "has 10 classes, but" in finished.err and not finished.out


def test_flags_override_the_metadata(qrt):
    inverted = Image.open(SAMPLE).point(lambda level: 255 - level)
    inverted.save("inverted.png")
    record = qrt("run", DEMO, "inverted.png", "--mean", 127.5, "--std=-127.5", "--json").json
    assert best(record) == "three"
    assert "(pixel - 127.5) / -127.5 from the options" in record["notes"][0]


def test_a_detector_prints_and_draws_its_boxes(qrt):
    graph = GraphBuilder()
    graph.input(tensor((1, 8, 8, 3), "uint8"))
    anchors = [[0.5, 0.25, 0.5, 0.25], [0.8, 0.8, 0.1, 0.1]]  # centre y and x, height and width
    scores = [[[0, 0.1, 0.9], [0, 0.2, 0.1]]]
    outputs = graph.operator(
        "TFLite_Detection_PostProcess",
        [constant(np.zeros((1, 2, 4), np.float32)), constant(scores), constant(anchors)],
        [tensor(()) for _ in range(4)],
        **dict(max_detections=5, max_classes_per_detection=1, num_classes=2),  # noqa: C408
        **dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 1.0),
        nms_score_threshold=0.0,
        nms_iou_threshold=0.5,
    )
    model = save("detector.tflite", graph.model(*reversed(outputs)))
    Image.new("RGB", (401, 201)).save("street.png")
    lines = qrt("run", model, "street.png", "--draw", "boxes.png").out.splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["0.900", "0.125", "0.250", "0.375", "0.750", "1"]
    ]
    painted = np.asarray(Image.open("boxes.png")).any(axis=-1)
    assert np.flatnonzero(painted[100]).tolist() == [50, 150]
    assert np.flatnonzero(painted[:, 100])[-1] == 150
    assert len(qrt("run", model, "street.png", "--threshold", 0).out.splitlines()) == 3
    assert "no box" in qrt("run", model, "street.png", "--threshold", 1).out


def test_a_segmenter_prints_and_draws_its_mask(qrt):
    operands = [tensor((1, 8, 8, 3)), constant(3)]
    model = one_operator("ARG_MAX", operands, [tensor((1, 8, 8), "int32")], output_type="INT32")
    pixels = np.full((160, 160, 3), (200, 0, 0), np.uint8)
    pixels[120:] = 0, 0, 200
    Image.fromarray(pixels).save("flag.png")
    record = qrt("run", save("m.tflite", model), "flag.png", "--draw", "mask.png", "--json").json
    segments = record["predictions"][0]["segments"]
    assert [(found["index"], found["score"]) for found in segments] == [(0, 0.75), (2, 0.25)]
    changed = (np.asarray(Image.open("mask.png")) != pixels).any(axis=-1)
    assert changed[120:].all()
    assert not changed[20:120].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.tflite", "absent.tflite: cannot read the file: No such file"),
        (SAMPLE, "not a .tflite"),
        (f"{DEMO} absent.png", "absent.png: No such file"),
        (f"{DEMO} {DEMO}", "its name must end in one of .jpg"),
        (f"{DEMO} wide.npy", "its shape is [8, 9], but input 'image' takes int8[1, 8, 8, 1]"),
        (f"{DEMO} bytes.npy", "it holds uint8, but input 'image' takes int8"),
        (f"{DEMO} photo={SAMPLE}", "no input 'photo': it takes 'image' int8[1, 8, 8, 1]"),
        (f"{DEMO} image={SAMPLE} {SAMPLE}", "no input left"),
        (f"{DEMO} {SAMPLE} --signature other", "there is no signature 'other'"),
        (f"{DEMO} {SAMPLE} --labels absent.txt", "absent.txt: No such file"),
        (f"{DEMO} {SAMPLE} -o y.xlsx --draw y.png", "cannot write y.xlsx"),
        (f"{DEMO} {SAMPLE} -o y.npy --draw y.svg", "cannot write y.svg"),
        (f"{DEMO} {SAMPLE} -o absent/y.npy", "there is no folder absent"),
        (f"{DEMO} {SAMPLE} -o {DEMO}", "would be overwritten"),
        (f"{DEMO} x.npy -o models/../x.npy", "would be overwritten"),
        (f"{DEMO} x.npy --draw y.png", "drawing needs a picture"),
        (f"{DEMO} x.npy x.npy -o y.npy", "take a single input"),
        (f"{DEMO} x.npy --resume", "add -o FILE.jsonl"),
        ("custom.tflite x.npy", "Mystery"),
    ],
)
def test_a_mistake_gets_a_short_message_and_changes_nothing(qrt, folder, arguments, message):
    np.save("x.npy", np.zeros((8, 8)))
    np.save("wide.npy", np.zeros((8, 9)))
    np.save("bytes.npy", np.zeros((8, 8), np.uint8))
    save("custom.tflite", one_operator("Mystery", [tensor((8, 8))], [tensor((8, 8))]))
    before = contents(folder)
    finished = qrt("run", *arguments.split())
    assert (finished.status, finished.out) == (1, "")
    assert finished.err.startswith("qrt: error: ")
    assert message in finished.err
    assert contents(folder) == before


@pytest.mark.parametrize("flag", ["--dequantize", "--values"])
def test_a_flag_that_would_do_nothing_is_refused(qrt, flag):
    finished = qrt("run", DEMO, SAMPLE, flag)
    assert finished.status == 1
    assert f"error: {flag} is for" in finished.err


def test_long_names_keep_their_ends_and_many_inputs_are_not_all_listed(qrt):
    inputs = [tensor((1,), name=f"x{at}") for at in range(60)]
    output = tensor((60,), name="model/block/" * 9 + "scores_2")
    model = save("m.tflite", one_operator("CONCATENATION", inputs, [output]))
    finished = qrt("run", model, "--no-jit", *(f"--zeros={at}" for at in range(60)))
    assert finished.out.splitlines()[1].split()[0] == f"...{output.name[-45:]}"
    assert "'x5' float32[1] and 54 more: add" in qrt("run", model, "--no-jit").err
    assert qrt("run", model, "y=a.npy").err.endswith("'x5' float32[1] and 54 more\n")
