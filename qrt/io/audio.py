"""Sound files to the waveforms that a model takes, a block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from qrt.errors import InputError, OptionError, UnsupportedError
from qrt.format.metadata import Preprocessing
from qrt.graph import Tensor, is_quantized
from qrt.graph.batches import without_batch_axis
from qrt.io.samples import Port, Sample, TimeStep
from qrt.io.sound_files import BLOCK_FRAMES, Sound
from qrt.limits import limits

_COMPRESSED_SUFFIXES = (".flac", ".mp3", ".ogg", ".oga", ".opus")
SUFFIXES = (".wav", ".w64", *_COMPRESSED_SUFFIXES, ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph")

SPEECH_RATES = (8000, 16000)  # which nearly all small models take
_SPARE_SECONDS = 0.01  # by which a window of whole frames may miss whole seconds
_LONG_SECONDS = 60
_COARSEST_SCALE = 1 / 32  # four times that of a waveform in 8 bits
_FREE = -1
_INT16_RANGE = 1 << 15
_FEATURES_ADVICE = (
    "if it takes features, such as a spectrogram, name the model that makes them as "
    "--front-end MODEL, or give them as .npy"
)


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def windows(
    sound: Sound, port: Port, position: int, sample: Sample
) -> Iterator[tuple[np.ndarray, TimeStep]]:
    """The waveform of each run. What was done to the sound is noted in `sample`."""
    length, is_mono = _waveform_shape(port.tensor, sound.channels)
    _require_fine_steps(port.tensor)
    if port.is_flat_picture and not port.sample_rate and length < min(SPEECH_RATES):
        raise InputError(
            f"the model reads its {port.tensor} as a picture, and so is unlikely to take samples: "
            f"{_FEATURES_ADVICE}. If it does take a waveform, give its --sample-rate"
        )
    if not port.sample_rate and not port.takes_any_rate:
        if port.damage:
            raise OptionError(f"{port.damage}. It may state a rate: give that as --sample-rate")
        _require_likely_rate(sound, length)
    rate = port.sample_rate or sound.rate
    sample.preprocessing[position] = Preprocessing(sample_rate=rate, window=port.window)
    blocks = waveform(sound, port, sample, is_mono)
    length, hop = _length_and_hop(length, rate, port)
    if hop != length and port.has_state:
        raise OptionError(
            f"the model has state, so it must hear each of its windows of {length / rate:g} s "
            "once: drop --hop. If it was trained on frames that overlap, give those as .npy"
        )
    if length == _FREE:
        samples = whole(blocks)
        if len(samples) > _LONG_SECONDS * rate:
            sample.assume("the whole sound is one run: --window gives a line for each part")
        blocks, length, hop = iter([samples]), len(samples), len(samples)
    is_live = sound.frames is None
    for number, (window, is_last) in enumerate(slide(blocks, length, hop, is_live)):
        if number == 0:
            note_length(sample, len(window), length, None if is_last else hop, rate)
        start = number * hop
        step = TimeStep(number, is_last, start / rate, (start + len(window)) / rate)
        silence = np.zeros((length - len(window), *window.shape[1:]), np.float32)
        yield levels(np.concatenate([window, silence]), port.tensor), step


def waveform(sound: Sound, port: Port, sample: Sample, is_mono: bool) -> Iterator[np.ndarray]:
    """In blocks, at the port's rate if it has one."""
    sample.assume(_treatment(sound, port, is_mono))
    blocks = (block.mean(axis=1) for block in sound.blocks) if is_mono else sound.blocks
    if port.sample_rate is None or port.sample_rate == sound.rate:
        return blocks
    return _resampled(blocks, sound.rate, port.sample_rate, 1 if is_mono else sound.channels)


def _resampled(
    blocks: Iterable[np.ndarray], given: int, wanted: int, channels: int
) -> Iterator[np.ndarray]:
    try:
        import soxr
    except ImportError:
        raise UnsupportedError(
            f"its sample rate is {given} Hz, but the model takes {wanted} Hz: "
            "resample it, or let qrt do so with `pip install soxr`"
        ) from None
    limits.check("tensor_bytes", 4 * channels * BLOCK_FRAMES * wanted // given, "the sound")
    resampler = soxr.ResampleStream(given, wanted, channels)
    block = None
    for block in blocks:
        yield resampler.resample_chunk(block)
    if block is not None:
        yield resampler.resample_chunk(block[:0], last=True)


def _waveform_shape(tensor: Tensor, channels: int) -> tuple[int, bool]:
    """The number of frames that the tensor holds, and whether they are mono."""
    match [size for size in without_batch_axis(tensor) if size != 1]:
        case [length] if length:
            return length, True
        case [length, width] if length and width == channels:
            return length, False
    raise InputError(
        f"the model takes {tensor}, which is no waveform of {channels} channels: {_FEATURES_ADVICE}"
    )


def takes_pcm(tensor: Tensor) -> bool:
    """Whether its values are a sound file's 16-bit levels."""
    quantization = tensor.quantization
    return tensor.dtype == np.int16 and (not quantization or quantization.scale > _COARSEST_SCALE)


def _require_fine_steps(tensor: Tensor) -> None:
    """Flattened spectrograms have a waveform's shape, but a much wider range."""
    scale = tensor.quantization.scales.max() if tensor.quantization else 0
    if is_quantized(tensor) and scale > _COARSEST_SCALE and not takes_pcm(tensor):
        raise InputError(
            f"input {tensor.name!r} is quantized in steps of {scale:.3g}, too coarse for a "
            f"waveform from -1 to 1: {_FEATURES_ADVICE}"
        )


def _require_likely_rate(sound: Sound, length: int) -> None:
    """For a model that states no rate. Recorders choose theirs with no model in mind."""
    if sound.frames == length:  # It fills the window.
        return
    seconds = length / sound.rate
    is_whole_seconds = seconds > 0.5 and abs(seconds - round(seconds)) < _SPARE_SECONDS
    is_second_at_other_rate = length != sound.rate and length in SPEECH_RATES
    if is_second_at_other_rate or not (sound.rate in SPEECH_RATES or is_whole_seconds):
        usual = length if is_second_at_other_rate else max(SPEECH_RATES)
        raise InputError(
            f"it is at {sound.rate} Hz, and the model does not say which rate it takes. Give the "
            f"one that it was trained at: --sample-rate {usual} is the likeliest, and "
            f"--sample-rate {sound.rate} keeps the sound as it is"
        )


def _length_and_hop(length: int, rate: int, port: Port) -> tuple[int, int]:
    if port.window is not None:
        asked = max(1, round(port.window * rate))
        if length not in (_FREE, asked):
            raise OptionError(f"the model fixes its window at {length / rate:g} s: drop --window")
        length = asked
    if port.hop is not None and length == _FREE:
        raise OptionError("the model takes a sound of any length, so --hop needs --window")
    limits.check("tensor_bytes", 4 * length, "a window")
    return length, length if port.hop is None else max(1, round(port.hop * rate))


def whole(blocks: Iterable[np.ndarray]) -> np.ndarray:
    kept, size = [], 0
    for block in blocks:
        size += block.nbytes
        limits.check("tensor_bytes", size, "the sound, without --window,")
        kept.append(block)
    return np.concatenate(kept) if kept else np.zeros(0, np.float32)


def slide(
    blocks: Iterable[np.ndarray], length: int, hop: int, is_live: bool, spare: int = 0
) -> Iterator[tuple[np.ndarray, bool | None]]:
    """Each window, and whether it is the last: the one that reaches the end, and may be short.

    A live sound's window comes as soon as it is full, when that is not yet known.
    The `spare` items after a window are not worth another.
    """
    reach = max(length + spare, hop)  # a window has a successor if the sound goes on past this
    pending, came_early = None, False
    for block in filter(len, blocks):
        pending = block if pending is None else np.concatenate([pending, block])
        while len(pending) > reach:
            if not came_early:
                yield pending[:length], False
            pending, came_early = pending[hop:], False
        if is_live and len(pending) >= length and not came_early:
            yield pending[:length], None
            came_early = True
    if pending is None:
        raise InputError("there is no sound in it")
    if not came_early:
        yield pending[:length], True


def _treatment(sound: Sound, port: Port, is_mono: bool) -> str:
    note = f"sound at {sound.rate} Hz"
    if port.sample_rate not in (None, sound.rate):
        note += f", resampled to {port.sample_rate} Hz by soxr"
    if is_mono and sound.channels > 1:
        note += ", mixed down to mono"
    if not port.sample_rate:
        note += "; the model states no sample rate, so it takes the sound's (see --sample-rate)"
    return note


def note_length(sample: Sample, first: int, length: int, hop: int | None, rate: int) -> None:
    window = f"{length} samples ({length / rate:g} s)"
    if hop is not None:
        sample.assume(f"a window of {window} every {hop / rate:g} s, the last padded with silence")
    elif first < length:
        sample.assume(f"a short sound is padded with silence to {window}")


def levels(samples: np.ndarray, tensor: Tensor) -> np.ndarray:
    if takes_pcm(tensor):
        return np.rint(samples * _INT16_RANGE).clip(-_INT16_RANGE, _INT16_RANGE - 1)
    return samples
