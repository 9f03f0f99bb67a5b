"""The commands on a model that does not say how its pixels are scaled."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.kit import GraphBuilder, constant, one_operator, tensor

SHAPE = 1, 2, 2, 3


def brightness(threshold, gain=8.0, quantized=None):
    """Class 1 is for pictures whose mean value is above the threshold."""
    graph, x = GraphBuilder(), tensor(SHAPE)
    if quantized:
        x = graph.operator("DEQUANTIZE", [quantized], [x])
    signs = np.float32([-gain, gain])
    operands = [x, constant(signs[:, None].repeat(12, 1) / 12), constant(-threshold * signs)]
    logits = graph.operator("FULLY_CONNECTED", operands, [tensor((1, 2))])
    return graph.model(graph.operator("SOFTMAX", [logits], [tensor((1, 2))], beta=1.0))


def grey(path, level):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2), (level,) * 3).save(path)
    return path


@pytest.fixture
def model(saved):
    """It takes 0 to 1. The other scales that it allows move its threshold above 135."""
    return saved(brightness(0.4))


@pytest.fixture
def labelled(folder):
    for level in range(10, 250, 8):
        grey(f"data/{int(level > 102)}/{level}.png", level)
    return "data"


def top_class(finished):
    return finished.json["predictions"][0]["classes"][0]["index"]


def test_scales_that_agree_give_an_answer(qrt, model):
    finished = qrt("run", model, grey("white.png", 250), "--json")
    assert top_class(finished) == 1
    assert "is the same with" in finished.json["notes"][1]


def test_scales_that_differ_are_shown_with_options_that_work(qrt, model):
    finished = qrt("run", model, grey("x.png", 125))
    assert (finished.status, finished.out) == (1, "")
    lines = finished.err.splitlines()[1:]
    shown = {flags.strip(): answer.split()[1] for flags, answer in zip(lines[::2], lines[1::2])}
    assert shown["--pixels 0..1, or --mean 0 --std 255"] == "1"
    assert shown["--pixels -1..1, or --mean 127.5 --std 127.5"] == "0"
    for choices, number in shown.items():
        for flags in choices.split(", or "):
            assert top_class(qrt("run", model, "x.png", *flags.split(), "--json")) == int(number)


def test_saved_values_must_agree_too(qrt, saved):
    soft = saved(brightness(0.4, gain=1.5))
    assert qrt("run", soft, grey("white.png", 250)).status == 0
    assert "changes its values" in qrt("run", soft, "white.png", "-o", "y.npy").err
    assert not Path("y.npy").exists()


def test_a_job_stops_before_it_writes(qrt, model, labelled):
    finished = qrt("run", model, labelled, "-o", "results.jsonl")
    assert (finished.status, finished.err.count("--pixels 0..1")) == (1, 1)
    assert not Path("results.jsonl").exists()


def test_a_late_picture_of_a_job_fails_alone(qrt, model):
    for number in range(40):
        grey(f"data/{number:02}.png", 125 if number == 39 else 250)
    finished = qrt("run", model, "data")
    assert finished.status == 1
    assert "39 done, 1 failed" in finished.err


def test_labels_settle_the_scale(qrt, model, labelled):
    finished = qrt("eval", model, labelled, "--json")
    assert finished.json["models"][0]["top1"]["accuracy"] == 1
    assert "(pixel - 0) / 255 from" in finished.err


def test_wrong_labels_are_no_evidence(qrt, model):
    for level in range(10, 250, 8):
        grey(f"data/{int(level < 102)}/{level}.png", level)
    finished = qrt("eval", model, "data")
    assert "pictures are scaled as" in finished.err
    assert "labelled pictures" not in finished.err


def test_labels_overrule_the_weights(qrt, saved):
    for level in range(12):
        grey(f"data/{int(level > 1)}/{level}.png", level)
    finished = qrt("eval", saved(brightness(1.2, gain=40)), "data", "--json")
    assert finished.json["models"][0]["top1"]["accuracy"] == 1
    assert "(pixel - 0) / 1 from 12 labelled" in finished.err


def test_quantizing_calibrates_on_no_guess(qrt, model, labelled):
    for level in range(104, 134, 2):
        grey(f"unlabelled/{level}.png", level), grey(f"data/1/{level}.png", level)
    assert "--pixels 0..1" in qrt("quantize", model, "unlabelled", "-o", "int8.tflite").err
    assert not Path("int8.tflite").exists()
    assert qrt("quantize", model, labelled, "-o", "int8.tflite").status == 0
    assert top_class(qrt("run", "int8.tflite", "unlabelled/120.png", "--json")) == 1


def test_a_quantized_twin_settles_the_scale(qrt, model, saved):
    twin = saved(brightness(0.4, quantized=tensor(SHAPE, "uint8", 1 / 255)), "twin.tflite")
    grey("data/0/x.png", 0), grey("data/1/x.png", 255)
    note = "(pixel - 0) / 255 from the quantized input's range"
    assert qrt("eval", model, twin, "data").err.count(note) == 2


def test_pixels_beyond_a_partial_calibration_are_not_stretched(qrt, saved):
    step = (1.65 + 2.04) / 255
    quantized = tensor(SHAPE, "int8", step, round(2.04 / step) - 128)
    echo = saved(one_operator("DEQUANTIZE", [quantized], [tensor(SHAPE)]))
    qrt("run", echo, grey("x.png", 100), "-o", "y.npy")
    expected = (100 / 255 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(np.load("y.npy")[0, 0, 0], expected, atol=step)


def test_caffes_scale_puts_blue_first(qrt, saved):
    echo = saved(one_operator("RESHAPE", [tensor(SHAPE), constant(SHAPE)], [tensor(SHAPE)]))
    Image.new("RGB", (2, 2), (200, 100, 0)).save("x.png")
    qrt("run", echo, "x.png", "--pixels", "caffe", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy")[0, 0, 0], [-103.939, -16.779, 76.32], atol=1e-4)
    assert "give it, or them" in qrt("run", echo, "x.png", "--pixels=caffe", "--std=1").err


def test_a_header_has_micros_numerics_and_any_scale(qrt, model):
    assert qrt("run", model, grey("x.png", 125), "-o", "x.h", "--json").json["numerics"] == "micro"
    assert "with micro numerics" in Path("x.h").read_text()
    qrt("run", model, "x.png", "-o", "x.h", "--numerics", "litert")
    assert "with litert numerics" in Path("x.h").read_text()


@pytest.mark.parametrize(
    ("quantized", "rule", "resumes"),
    [
        (None, "(pixel - 0) / 1 from qrt's default", False),
        (None, "pixel - 128, by qrt's default", False),
        (None, "{formula} from qrt's default (a guess: see --mean and --std)", True),
        (tensor(SHAPE, "int8", 1 / 255, -128), "pixel - 128, by qrt's default", True),
        (tensor(SHAPE, "int8", 1 / 160, -128), "pixel - 128, by qrt's default", True),
        (tensor(SHAPE, "int8", 2.64 / 127, 0), "pixel - 128, by qrt's default", False),
    ],
)
def test_results_resume_only_at_the_scale_that_made_them(qrt, saved, quantized, rule, resumes):
    results = Path("r.jsonl")
    job = "run", saved(brightness(0.4, quantized=quantized)), grey("a.png", 250), "-o", results
    qrt(*job)
    line = json.loads(results.read_text())
    start, _, own = line["notes"][0].partition("; ")
    line["notes"] = [f"{start}; {rule.format(formula=own.partition(' from ')[0])}"]
    results.write_text(stored := json.dumps(line) + "\n")
    finished = qrt(*job, "--resume")
    assert ("1 done earlier" if resumes else "was made with pictures scaled as") in finished.err
    assert results.read_text() == stored
