import zipfile

import numpy as np
import pytest
from PIL import Image

from qrt.format import load
from tests.kit import random_array

FLOAT, PICTURE = "models/digits_float32.tflite", "models/digits_sample.png"


@pytest.fixture
def pictures(folder):
    """None is darker than 64, or brighter than 191."""
    (folder / "pictures").mkdir()
    for n in range(10):
        pixels = random_array((8, 8), "uint8", seed=n) // 2 + 64
        Image.fromarray(pixels).save(folder / "pictures" / f"{n}.png")
    return "pictures"


def test_the_result_runs_like_its_source(qrt, folder, pictures):
    report = qrt("quantize", FLOAT, pictures, "-o", "out.tflite", "--no-jit", "--json").json
    assert (report["calibrated_on"], report["checked_on"]) == (8, 2)
    assert report["bytes_after"] == (folder / "out.tflite").stat().st_size
    assert "too few inputs" in report["warnings"][0]
    assert "three" in qrt("run", "out.tflite", PICTURE, "--top", 1, "--no-jit").out
    model = load(folder / "out.tflite")
    assert list(model.signatures) == ["serving_default"]
    assert zipfile.ZipFile(folder / "out.tflite").namelist() == ["digits_labels.txt"]
    image = model.graphs[0].tensors[model.graphs[0].inputs[0]]
    assert image.quantization.scale == pytest.approx(2 / 255)  # every pixel fits, seen or not


def test_a_damaged_picture_is_skipped(qrt, folder, pictures):
    (folder / pictures / "3.png").write_bytes(b"not a picture")
    finished = qrt("quantize", FLOAT, pictures, "-o", "out.tflite", "--no-jit")
    assert finished.status == 1 and "3.png" in finished.err.partition("skipped")[2]
    assert "calibrated on 7 inputs, checked on 2" in finished.out


def test_pixels_that_the_metadata_would_have_scaled(qrt):
    np.save("raw.npy", random_array((5, 8, 8, 1), "uint8").astype("f"))
    finished = qrt("quantize", FLOAT, "raw.npy", "-o", "out.tflite", "--no-jit")
    assert "wrongly scaled: by the model's metadata, pictures go from -1 to 1" in finished.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([FLOAT, PICTURE, "-o", FLOAT], "would be overwritten"),
        ([FLOAT, PICTURE, "-o", PICTURE], "would be overwritten"),
        ([FLOAT, PICTURE, "-o", "nowhere/out.tflite"], "no folder"),
        (["models/digits_int8.tflite", PICTURE, "-o", "out.tflite"], "already quantized"),
        ([FLOAT, "-o", "out.tflite"], "need sample inputs"),
    ],
)
def test_a_refusal_changes_no_file(qrt, folder, arguments, message):
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    finished = qrt("quantize", *arguments)
    assert finished.status == 1 and message in finished.err
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_an_interrupt_leaves_the_old_file(qrt, folder, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (folder / "out.tflite").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", interrupt)
    assert qrt("quantize", FLOAT, "-o", "out.tflite", "--activations", "float").status == 130
    assert sorted(path.name for path in folder.iterdir()) == ["models", "out.tflite"]
    assert (folder / "out.tflite").read_bytes() == b"old"
