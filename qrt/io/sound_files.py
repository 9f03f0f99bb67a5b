"""Sound files to blocks of samples: all that a file holds, or an error.

libsndfile stops at the length that a file states, and says nothing if that is wrong.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from qrt.errors import InputError, UnsupportedError
from qrt.io import mp3
from qrt.io.files import File
from qrt.writing import temporary_file

BLOCK_FRAMES = 1 << 16

# By a file's first bytes: the order of a size's bytes, and the chunk that has the sound.
_CHUNKED: dict[bytes, tuple[Literal["little", "big"], bytes]] = {
    b"RIFF": ("little", b"data"),
    b"RIFX": ("big", b"data"),
    b"FORM": ("big", b"SSND"),
}
_FIRST_CHUNK, _CHUNK_HEADER_BYTES = 12, 8
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_UNKNOWN_SIZE = 0x7F000000  # and above: what programs write to a pipe, where they cannot go back
_MISCOUNTED_BYTES = 64  # some programs count the header in with the sound, or leave a byte out
_TAG_STARTS = (b"TAG", b"ID3", b"APETAGEX", b"LIST", b"id3 ")  # which may be cut off
_MOST_UNREAD_BYTES = 1 << 12  # for the tags of the other formats
# How a file of each format starts. In a FLAC, that is the block that describes the stream.
_STARTS = {
    "FLAC": re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    "OGG": re.compile(rb"OggS\x00\x02\x00{8}"),
}
_SEARCHED_BYTES, _LONGEST_START = 1 << 20, 14
_HEADER_BYTES = 1 << 10  # of NIST, which has the longest
_NIST_FIELD = re.compile(rb"(\w+) -i (\d{1,18})")
_NO_SIZE = 1 << 62  # and above: a size of 8 bytes that was written to a pipe
_NO_LENGTH = (1 << 63) - 1  # libsndfile's count of frames for a file that states none
_JOINED = "it is several sounds, joined: give each as a file of its own"


@dataclass(frozen=True)
class Sound:
    rate: int
    channels: int
    frames: int | None  # as stated or estimated. None if it is live, as a microphone's is.
    blocks: Iterator[np.ndarray]  # float32[frames, channels], from -1 to 1


@contextlib.contextmanager
def open_sound(file: File) -> Iterator[Sound]:
    with contextlib.ExitStack() as stack:
        # The decoder shares its stream's position, so the checks read another.
        stream, checked = stack.enter_context(file.open()), stack.enter_context(file.open())
        path = file.path if file.content is None else None
        decoder = stack.enter_context(_decoder(stream, path))
        if decoder.format in _STARTS:
            _require_one_start(checked, _STARTS[decoder.format])
        checked.seek(0)
        if chunked := _CHUNKED.get(checked.read(4)):
            _require_right_size(checked, *chunked, decoder.frames / decoder.samplerate)
        elif stated := _stated_size(checked):
            _require_size(checked, stated, decoder.frames / decoder.samplerate)
        if decoder.format == "MP3" and not mp3.has_right_length(checked, decoder.frames):
            stream = stack.enter_context(temporary_file())
            mp3.copy_with_length(checked, stream)
            decoder = stack.enter_context(_decoder(stream))
        is_checked = chunked or decoder.format in ("MP3", "OGG")
        blocks = _blocks(decoder) if is_checked else _blocks_as_stated(decoder, stream)
        yield Sound(decoder.samplerate, decoder.channels, decoder.frames, blocks)


@contextlib.contextmanager
def _decoder(stream: BinaryIO, path: Path | None = None) -> Iterator[Any]:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"sound needs soundfile, with libsndfile: {error}") from error

    class Sequential(soundfile.SoundFile):
        """soundfile seeks after each read if it may. That fails in a FLAC with no stated length,
        and restarts an MP3's decoder."""

        def seekable(self) -> bool:
            return False

    def opened() -> Sequential:
        # With a descriptor, libsndfile does not call back into Python, where Ctrl-C would be lost.
        # On Windows its C runtime may not share Python's descriptors.
        by_descriptor = not isinstance(stream, io.BytesIO) and os.name != "nt"
        try:
            return Sequential(os.dup(stream.fileno()) if by_descriptor else stream)
        except soundfile.LibsndfileError:
            if path is None:
                raise
        # An MP3 that starts with padding, or within a frame, is known only by its name.
        return Sequential(str(path) if os.name == "nt" else os.fsencode(path))

    try:
        with opened() as decoder:
            yield decoder
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is not a sound that can be read: {error.error_string}") from error


def _blocks(decoder: Any) -> Iterator[np.ndarray]:
    left = decoder.frames
    while len(block := decoder.read(min(BLOCK_FRAMES, left), dtype="float32", always_2d=True)):
        left -= len(block)
        yield block


def _blocks_as_stated(decoder: Any, stream: BinaryIO) -> Iterator[np.ndarray]:
    """For the formats in which only reading shows a wrong length."""
    frames = 0
    for block in _blocks(decoder):
        frames += len(block)
        yield block
    seconds, position = frames / decoder.samplerate, stream.tell()
    if frames < decoder.frames < _NO_LENGTH:
        raise mp3.cut_off(seconds, decoder.frames / decoder.samplerate)
    if (unread := stream.seek(0, os.SEEK_END) - position) > _MOST_UNREAD_BYTES:
        raise _longer_than_stated(seconds, unread)


def _require_one_start(stream: BinaryIO, start: re.Pattern[bytes]) -> None:
    offsets: set[int] = set()
    for offset in range(0, stream.seek(0, os.SEEK_END), _SEARCHED_BYTES):
        stream.seek(offset)
        searched = stream.read(_SEARCHED_BYTES + _LONGEST_START)
        offsets |= {offset + found.start() for found in start.finditer(searched)}
        if len(offsets) > 1:
            raise InputError(_JOINED)


def _require_right_size(
    stream: BinaryIO, order: Literal["little", "big"], sound_chunk: bytes, seconds: float
) -> None:
    """In a WAV or an AIFF, the sound's chunk is whole, and only other chunks or a tag follow it."""
    end, offset, sound_end = stream.seek(0, os.SEEK_END), _FIRST_CHUNK, None
    while offset + _CHUNK_HEADER_BYTES <= end:
        stream.seek(offset)
        header = stream.read(_CHUNK_HEADER_BYTES)
        name, size = header[:4], int.from_bytes(header[4:], order)
        held = end - offset - _CHUNK_HEADER_BYTES
        if name in _CHUNKED:
            raise InputError(_JOINED)
        if name == sound_chunk and sound_end is None:
            if 0 < held < size - _MISCOUNTED_BYTES and size < _UNKNOWN_SIZE:
                raise mp3.cut_off(seconds, seconds * size / held)
            sound_end = offset + _CHUNK_HEADER_BYTES + size
        elif not _CHUNK_NAME.fullmatch(name) or size > held + _MISCOUNTED_BYTES:
            if sound_end is None or header.startswith(_TAG_STARTS) or _is_padding(stream, offset):
                return
            raise _longer_than_stated(seconds, end - sound_end)
        offset += _CHUNK_HEADER_BYTES + size
        stream.seek(offset)
        offset += size % 2 and stream.read(1) == b"\0"  # the pad byte, which some leave out


def _stated_size(stream: BinaryIO) -> int | None:
    """Of the whole file, if it is an AU, a W64, an RF64 or a NIST that states one."""
    stream.seek(0)
    header = stream.read(_HEADER_BYTES)
    match header[:4]:
        case b".snd" | b"dns." as mark:
            start, size = struct.unpack_from(">II" if mark == b".snd" else "<II", header, 4)
            return start + size if 0 < size < _UNKNOWN_SIZE else None
        case b"riff" | b"RF64" as mark:
            (size,) = struct.unpack_from("<Q", header, 16 if mark == b"riff" else 20)
            return size if size < _NO_SIZE else None
        case b"NIST":
            fields = dict(_NIST_FIELD.findall(header))
            factors = b"sample_count", b"channel_count", b"sample_n_bytes"
            size = math.prod(int(fields.get(name, 0)) for name in factors)
            return _HEADER_BYTES + size if size else None
    return None


def _require_size(stream: BinaryIO, stated: int, seconds: float) -> None:
    held = stream.seek(0, os.SEEK_END)
    if held < stated - _MISCOUNTED_BYTES:
        raise mp3.cut_off(seconds, seconds * stated / held)
    if held > stated + _MOST_UNREAD_BYTES:
        raise InputError(
            f"{held - stated:,} bytes follow the end that it states: "
            "if it is several sounds, joined, give each as a file of its own, or else save it again"
        )


def _is_padding(stream: BinaryIO, offset: int) -> bool:
    stream.seek(offset)
    rest = stream.read(_MOST_UNREAD_BYTES + 1)
    return len(rest) <= _MOST_UNREAD_BYTES and not any(rest)


def _longer_than_stated(seconds: float, unread: int) -> InputError:
    return InputError(
        f"it states a length of {seconds:.4g} s, but {unread:,} bytes follow that. Save it again: "
        "for a WAV, `ffmpeg -ignore_length 1 -i FILE whole.wav` does so"
    )
