"""Videos, and the ways in which a picture gets a model's size."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qrt import Predictor
from qrt.io import video
from qrt.io.files import File
from qrt.io.samples import Sample
from qrt.predict.loaded import LoadedModel
from tests.kit.videos import write_video

DIGITS, FLOAT_DIGITS = "models/digits_int8.tflite", "models/digits_float32.tflite"


@pytest.fixture
def three(folder):
    return Image.open("models/digits_sample.png").convert("RGB")


@pytest.fixture
def clip(three):
    return write_video("clip.mp4", [np.asarray(three)] * 6)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_line_for_each_frame_with_its_time(qrt, clip):
    title, *rows = qrt("run", DIGITS, clip, "--top=1", "--fps=5").out.splitlines()
    assert title.split() == ["start", "end", "top", "classes"]
    assert [row.split()[::3] for row in rows] == [[f"0.{n}00", "three"] for n in (0, 2, 4)]
    printed = lines(qrt("run", DIGITS, clip, "--json").out)
    streamed = [(x.start, [vars(c) for c in x.classes]) for x in Predictor(DIGITS).stream(clip)]
    assert [(x["start"], x["predictions"][0]["classes"]) for x in printed] == streamed


def test_a_video_is_drawn_as_a_video(qrt, clip, three):
    assert qrt("run", DIGITS, clip, "--fps=5", "--draw", "out.mp4").status == 0
    frames = list(video.frames(File(Path("out.mp4")), None, Sample()))
    assert [step.end for _, step in frames] == pytest.approx([0.2, 0.4, 0.6])
    drawn = np.asarray(Predictor(DIGITS).predict(three).draw(), int)
    assert np.abs(drawn - frames[1][0].pixels).mean() < np.abs(drawn - three).mean() / 4
    assert "must end in .mp4" in qrt("run", DIGITS, clip, "--draw", "out.png").err
    assert "--fps is for videos" in qrt("run", DIGITS, "models/digits_sample.png", "--fps=1").err


def test_a_job_takes_a_folders_videos_if_it_can(qrt, clip, three, monkeypatch):
    Path("phone").mkdir()
    Path(clip).rename("phone/a.mp4")
    three.save("phone/b.png")
    job = "run", DIGITS, "phone", "-o", "all.jsonl", "--resume"
    assert "2 done" in qrt(*job, "--fps=5").err
    assert len(lines(Path("all.jsonl").read_text())) == 4
    assert "2 done earlier" in qrt(*job, "--fps=5").err
    assert "these options" in qrt(*job).err
    monkeypatch.setattr(video, "has_pyav", lambda: False)
    finished = qrt("run", DIGITS, "phone")
    assert finished.status == 0 and "left out: 1 .mp4" in finished.err
    assert "pip install av" in finished.err


def test_a_job_does_not_mix_two_ways_to_resize(qrt):
    job = "run", DIGITS, "models/digits_sample.png", "-o", "all.jsonl", "--resume"
    assert qrt(*job).status == qrt(*job, "--resize=stretch").status == 0
    assert "was made with --resize stretch" in qrt(*job, "--resize=crop").err


def test_a_job_is_resumed_with_its_own_way_to_resize(qrt, three):
    three.save("later.png")
    first, results = ("run", DIGITS, "models/digits_sample.png"), ("-o", "all.jsonl")
    qrt(*first, *results, "--resize=crop")
    assert "1 done, 1 done earlier" in qrt(*first, "later.png", *results, "--resume").err
    assert Path("all.jsonl").read_text().count("picture cropped") == 2


def test_train_and_quantize_save_the_way_to_resize(qrt, three):
    for number in range(8):
        Path(f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        three.rotate(90 * (number % 2) + number).save(f"data/{number % 2}/{number}.png")

    def saved_by(*arguments, output):
        finished = qrt(*arguments, "-o", output)
        assert finished.status == 0, finished.err
        return LoadedModel(output).ports[0].fit

    train = "train", FLOAT_DIGITS, "data", "--epochs=1"
    assert saved_by(*train, "--resize=crop", output="a.tflite") == "crop"
    quantize = "quantize", "a.tflite", "--no-jit"
    assert saved_by(*quantize, "data", output="b.tflite") == "crop"
    assert saved_by(*quantize, "data", "--resize=stretch", output="c.tflite") == "stretch"
    weights_only = *quantize, "--activations=float"
    assert saved_by(*weights_only, "--resize=letterbox", output="d.tflite") == "letterbox"
    assert "letterboxed" in qrt("run", "d.tflite", "data/0/0.png").err
