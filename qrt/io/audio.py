"""Sound files to the waveforms that a model takes, a block at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from qrt.errors import InputError, UnsupportedError
from qrt.format.metadata import Preprocessing
from qrt.graph import Tensor, is_quantized
from qrt.io.files import File
from qrt.io.samples import Port, Sample, Step
from qrt.limits import limits

_COMPRESSED_SUFFIXES = (".flac", ".mp3", ".ogg", ".oga", ".opus")
SUFFIXES = (".wav", ".w64", *_COMPRESSED_SUFFIXES, ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph")
FOREIGN_SUFFIXES = (".m4a", ".aac", ".mp4", ".mov", ".webm", ".wma", ".amr", ".3gp")

_BLOCK_FRAMES = 1 << 16
_LONG_SECONDS = 60
# What may follow the sound in a file: a short tag after a stream, or else an editor's chunks.
_MOST_TAG_BYTES, _MOST_CHUNK_BYTES = 1 << 9, 1 << 16
_COARSEST_SCALE = 1 / 32  # four times that of a waveform in 8 bits
_FREE = -1
_INT16_RANGE = 1 << 15


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def windows(
    file: File, port: Port, position: int, sample: Sample
) -> Iterator[tuple[np.ndarray, Step]]:
    """The waveform of each run. What was done to the sound is noted in `sample`."""
    with file.open() as stream, _opened(file, stream) as sound:
        length, is_mono = _waveform_shape(port.tensor, sound.channels)
        rate = port.sample_rate or sound.samplerate
        sample.preprocessing[position] = Preprocessing(sample_rate=rate, window=port.window)
        blocks = _blocks(sound, stream, sample.warnings)
        if is_mono:
            blocks = (block.mean(axis=1) for block in blocks)
        if rate != sound.samplerate:
            blocks = _resampled(blocks, sound.samplerate, rate, 1 if is_mono else sound.channels)
        sample.assume(_treatment(sound, port, is_mono))
        _check_resolution(port.tensor, sample.warnings)
        length, hop = _length_and_hop(length, rate, port)
        if length == _FREE:
            whole = _whole(blocks)
            if len(whole) > _LONG_SECONDS * rate:
                sample.assume("the whole sound is one run: --window gives a line for each part")
            blocks, length, hop = iter([whole]), len(whole), len(whole)
        for number, (window, is_last) in enumerate(_slide(blocks, length, hop)):
            if number == 0:
                _note_length(sample, len(window), length, None if is_last else hop, rate)
            start = number * hop
            step = Step(number, is_last, start / rate, (start + len(window)) / rate)
            silence = np.zeros((length - len(window), *window.shape[1:]), np.float32)
            yield _levels(np.concatenate([window, silence]), port.tensor), step


@contextlib.contextmanager
def _opened(file: File, stream: BinaryIO) -> Iterator[Any]:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"sound needs soundfile, with libsndfile: {error}") from error

    class Sequential(soundfile.SoundFile):
        """soundfile seeks after each read if it may. That fails in a FLAC with no stated length,
        and restarts an MP3's decoder."""

        def seekable(self) -> bool:
            return False

    def open_sound() -> Sequential:
        # With a descriptor, libsndfile does not call back into Python, where Ctrl-C would be lost.
        # On Windows its C runtime may not share Python's descriptors.
        by_descriptor = file.content is None and os.name != "nt"
        try:
            return Sequential(os.dup(stream.fileno()) if by_descriptor else stream)
        except soundfile.LibsndfileError:
            if file.content is not None:
                raise
        # An MP3 that starts with padding, or within a frame, is known only by its name.
        stream.seek(0, os.SEEK_END)  # how far that is read cannot be seen
        return Sequential(str(file.path) if os.name == "nt" else os.fsencode(file.path))

    try:
        with open_sound() as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is not a sound that can be read: {error.error_string}") from error


def _blocks(sound: Any, stream: BinaryIO, warnings: list[str]) -> Iterator[np.ndarray]:
    """float32[frames, channels], from -1 to 1."""
    # libsndfile stops at the length that the file states, or that it estimates for an MP3.
    frames = 0
    while True:
        count = min(_BLOCK_FRAMES, sound.frames - frames)
        if not len(block := sound.read(count, dtype="float32", always_2d=True)):
            break
        frames += len(block)
        yield block
    position = stream.tell()
    unread = stream.seek(0, os.SEEK_END) - position
    if unread > (_MOST_TAG_BYTES if sound.format in ("MP3", "OGG") else _MOST_CHUNK_BYTES):
        warnings.append(
            f"the sound ends at {frames / sound.samplerate:g} s, but {unread:,} bytes follow. "
            "If it is longer, as joined or streamed files are, use `ffmpeg -i FILE whole.wav`"
        )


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
    limits.check("tensor_bytes", 4 * channels * _BLOCK_FRAMES * wanted // given, "the sound")
    resampler = soxr.ResampleStream(given, wanted, channels)
    block = None
    for block in blocks:
        yield resampler.resample_chunk(block)
    if block is not None:
        yield resampler.resample_chunk(block[:0], last=True)


def _waveform_shape(tensor: Tensor, channels: int) -> tuple[int, bool]:
    """The number of frames that the tensor holds, and whether they are mono."""
    signature = tensor.shape_signature or tensor.shape
    if len(signature) > 1 and tensor.shape[0] == 1:
        signature = signature[1:]
    match [size for size in signature if size != 1]:
        case [length] if length:
            return length, True
        case [length, width] if length and width == channels:
            return length, False
    raise InputError(
        f"the model takes {tensor}, which is no waveform of {channels} channels: "
        "if it takes features, such as a spectrogram, give them as .npy"
    )


def _check_resolution(tensor: Tensor, warnings: list[str]) -> None:
    """Flattened spectrograms have a waveform's shape, but a much wider range."""
    scale = tensor.quantization.scales.max() if tensor.quantization else 0
    if is_quantized(tensor) and scale > _COARSEST_SCALE:
        warnings.append(
            f"input {tensor.name!r} is quantized in steps of {scale:.3g}, too coarse for a "
            "waveform from -1 to 1: if it takes features, such as a spectrogram, give them as .npy"
        )


def _length_and_hop(length: int, rate: int, port: Port) -> tuple[int, int]:
    if port.window is not None:
        asked = max(1, round(port.window * rate))
        if length not in (_FREE, asked):
            raise InputError(f"the model fixes its window at {length / rate:g} s: drop --window")
        length = asked
    if port.hop is not None and length == _FREE:
        raise InputError("the model takes a sound of any length, so --hop needs --window")
    limits.check("tensor_bytes", 4 * length, "a window")
    return length, length if port.hop is None else max(1, round(port.hop * rate))


def _whole(blocks: Iterable[np.ndarray]) -> np.ndarray:
    kept, size = [], 0
    for block in blocks:
        size += block.nbytes
        limits.check("tensor_bytes", size, "the sound, without --window,")
        kept.append(block)
    return np.concatenate(kept) if kept else np.zeros(0, np.float32)


def _slide(
    blocks: Iterable[np.ndarray], length: int, hop: int
) -> Iterator[tuple[np.ndarray, bool]]:
    """Each window, and whether it is the last: the one that reaches the end, and may be short."""
    reach = max(length, hop)  # a window has a successor if the sound goes on past this
    pending = None
    for block in filter(len, blocks):
        pending = block if pending is None else np.concatenate([pending, block])
        while len(pending) > reach:
            yield pending[:length], False
            pending = pending[hop:]
    if pending is None:
        raise InputError(
            "there is no sound in it. If its recording was cut off before the length was written, "
            "repair it with `ffmpeg -i FILE repaired.wav`"
        )
    yield pending[:length], True


def _treatment(sound: Any, port: Port, is_mono: bool) -> str:
    note = f"sound at {sound.samplerate} Hz"
    if port.sample_rate not in (None, sound.samplerate):
        note += f", resampled to {port.sample_rate} Hz by soxr"
    if is_mono and sound.channels > 1:
        note += ", mixed down to mono"
    if not port.sample_rate:
        note += "; the model states no sample rate, so this one is unchecked (see --sample-rate)"
    return note


def _note_length(sample: Sample, first: int, length: int, hop: int | None, rate: int) -> None:
    window = f"{length} samples ({length / rate:g} s)"
    if hop is not None:
        sample.assume(f"a window of {window} every {hop / rate:g} s, the last padded with silence")
    elif first < length:
        sample.assume(f"a short sound is padded with silence to {window}")


def _levels(waveform: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.dtype == np.int16 and not is_quantized(tensor):
        return np.rint(waveform * _INT16_RANGE).clip(-_INT16_RANGE, _INT16_RANGE - 1)
    return waveform
