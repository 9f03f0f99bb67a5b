"""Sound files to the waveform that a model takes."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np

from qrt.errors import InputError
from qrt.graph import Tensor
from qrt.limits import limits

SUFFIXES = (".wav", ".flac")


@dataclass(frozen=True, eq=False)
class Sound:
    samples: np.ndarray  # float32[frames, channels], from -1 to 1
    rate: int


def open_sound(data: bytes) -> Sound:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            limits.check("tensor_bytes", 4 * file.frames * file.channels, "the sound")
            return Sound(file.read(dtype="float32", always_2d=True), file.samplerate)
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is not a sound that can be read: {error.error_string}") from error


def waveform(sound: Sound, tensor: Tensor, rate: int | None) -> np.ndarray:
    """Nothing is resampled, cut or padded, since each can be done in many ways."""
    if rate and sound.rate != rate:
        raise InputError(
            f"its sample rate is {sound.rate} Hz, but the model takes {rate} Hz: resample it"
        )
    frames, channels = sound.samples.shape
    signature = tensor.shape_signature or tensor.shape
    if len(signature) > 1 and tensor.shape[0] == 1:
        signature = signature[1:]
    match [size for size in signature if size != 1]:
        case [length]:
            samples = sound.samples.mean(axis=1)
        case [length, width] if width == channels:
            samples = sound.samples
        case _:
            raise InputError(
                f"the model takes {tensor}, which is no waveform of {channels} channels: "
                "if it takes features, such as a spectrogram, give them as .npy"
            )
    if frames == 0 or length not in (-1, frames):
        wanted = "at least 1" if length == -1 else f"{length} ({length / sound.rate:.3f} s)"
        raise InputError(
            f"its length is {frames} samples ({frames / sound.rate:.3f} s), "
            f"but the model takes {wanted}: cut or pad it"
        )
    return samples
