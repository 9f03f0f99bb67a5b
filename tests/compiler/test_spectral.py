"""Fourier transforms and audio features."""

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native
from tests.kit import GraphBuilder, constant, one_operator, tensor

pytestmark = pytest.mark.usefixtures("vector_width")


def transforms(*cases):
    graph = GraphBuilder()
    outputs = [
        graph.operator("RFFT2D", [tensor(shape), constant(lengths)], tensor((), "complex64"))
        for shape, lengths in cases
    ]
    return graph.model(*outputs)


def test_rows_of_every_radix_and_tile_edge():
    cases = [(1, 2), (3, 4), (9, 8), (4, 16), (17, 32), (1, 512)]
    model = transforms(*(((rows, 1, length), [1, length]) for rows, length in cases))
    assert_native(model, tolerance=2e-7)


def test_images_are_cut_or_padded():
    model = transforms(((2, 5, 20), [8, 16]), ((9, 7), [2, 8]), ((3, 16), [1, 64]))
    assert_native(model, tolerance=5e-7)


def test_quiet_bins_survive_beside_a_loud_tone():
    tone = np.sin(np.arange(512) * (2 * np.pi * 37 / 512)).astype(np.float32).reshape(1, 512)
    (spectrum,) = qrt.Executor(transforms((tone.shape, [1, 512]))).run(tone)
    np.testing.assert_allclose(spectrum, np.fft.rfft(tone.astype(np.float64)), 1e-5, 1e-12)


@pytest.mark.parametrize(("channels", "window", "squared"), [(1, 100, True), (2, 64, False)])
def test_spectrogram_and_mfcc(channels, window, squared):
    graph = GraphBuilder()
    options = {"window_size": window, "stride": 40, "magnitude_squared": squared}
    power = graph.operator("AudioSpectrogram", [tensor((500, channels))], tensor(()), **options)
    cepstrum = graph.operator(
        "Mfcc",
        [power, constant([16000])],
        tensor(()),
        lower_frequency_limit=20,
        upper_frequency_limit=7000,
        filterbank_channel_count=12,
        dct_coefficient_count=7,
    )
    assert_native(graph.model(power, cepstrum))


@pytest.mark.parametrize("size", [1, 8, 128])
def test_hadamard_rotation(size):
    x = tensor((3, 256))
    assert_native(one_operator("aeq.hadamard_rotation", [x], [x], hadamard_size=size))
