import io
import sys
import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest

from qrt import InputError, UnsupportedError
from qrt.io.files import File
from qrt.io.inputs import read_steps
from qrt.io.mp3 import Frame
from qrt.io.samples import Port
from tests.kit import tensor

soundfile = pytest.importorskip("soundfile")

RAMP = np.array([-1, -0.5, 0, 0.25])
WAV_HEADER_BYTES = 44
FORMATS = "WAV", "AIFF", "FLAC", "AU", "CAF", "RF64", "W64", "NIST"


def wav(samples, width=2, rate=16000):
    samples = np.reshape(samples, (len(samples), -1))
    levels = (samples * 2 ** (8 * width - 1)).astype(int) + (128 if width == 1 else 0)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        writer.writeframes(levels.astype("<i8").view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    return file.getvalue()


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 4, 1)])
def test_every_depth_gives_the_same_waveform(read, width, shape):
    (array,) = read("x.wav", wav(RAMP, width), tensor(shape), sample_rate=16000).arrays
    assert array.tolist() == RAMP.reshape(shape).tolist()


def test_stereo_is_mixed_down_only_for_a_mono_model(read):
    stereo = np.stack([RAMP, 0 * RAMP], axis=1)
    assert read("x.wav", wav(stereo), tensor((1, 4))).arrays[0].tolist() == [(RAMP / 2).tolist()]
    assert read("x.wav", wav(stereo), tensor((1, 4, 2))).arrays[0].tolist() == [stereo.tolist()]


def test_a_free_length_follows_the_sound(read):
    sample = read("x.wav", wav(RAMP), tensor((1, 1), "int16", signature=(-1, -1)))
    assert sample.arrays[0].tolist() == [[-32768, -16384, 0, 8192]]
    assert "16000 Hz; the model states no sample rate" in sample.notes[0]


@pytest.mark.parametrize(
    ("data", "shape", "message"),
    [
        (wav(RAMP)[:WAV_HEADER_BYTES], (1, 4), "there is no sound in it"),
        (wav(RAMP), (1, 49, 10, 1), "spectrogram"),
        (b"RIFF", (1, 4), "not a sound"),
    ],
    ids=range(3),
)
def test_what_is_wrong_is_named(read, data, shape, message):
    with pytest.raises(InputError, match=message):
        read("x.wav", data, tensor(shape), sample_rate=16000)


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def encoded(samples, rate, format, subtype=None):
    if not soundfile.check_format(format, subtype):
        pytest.skip(f"this libsndfile has no {format}")
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def steps(data, length, name="x.wav", takes_any_rate=True, **options):
    waveform = tensor((1, length or 1), signature=(1, length or -1))
    port = Port(waveform, takes_any_rate=takes_any_rate, **options)
    return read_steps([port], [(0, File(Path(name), data))])


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", "GSM610"), ("WAV", "G721_32"), ("MP3", None), ("OGG", None), ("OGG", "OPUS")],
)
def test_codecs_give_what_one_whole_read_gives(format, subtype):
    data = encoded(tone(8000, 9), 8000, format, subtype)  # longer than a block
    (sample,) = steps(data, None, f"x.{format}")
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        np.testing.assert_allclose(sample.arrays[0][0], file.read(10**5), atol=1e-6)


NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)


@pytest.fixture(params=["in memory", "on disk"])
def whole(request, tmp_path):
    """The waveform of a file's content."""

    def read(data, suffix):
        (path := tmp_path / f"x.{suffix}").write_bytes(data)
        (sample,) = steps(None if request.param == "on disk" else bytes(data), None, path)
        return sample.arrays[0][0]

    return read


def with_size(data, size):
    return data[: WAV_HEADER_BYTES - 4] + size.to_bytes(4, "little") + data[WAV_HEADER_BYTES:]


@pytest.mark.parametrize("format", [*FORMATS, "OGG"])
def test_joined_files_are_refused(whole, format):
    data = encoded(NOISE, 8000, format)
    assert len(whole(data, "wav")) == len(NOISE)
    with pytest.raises(InputError, match=r"joined|bytes follow"):
        whole(data + data, "wav")


@pytest.mark.parametrize("format", [*FORMATS, "MP3"])
def test_a_file_that_is_cut_off_is_refused(whole, format):
    data = encoded(np.tile(NOISE, 3), 8000, format)
    with pytest.raises(InputError, match=r"cut off|not a sound that can be read"):
        whole(data[: len(data) // 2], "wav")


@pytest.mark.parametrize(("format", "size"), [("AU", slice(8, 12)), ("W64", slice(16, 24))])
def test_a_file_that_was_written_to_a_pipe_is_read_whole(whole, format, size):
    data = bytearray(encoded(NOISE, 8000, format))
    data[size] = b"\xff" * len(data[size])
    assert len(whole(data, "wav")) == len(NOISE)


@pytest.mark.parametrize("size", [0, 2000, 15980])
@pytest.mark.parametrize("sound", [NOISE, np.r_[NOISE[:900], np.zeros(7000), NOISE[:100]]])
def test_a_wav_that_states_too_short_a_length_is_refused(whole, sound, size):
    with pytest.raises(InputError, match="bytes follow"):
        whole(with_size(wav(sound), size), "wav")


@pytest.mark.parametrize(
    "data",
    [
        with_size(wav(NOISE), 0xFFFFFFFF),
        with_size(wav(NOISE), 0x7FFFF000),
        with_size(wav(NOISE), 16000 + WAV_HEADER_BYTES),
        wav(NOISE) + b"id3 " + (99_999).to_bytes(4, "little") + b"\1" * 99_999 + b"LIST" + bytes(4),
        wav(NOISE) + b"TAG" + b"title".ljust(125),
        wav(NOISE) + bytes(500),
    ],
    ids=["from ffmpeg's pipe", "from sox's", "header counted", "chunks", "a tag", "padding"],
)
def test_a_wav_with_nothing_amiss_in_its_sound_is_read(whole, data):
    np.testing.assert_allclose(whole(data, "wav"), NOISE, atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
@pytest.mark.parametrize("channels", [1, 2])
def test_joined_and_streamed_mp3s_are_read_whole(whole, rate, channels):
    # Noise first, since a length is estimated from the first frame's bit rate.
    sound = np.r_[NOISE, np.zeros(4 * rate), tone(rate)]
    data = encoded(np.stack([sound] * channels, axis=1), rate, "MP3")
    tag = b"ID3\4\0\0\0\0\x10\0" + bytes(2048)
    streamed = data[Frame.parse(data).size :]
    assert len(whole(tag + data + b"APETAGEX" + b"\xff\xfb" * 999, "mp3")) == len(sound)
    for content, count in (streamed, 1), (data + tag + data, 2), (streamed + bytes(5000) + data, 2):
        waveform = whole(content, "mp3")
        assert 0 <= len(waveform) - count * len(sound) < count * 3000
        assert waveform[-rate // 2 - 2000 : -2000].std() == pytest.approx(tone(rate).std(), rel=0.1)


def test_joined_mp3s_of_unlike_rates_are_refused(whole):
    with pytest.raises(InputError, match="unlike rates"):
        whole(encoded(NOISE, 8000, "MP3") + encoded(NOISE, 16000, "MP3"), "mp3")


def test_an_mp3_that_starts_with_padding(tmp_path):
    (path := tmp_path / "x.mp3").write_bytes(bytes(100) + encoded(tone(8000), 8000, "MP3"))
    (sample,) = steps(None, None, path)
    assert (sample.arrays[0].size, sample.warnings) == (8000, [])


def test_a_model_of_flat_features_is_told_from_one_of_waveforms(read):
    quiet = wav(RAMP / 8)
    assert read("x.wav", quiet, tensor((1, 4), "int8", 1 / 128, 0)).warnings == []
    with pytest.raises(InputError, match="spectrogram"):
        read("x.wav", quiet, tensor((1, 4), "int8", 0.1, -128))
    (levels,) = read("x.wav", wav(RAMP), tensor((1, 4), "int16", 1.0, 0)).arrays
    assert levels.tolist() == [[-32768, -16384, 0, 8192]]


@pytest.mark.parametrize(
    ("rate", "frames", "window", "advice"),
    [
        (16000, 99, 15600, None),
        (16000, 99, None, None),
        (44100, 99, 44032, None),
        (48000, 99, 144000, None),
        (22050, 512, 512, None),
        (44100, 99, 15600, 16000),
        (48000, 99, None, 16000),
        (8000, 99, 16000, 16000),
        (16000, 99, 8000, 8000),
    ],
)
def test_an_unlikely_rate_is_refused_where_the_model_states_none(rate, frames, window, advice):
    data = wav(np.zeros(frames), rate=rate)
    if advice:
        with pytest.raises(InputError, match=f"--sample-rate {advice} is the likeliest"):
            next(steps(data, window, takes_any_rate=False))
    (sample,) = steps(data, window, takes_any_rate=False, sample_rate=advice and rate)
    assert sample.preprocessing[0].sample_rate == rate


def test_a_flac_that_states_no_length():
    data = bytearray(encoded(RAMP, 8000, "FLAC"))
    data[21] &= 0xF0
    data[22:26] = bytes(4)
    (sample,) = steps(bytes(data), None, "x.flac")
    assert sample.arrays[0].tolist() == [RAMP.tolist()]


@pytest.mark.parametrize(("length", "hop"), [(30_000, 30_000), (70_000, 9_000), (100, 69_000)])
def test_windows_cover_the_sound_across_blocks(length, hop):
    sound = np.random.default_rng(0).integers(-99, 99, 150_000) / 128
    samples = list(steps(wav(sound, rate=1000), length, hop=hop / 1000))
    assert samples[-1].step.last
    padded = np.pad(sound, (0, length))
    for n, sample in enumerate(samples):
        assert sample.step.start == n * hop / 1000
        assert np.array_equal(sample.arrays[0][0], padded[n * hop :][:length])
        assert sample.step.last == (n * hop + max(length, hop) >= len(sound))


def test_a_short_sound_is_padded_and_a_free_length_takes_a_window():
    (sample,) = steps(wav(RAMP), 6)
    assert sample.arrays[0].tolist() == [[*RAMP, 0, 0]]
    assert "padded with silence" in sample.notes[1]
    halves = [sample.arrays[0][0] for sample in steps(wav(RAMP, rate=4), None, window=0.5)]
    assert np.array_equal(halves, RAMP.reshape(2, 2))


def test_resampling_keeps_a_tone_and_says_so(monkeypatch):
    pytest.importorskip("soxr")
    data = wav(tone(44100, 2), rate=44100)
    (sample,) = steps(data, 32000, sample_rate=16000)
    np.testing.assert_allclose(sample.arrays[0][0, 99:-99], tone(16000, 2)[99:-99], atol=1e-3)
    assert "44100 Hz, resampled to 16000 Hz" in sample.notes[0]
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(UnsupportedError, match="pip install soxr"):
        next(steps(data, 32000, sample_rate=16000))


def test_a_long_file_is_never_in_memory(tmp_path):
    soundfile.write(path := tmp_path / "x.wav", np.zeros(4_000_000, np.int16), 16000)
    tracemalloc.start()
    count = sum(1 for _ in steps(None, 16000, path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 250
    assert peak < path.stat().st_size / 4
