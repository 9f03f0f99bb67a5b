import numpy as np
import pytest

from tests.backend_cpu.movement import check, i32, refuses
from tests.kit import litert_only, random_array, tensor

MFCC = {"lower_frequency_limit": 20, "filterbank_channel_count": 40, "dct_coefficient_count": 13}
POWER = random_array((2, 3, 257)) ** 2


@pytest.mark.parametrize("lengths", [[4, 8], [1, 16], [8, 2]])
def test_rfft2d_cuts_and_pads(lengths):
    check("RFFT2D", tensor((2, 5, 7)), lengths, out="complex64", reference=False)


@litert_only  # 2.14 runs one channel on into the next
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(16, 5), (25, 30), (200, 1)])
def test_audio_spectrogram(size, stride, squared):
    options = {"window_size": size, "stride": stride, "magnitude_squared": squared}
    check("AudioSpectrogram", tensor((100, 2)), **options)


@pytest.mark.parametrize(("rate", "highest"), [(16000, 4000), (8000, 4000), (44100, 1000)])
def test_mfcc(rate, highest):
    check("Mfcc", POWER, i32(rate), upper_frequency_limit=highest, **MFCC)


@litert_only
@pytest.mark.parametrize("size", [1, 8, 128])
def test_hadamard_rotation(size):
    x, signs = tensor((2, 3, 256)), [1] * size
    check(
        "aeq.hadamard_rotation",
        x,
        out=x,
        hadamard_size=size,
        random_binary_vector=signs,
        reference=False,
    )


def test_refusals():
    refuses("0 by 4", "RFFT2D", tensor((2, 2)), [0, 4], out="complex64")
    refuses("stride", "AudioSpectrogram", tensor((9, 1)), window_size=4, stride="two")
    refuses("does not reach", "Mfcc", POWER, np.int32([4000]), upper_frequency_limit=4000, **MFCC)
    refuses("power of two", "aeq.hadamard_rotation", tensor((2, 6)), hadamard_size=3)
