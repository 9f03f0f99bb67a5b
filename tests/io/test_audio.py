import io
import wave

import numpy as np
import pytest

from qrt import InputError
from tests.kit import tensor

pytest.importorskip("soundfile")

RAMP = np.array([-1, -0.5, 0, 0.25])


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
        (wav(RAMP, rate=44100), (1, 4), "44100 Hz, but the model takes 16000 Hz"),
        (wav(RAMP), (1, 8000), r"4 samples \(0.000 s\), but the model takes 8000 \(0.500 s\)"),
        (wav(RAMP), (1, 49, 10, 1), "spectrogram"),
        (b"RIFF", (1, 4), "not a sound"),
    ],
    ids=range(4),
)
def test_what_is_wrong_is_named(read, data, shape, message):
    with pytest.raises(InputError, match=message):
        read("x.wav", data, tensor(shape), sample_rate=16000)
