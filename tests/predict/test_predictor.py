"""The Predictor, from what programs hold to answers."""

import io
import itertools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qrt
from qrt.predict.wording import with_keywords
from tests.kit import constant, one_operator, tensor, variable

MODELS = Path(__file__).parents[2] / "models"
SAMPLE = MODELS / "digits_sample.png"
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
RAMP = np.arange(23, dtype=np.float32) / 32


@pytest.fixture(scope="module")
def digits():
    return qrt.Predictor(MODELS / "digits_int8.tflite")


def echo(*shape, **options):
    """Its output is its input, where that is not negative."""
    model = one_operator("ABS", [tensor(shape)], [tensor(shape)])
    return qrt.Predictor(model, jit=False, **options)


def summing():
    """Its output is the sum of all the pairs that it has been given."""
    weights = constant([[1.0, 1.0]]), constant([[1.0]]), constant([0.0])
    model = one_operator("RNN", [tensor((1, 2)), *weights, variable((1, 1))], [tensor((1, 1))])
    return qrt.Predictor(model)


def seen(source, **options):
    return echo(1, 6, 6, 3, pixels="0..255", **options).predict(source).outputs[0][0]


def test_a_path_a_picture_and_an_array_give_one_answer(digits):
    picture = Image.open(SAMPLE)
    colour = np.asarray(picture.convert("RGB"))
    first = digits.predict(SAMPLE)
    assert first.classes[0].label == "three" and first.boxes is None
    for source in str(SAMPLE), picture, colour, colour[None], colour[..., 0], colour[..., ::-1]:
        assert digits.predict(source) == first


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK", "I;16"])
def test_a_picture_is_read_as_its_file_is(mode, tmp_path):
    picture = Image.fromarray(PIXELS).convert(mode.replace("I;16", "L"))
    if mode == "I;16":
        picture = Image.fromarray(np.asarray(picture).astype(np.uint16) * 257)
    picture.save(tmp_path / "a.tif")
    assert np.array_equal(seen(picture), seen(tmp_path / "a.tif"))


def test_a_picture_is_turned_by_its_exif_and_is_not_changed():
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.fromarray(PIXELS).save(file, "PNG", exif=exif)
    picture = Image.open(file)
    assert np.array_equal(seen(picture), seen(np.rot90(PIXELS, -1)))
    assert np.array_equal(picture, PIXELS)


def test_any_view_of_a_frame_is_read_as_its_copy():
    for view in PIXELS[..., ::-1], PIXELS[::-1, 2::2], PIXELS[:, ::-1, ::-1]:
        assert np.array_equal(seen(view), seen(Image.fromarray(view.copy())))


def test_the_ways_to_resize():
    wide = PIXELS[:6, :12]
    stretched = Image.fromarray(wide).resize((6, 6), Image.Resampling.BILINEAR)
    assert np.array_equal(seen(wide), stretched)
    assert np.array_equal(seen(wide, resize="crop"), wide[:, 3:9])
    boxed = seen(PIXELS[:2, :6], resize="letterbox")
    assert np.array_equal(boxed[2:4], PIXELS[:2, :6]) and np.all(boxed[[0, 1, 4, 5]] == 114)


def test_a_cropped_pictures_mask_lies_where_the_model_looked():
    green = np.full((12, 24, 3), (0, 255, 0), np.uint8)
    found = echo(1, 6, 6, 3, pixels="0..1", decoder="mask", resize="crop").predict(green)
    assert found.mask.tolist() == [[0] * 3 + [1] * 6 + [0] * 3] * 6
    assert found.segments[0].score == 1 and found == pickle.loads(pickle.dumps(found))


def test_a_prediction_draws_on_a_copy(digits):
    picture = Image.open(SAMPLE).convert("RGB")
    before = picture.tobytes()
    drawn = digits.predict(picture).draw()
    assert drawn.size == picture.size and drawn.tobytes() != before == picture.tobytes()
    with pytest.raises(qrt.InputError, match="needs a picture"):
        digits.predict(np.zeros((8, 8), np.float32)).draw()


def test_labels_are_a_file_a_list_or_a_dict(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\n")
    for labels in tmp_path / "labels.txt", ["a", "b", "c"], {2: "c", 1: "b", 0: "a"}:
        found = echo(1, 3, labels=labels, top=2).predict([0.2, 0.1, 0.7])
        assert [x.label for x in found.classes] == ["c", "a"]
    with pytest.raises(qrt.InputError, match="but the list of labels has 2 names"):
        echo(1, 3, labels=["a", "b"]).predict([0.2, 0.1, 0.7])


def test_several_inputs_go_in_order_or_by_name():
    model = one_operator("SUB", [tensor((1, 2), name=name) for name in "ab"], [tensor((1, 2))])
    predictor = qrt.Predictor(model, jit=False)
    assert predictor.predict([5, 7], [1, 2]).outputs[0].tolist() == [[4, 5]]
    assert predictor.predict({"b": [1, 2], "a": [5, 7]}).outputs[0].tolist() == [[4, 5]]
    for found in predictor.stream([[5, 7]], [1, 2]), predictor.stream([([5, 7], [1, 2])]):
        assert [x.outputs[0].tolist() for x in found] == [[[4, 5]]]
    with pytest.raises(qrt.InputError, match="3 inputs were given"):
        predictor.predict([1, 2], [1, 2], [1, 2])


def test_a_str_is_text_for_a_model_of_text_and_never_a_files_name():
    strings = [tensor((1,), "string")]
    model = one_operator("RESHAPE", [*strings, constant([1])], strings)
    predictor = qrt.Predictor(model, jit=False)
    assert predictor.predict(__file__).outputs[0].tolist() == [__file__.encode()]
    assert [x.outputs[0][0] for x in predictor.stream(["a", "b"])] == [b"a", b"b"]


def test_a_batch_is_streamed():
    predictor = echo(1, 3, top=1)
    assert [(x.step, x.classes[0].index) for x in predictor.stream(np.eye(3))] == [
        (n, n) for n in range(3)
    ]
    for several in predictor, echo(1, 3, sample_rate=8):
        with pytest.raises(qrt.InputError, match=r"use stream\(\)"):
            several.predict(np.eye(3) if several is predictor else RAMP)


def test_frames_are_taken_only_as_they_are_needed(digits):
    frame, taken = np.asarray(Image.open(SAMPLE).convert("RGB")), itertools.count()
    stream = digits.stream((frame for _ in taken), rate=4)
    assert [next(stream).start for _ in range(3)] == [0, 0.25, 0.5]
    assert next(taken) == 3
    assert [x.start for x in digits.stream(np.stack([frame] * 2))] == [0, 1]
    assert [x.classes[0].index for x in digits.stream([SAMPLE, frame])] == [3, 3]
    assert list(digits.stream([])) == []


@pytest.mark.parametrize("hop", [None, 0.25, 0.75])
@pytest.mark.parametrize("length", [3, 4, 8, 22, 23])
def test_blocks_of_any_size_give_the_windows_of_the_file(length, hop, tmp_path):
    predictor, sound = echo(1, 4, sample_rate=8, hop=hop), RAMP[:length]
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", sound, 8)

    def windows(source):
        return [(x.start, x.end, x.outputs[0].tolist()) for x in predictor.stream(source)]

    expected = windows(tmp_path / "a.wav")
    assert windows(sound) == windows((sound * 2**15).astype(np.int16)) == expected
    for size in 1, 4, 7:
        blocks = np.split(sound, range(0, length, size))  # The first is empty.
        assert windows(x.tolist() for x in blocks) == expected
        assert windows(blocks) == windows([np.stack([x, x], 1) for x in blocks]) == expected


def test_sound_with_its_channels_first_is_told_the_order():
    with pytest.raises(qrt.InputError, match=r"\[samples, channels\]"):
        echo(1, 4, sample_rate=8).predict(RAMP[None])


def test_a_sensors_rows_are_no_sound():
    rows = list(echo(1, 3).stream(iter(np.eye(3)), rate=50))
    assert [x.start for x in rows] == [0, 0.02, 0.04] and rows[2].outputs[0].tolist() == [[0, 0, 1]]


def test_a_microphones_window_comes_at_once_though_its_buffer_is_reused():
    taken, buffer = itertools.count(), np.zeros(2, np.float32)

    def microphone():
        for number in taken:
            buffer[:] = number
            yield buffer

    first = next(echo(1, 4, sample_rate=8).stream(microphone()))
    assert first.outputs[0].tolist() == [[0, 0, 1, 1]] and next(taken) == 2


def test_sound_is_resampled_from_its_own_rate():
    pytest.importorskip("soxr")
    given, wanted = (1 + np.sin(np.arange(rate) * 300 / rate) for rate in (44100, 16000))
    heard = echo(1, 16000, sample_rate=16000).predict(given / 2, rate=44100).outputs[0][0]
    assert np.abs(heard - wanted / 2)[200:-200].max() < 1e-3


@pytest.mark.parametrize("source", [RAMP[:3], np.int16([1, 2, 3, 4])])
def test_sound_of_no_known_rate_is_refused(source):
    with pytest.raises(qrt.InputError, match="rate="):
        echo(1, 4).predict(source)


@pytest.mark.parametrize("item", [np.zeros(3000, np.float32), PIXELS.repeat(9, 0).repeat(9, 1)])
def test_an_endless_stream_takes_bounded_memory(item):
    predictor = echo(1, 16000) if item.ndim == 1 else echo(1, 6, 6, 3)
    stream, sizes = predictor.stream(item.copy() for _ in itertools.count()), []
    tracemalloc.start()
    for _ in range(2):
        assert sum(1 for _ in itertools.islice(stream, 150)) == 150
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100_000


def test_each_stream_has_a_state_of_its_own():
    predictor = summing()
    ones, tens = (predictor.stream(itertools.repeat([n, 0])) for n in (1, 10))
    for count in 1, 2, 3:
        assert predictor.predict([5, 0]).outputs[0].item() == 5
        assert [next(x).outputs[0].item() for x in (ones, tens)] == [count, 10 * count]
    ones.close()
    assert [x.outputs[0].item() for x in predictor.stream(np.ones((2, 2)))] == [2, 4]


def test_threads_share_a_predictor(digits):
    stateful, frames = summing(), [np.roll(PIXELS, n) for n in range(8)]

    def work(n):
        *_, last = stateful.stream([[n, 0]] * 50)
        return last.outputs[0].item(), digits.predict(frames[n])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [
            (50 * n, digits.predict(frames[n])) for n in range(8)
        ]


def test_predictors_and_predictions_go_to_other_processes(digits):
    found = digits.predict(SAMPLE)
    assert pickle.loads(pickle.dumps(digits)).predict(SAMPLE) == pickle.loads(pickle.dumps(found))


@pytest.mark.parametrize(
    "options",
    [
        {"top": 0},
        {"top": 1.5},
        {"threshold": "high"},
        {"resize": "fill"},
        {"pixels": "0-1"},
        {"decoder": "x"},
        {"fps": -1},
        {"hop": float("nan")},
        {"mean": "a"},
        {"labels": {"a": 0}},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(qrt.InputError, match=next(iter(options))):
        echo(1, 4, **options)


def test_errors_and_notes_name_keywords():
    with pytest.raises(qrt.InputError, match=r"drop window=$"):
        echo(1, 4, sample_rate=8, window=2).predict(RAMP)
    with pytest.raises(qrt.InputError, match="decoder='ssd' cannot"):
        next(echo(1, 4, decoder="ssd").stream([RAMP[:4]]))
    model = one_operator("SUB", [tensor((1, 2), name=x) for x in ("a", "b c")], [tensor((1, 2))])
    with pytest.raises(qrt.InputError, match=r"each input, or zeros=\['b c'\] if"):
        qrt.Predictor(model, jit=False).predict([1, 2])
    assert "(see sample_rate=)" in echo(1, 4).predict(RAMP[:4], rate=8000).notes[0]


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--pixels 0..1, or --mean 0 --std 255", "pixels='0..1', or mean=0, std=255"),
        ("--pixels -1..1, or --mean 1.5,-2,3 --std 4", "pixels='-1..1', or mean=(1.5,-2,3), std=4"),
        ("--sample-rate 8000 keeps it (--stored)", "sample_rate=8000 keeps it (stored=True)"),
        ("as --front-end MODEL, or --hop needs", "as front_end=MODEL, or hop= needs"),
        ("a--hop.wav: pip install --upgrade", "a--hop.wav: pip install --upgrade"),
    ],
)
def test_flags_are_spelled_as_keywords(flags, keywords):
    assert with_keywords(flags) == keywords


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "not NoneType"),
        (b"\x89PNG", "not bytes: open a picture with PIL"),
        (io.BytesIO(b"\x89PNG"), "not BytesIO: open a picture with PIL"),
        (iter([]), r"give it to stream\(\)"),
        (MODELS, "is a folder"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        (Image.new("F", (3, 3)), "no fixed range"),
        (PIXELS / 255, r"its shape is \[12, 20, 3\].* Only a uint8"),
        (PIXELS.transpose(2, 0, 1), r"Only a uint8\[height, width, 3\]"),
    ],
)
def test_a_bad_source_says_why(digits, source, reason):
    with pytest.raises(qrt.InputError, match=reason):
        digits.predict(source)
