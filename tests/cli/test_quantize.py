import tracemalloc
import wave
import zipfile

import numpy as np
import pytest
from PIL import Image

from qrt.format import load
from qrt.format.metadata import read_metadata
from tests.kit import one_operator, random_array, tensor
from tests.optimize.quantizing import networks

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


def test_a_normalization_that_is_given_goes_into_the_metadata(qrt, folder, pictures):
    qrt("quantize", FLOAT, pictures, "-o", "out.tflite", "--mean", 10, "--std", 200, "--no-jit")
    before, after = (read_metadata(load(folder / name)) for name in (FLOAT, "out.tflite"))
    assert (after.inputs[0].mean, after.inputs[0].std) == ((10,), (200,))
    assert (after.outputs, dict(after.files)) == (before.outputs, dict(before.files))


def test_a_scale_that_was_only_inferred_is_not_saved(qrt, saved, folder, pictures):
    model = saved(one_operator("RELU", [tensor((1, 8, 8, 1))], [tensor((1, 8, 8, 1))]))
    assert qrt("quantize", model, pictures, "-o", "out.tflite", "--no-jit").status == 0
    assert not read_metadata(load(folder / "out.tflite")).inputs[0].mean


def test_a_sample_rate_that_is_given_goes_into_the_metadata(qrt, saved, folder):
    model = saved(one_operator("TANH", [tensor((1, 8000))], [tensor((1, 8000))]))
    with wave.open("sound.wav", "wb") as file:
        file.setparams((1, 2, 32000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(32000) / 9)).astype("<i2").tobytes())
    qrt("quantize", model, "sound.wav", "-o", "out.tflite", "--sample-rate", 8000, "--no-jit")
    assert read_metadata(load(folder / "out.tflite")).inputs[0].sample_rate == 8000


def test_the_report_says_what_was_chosen_and_why(qrt, saved):
    model, samples = networks.sensors(is_folded=False)
    np.save("x.npy", samples[:40])
    arguments = "quantize", saved(model), "x.npy", "-o", "out.tflite", "--no-jit"
    report = qrt(*arguments, "--json").json
    (reason,) = report["reasons"]
    assert (report["weights"], report["activations"]) == ("int8", "int8")
    assert reason.startswith("the front end stays float: in int8, it leaves the first layer")
    assert f"recipe: int8 weights, int8 activations\n  {reason}\n" in qrt(*arguments).out


def test_labelled_data_gives_what_its_pictures_do(qrt, folder, pictures):
    paths = sorted((folder / pictures).iterdir())
    np.savez("data.npz", x=[np.asarray(Image.open(path)) for path in paths], y=np.arange(10))
    (folder / "data.csv").write_text("".join(f"{pictures}/{x.name},{x.stem}\n" for x in paths))
    contents = set()
    for data in pictures, "data.npz", "data.csv":
        assert qrt("quantize", FLOAT, data, "-o", "out.tflite", "--no-jit").status == 0
        contents.add((folder / "out.tflite").read_bytes())
    assert len(contents) == 1


def test_any_files_of_the_same_samples_give_the_same_model(qrt, saved, folder):
    model = saved(one_operator("ADD", [tensor((1, 4), name=x) for x in "ab"], [tensor((1, 4))]))
    a, b = random_array((6, 4)), random_array((6, 4), seed=1)
    np.savez_compressed("both.npz", b=b, a=a)
    np.save("a.npy", np.asfortranarray(a))
    np.save("b.npy", b[:, None].astype(">f8"))
    (folder / "parts").mkdir()
    for start, end in (0, 1), (1, 6):
        np.savez(f"parts/{start}.npz", a[start:end], b[start:end])
    contents = set()
    for inputs in ["both.npz"], ["a.npy", "b.npy"], ["b=b.npy", "a=a.npy"], ["parts"]:
        assert qrt("quantize", model, *inputs, "-o", "out.tflite", "--no-jit").status == 0
        contents.add((folder / "out.tflite").read_bytes())
    assert len(contents) == 1


def test_a_sample_that_is_not_finite_is_skipped(qrt):
    samples = random_array((6, 8, 8, 1))
    samples[2, 0, 0] = np.nan
    np.save("x.npy", samples)
    finished = qrt("quantize", FLOAT, "x.npy", "-o", "out.tflite", "--no-jit")
    assert finished.status == 1 and "skipped x.npy[2]: input 'image' has a NaN" in finished.err
    assert "calibrated on 4 inputs" in finished.out


def test_memory_does_not_grow_with_an_array(qrt, saved):
    model, peaks = saved(one_operator("TANH", [tensor((1, 2**15))], [tensor((1, 2**15))])), []
    for count in 12, 12, 50:  # The first run imports.
        np.save("x.npy", random_array((count, 2**15)))
        tracemalloc.start()
        assert qrt("quantize", model, "x.npy", "-o", "out.tflite", "--no-jit").status == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20  # the other 38 take 5 MB


def test_pixels_that_the_metadata_would_have_scaled(qrt, folder):
    np.save("raw.npy", random_array((5, 8, 8, 1), "uint8").astype("f"))
    finished = qrt("quantize", FLOAT, "raw.npy", "-o", "out.tflite", "--no-jit")
    assert "wrongly scaled: by the model's metadata, pictures go from -1 to 1" in finished.err
    assert finished.status == 1 and not (folder / "out.tflite").exists()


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
