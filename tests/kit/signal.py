"""Models of the `Signal*` operators, and a front end made of them."""

import numpy as np

from qrt.format.schema import DTYPES
from tests.kit.builder import GraphBuilder, constant, one_operator, tensor

FLAG, BITS = tensor((), "bool"), tensor((), "int32")
SUBTRACTION = {
    "smoothing": 400,
    "one_minus_smoothing": 2**14 - 400,
    "alternate_smoothing": 1000,
    "alternate_one_minus_smoothing": 2**14 - 1000,
    "min_signal_remaining": 800,
    "smoothing_bits": 10,
    "spectral_subtraction_bits": 14,
    "clamping": False,
}


def samples(*shape):
    return tensor(shape, "int16")


def magnitudes(count):
    return tensor((count,), "uint32")


def words(values):
    return constant(np.asarray(values).astype(np.int16))


def stated(type):
    return {"T": list(DTYPES).index(type)}


def random_words(count, seed=0):
    return words(np.random.default_rng(seed).integers(-(2**15), 2**15, count))


def window(shape=(2, 24), size=24, shift=12):
    inputs = [samples(*shape), random_words(size)]
    return one_operator("SignalWindow", inputs, samples(*shape), shift=shift)


def auto_scale(length=24):
    return one_operator("SignalFftAutoScale", [samples(length)], [samples(length), BITS])


def rfft(type, length=24, shape=(2, 20)):
    x, spectrum = tensor(shape, type), tensor((*shape[:-1], length + 2), type)
    return one_operator("SignalRfft", [x], spectrum, fft_length=length, **stated(type))


def irfft(type, length=24, outer=(2,)):
    spectrum, x = tensor((*outer, length + 2), type), tensor((*outer, length), type)
    return one_operator("SignalIrfft", [spectrum], x, fft_length=length, **stated(type))


def energy(start=2, end=19, bins=21):
    bounds = {"start_index": start, "end_index": end}
    return one_operator("SignalEnergy", [samples(2 * bins)], magnitudes(bins), **bounds)


def filter_bank(starts=(0, 2, 3, 9), widths=(4, 0, 8, 12), bins=21):
    slopes = [random_words(sum(widths), seed) for seed in range(2)]
    bands = map(words, (starts, np.cumsum([0, *widths[:-1]]), widths))
    channels = len(starts) - 1
    inputs, sums = [magnitudes(bins), *slopes, *bands], tensor((channels,), "uint64")
    return one_operator("SignalFilterBank", inputs, sums, num_channels=channels)


def square_root(count=21):
    inputs = [tensor((count,), "uint64"), BITS]
    return one_operator("SignalFilterBankSquareRoot", inputs, magnitudes(count))


def subtraction(count=21, **options):
    x, options = magnitudes(count), {"num_channels": count} | SUBTRACTION | options
    return one_operator("SignalFilterBankSpectralSubtraction", [x], [x, x], **options)


def pcan(count=21, shift=6, entries=125):
    x = magnitudes(count)
    return one_operator("SignalPCAN", [x, x, random_words(entries)], x, snr_shift=shift)


def log(count=21, shift=3, scale=64):
    options = {"input_correction_bits": shift, "output_scale": scale}
    return one_operator("SignalFilterBankLog", [magnitudes(count)], samples(count), **options)


def delay(shape=(2, 8), length=11):
    return one_operator("SignalDelay", [samples(*shape)], samples(*shape), delay_length=length)


def framer(shape=(2, 8), size=11, step=4, prefill=False):
    frames = samples(*shape[:-1], shape[-1] // step, size)
    options = {"frame_size": size, "frame_step": step, "prefill": prefill}
    return one_operator("SignalFramer", [samples(*shape)], [frames, FLAG], **options)


def stacker(left=2, right=1, step=2, channels=5):
    context = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": step}
    outputs = [samples((left + 1 + right) * channels), FLAG]
    return one_operator(
        "SignalStacker", [samples(channels)], outputs, num_channels=channels, **context
    )


def overlap_add(type, shape=(2, 3, 11), step=4):
    frames, signal = tensor(shape, type), tensor((*shape[:-2], shape[-2] * step), type)
    return one_operator("SignalOverlapAdd", [frames], signal, frame_step=step, **stated(type))


def signal_examples(type):
    return {
        "SignalDelay": delay,
        "SignalEnergy": energy,
        "SignalFftAutoScale": auto_scale,
        "SignalFilterBank": filter_bank,
        "SignalFilterBankLog": log,
        "SignalFilterBankSpectralSubtraction": subtraction,
        "SignalFilterBankSquareRoot": square_root,
        "SignalFramer": framer,
        "SignalIrfft": lambda: irfft(type),
        "SignalOverlapAdd": lambda: overlap_add(type),
        "SignalPCAN": pcan,
        "SignalRfft": lambda: rfft(type),
        "SignalStacker": stacker,
        "SignalWindow": window,
    }


RATE, CHANNELS, FEATURE_SCALE = 16000, 8, 0.1


def front_end(type="int8", length=480, step=None):
    """A frame to a feature for each 500 Hz from 500 Hz up: real values, or bytes with no scale.

    With `step`, it takes that many new samples, and cuts its frames itself.
    """
    graph, bins, width = GraphBuilder(), 257, 16
    add, channels = graph.operator, magnitudes(CHANNELS)
    x, flags = graph.input(samples(1, step or length)), []
    if step:
        options = {"frame_size": length, "frame_step": step, "prefill": False}
        x, *flags = add("SignalFramer", [x], [samples(1, 1, length), FLAG], **options)
    x = add("RESHAPE", [x, constant([length])], samples(length))
    x = add("SignalWindow", [x, words(np.hanning(length) * 2**12)], samples(length), shift=12)
    x, bits = add("SignalFftAutoScale", [x], [samples(length), BITS])
    x = add("SignalRfft", [x], samples(2 * bins), fft_length=512, **stated("int16"))
    x = add("SignalEnergy", [x], magnitudes(bins), start_index=0, end_index=bins)
    rising, bands = np.arange(width) * 2**12 // width, np.arange(CHANNELS + 1)
    tables = map(words, (2**12 - rising, rising, bands * width, bands * 0, bands * 0 + width))
    x = add("SignalFilterBank", [x, *tables], tensor((CHANNELS,), "uint64"), num_channels=CHANNELS)
    x = add("SignalFilterBankSquareRoot", [x, bits], channels)
    options = SUBTRACTION | {"num_channels": CHANNELS}
    x, _ = add("SignalFilterBankSpectralSubtraction", [x], [channels] * 2, **options)
    x = add("SignalFilterBankLog", [x], samples(CHANNELS), input_correction_bits=0, output_scale=12)
    if type == "float32":
        real = tensor((CHANNELS,))
        x = add("MUL", [add("CAST", [x], real), constant(FEATURE_SCALE)], real)
    else:
        wide = tensor((CHANNELS,), "int32")
        x = add("ADD", [add("CAST", [x], wide), constant(-128)], wide)
        x = add("CAST", [x], tensor((CHANNELS,), type))
    return graph.model(x, *flags)


def tone(channel, rate=RATE, seed=0):
    """A second of it, which is loudest in that feature of `front_end`."""
    phases = 2 * np.pi * 500 * (channel + 1) * np.arange(rate) / rate
    return 0.3 * np.sin(phases) + np.random.default_rng(seed).normal(0, 0.001, rate)


def keyword_spotter():
    """It takes a second of `front_end`'s floats, flat. Its classes are their channels."""
    graph, scores = GraphBuilder(), tensor((1, CHANNELS))
    shape, window = (1, 49, CHANNELS, 1), {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    x = graph.operator("RESHAPE", [tensor((1, 49 * CHANNELS)), constant(shape)], tensor(shape))
    centre = np.pad(np.ones((1, 1, 1, 1), np.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = graph.operator("CONV_2D", [x, constant(centre), constant([0.0])], tensor(shape), **window)
    x = graph.operator("MEAN", [x, constant([1, 3])], scores, keep_dims=False)
    dense = constant(np.eye(CHANNELS, dtype=np.float32)), constant([0.0] * CHANNELS)
    x = graph.operator("FULLY_CONNECTED", [x, *dense], scores)
    return graph.model(graph.operator("SOFTMAX", [x], scores, beta=1.0))
