"""The frames of an MP3, counted. Decoders go by its first frame, or by an estimate from that."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from qrt.errors import InputError

_MPEG1, _LAYER3, _MONO = 3, 1, 3
_SAMPLE_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KBITS_MPEG1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KBITS_MPEG2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_HEADER_BYTES, _ID3_HEADER_BYTES = 4, 10
_START_BYTES = 48  # of a frame, which reach past the count in a Xing tag
_SEARCHED_BYTES = 1 << 12
_RUN_AFTER_JUNK = 3  # frames in a row, which a tag's picture does not hold by chance
_HAS_FRAME_COUNT = 1  # a flag of the Xing tag


@dataclass(frozen=True)
class Frame:
    """Of layer III."""

    start: bytes  # its first bytes
    size: int
    samples: int
    rate: int
    channels: int

    @classmethod
    def parse(cls, start: bytes) -> Frame | None:
        if len(start) < _HEADER_BYTES or start[0] != 0xFF or start[1] < 0xE0:
            return None
        version, layer, rate_index = start[1] >> 3 & 3, start[1] >> 1 & 3, start[2] >> 2 & 3
        kbits = (_KBITS_MPEG1 if version == _MPEG1 else _KBITS_MPEG2)[start[2] >> 4]
        if version not in _SAMPLE_RATES or layer != _LAYER3 or rate_index == 3 or not kbits:
            return None
        samples, rate = 1152 if version == _MPEG1 else 576, _SAMPLE_RATES[version][rate_index]
        size = samples * kbits * 125 // rate + (start[2] >> 1 & 1)
        return cls(start, size, samples, rate, 1 if start[3] >> 6 == _MONO else 2)

    @property
    def tag_offset(self) -> int:
        """Past the side information."""
        mono, stereo = (17, 32) if self.samples == 1152 else (9, 17)
        return _HEADER_BYTES + (mono if self.channels == 1 else stereo)

    @property
    def is_tag(self) -> bool:
        """Whether it holds a Xing tag in place of sound."""
        return self.start[self.tag_offset :].startswith((b"Xing", b"Info"))

    @property
    def stated_count(self) -> int | None:
        """Of the frames that follow a tag."""
        at = self.tag_offset + 4
        flags, count = (int.from_bytes(self.start[n : n + 4], "big") for n in (at, at + 4))
        return count if self.is_tag and flags & _HAS_FRAME_COUNT else None


def has_right_length(stream: BinaryIO, decoded_samples: int) -> bool:
    """Whether a decoder that reads so many samples gets all of the sound."""
    first, count, end, has_gap = None, 0, None, False
    for offset, frame in _frames(stream):
        first = first or frame
        has_gap, end = has_gap or end not in (None, offset), offset + frame.size
        count += not frame.is_tag
        if (frame.rate, frame.channels) != (first.rate, first.channels):
            raise InputError(
                "it joins sounds of unlike rates or channels: "
                "convert it with `ffmpeg -i FILE whole.wav`"
            )
    if first is None:  # of layer I or II, or of a free bit rate
        return True
    if not (stated := first.stated_count):
        return not has_gap and decoded_samples >= count * first.samples
    if count < stated - 1:  # some encoders count the tag's frame too
        seconds = first.samples / first.rate
        raise cut_off(count * seconds, stated * seconds)
    return count <= stated


def cut_off(seconds: float, stated_seconds: float) -> InputError:
    return InputError(
        f"it is cut off after {seconds:.4g} of its {stated_seconds:.4g} s: "
        "get the whole file, or keep this part with `ffmpeg -i FILE part.wav`"
    )


def copy_with_length(stream: BinaryIO, copy: BinaryIO) -> None:
    """Writes the frames of sound, after a tag that counts them."""
    count, tag = 0, None
    for offset, frame in _frames(stream):
        if tag is None:
            # Without a checksum, and at a bit rate whose frames have room for the tag.
            first, second, third, fourth = frame.start[:_HEADER_BYTES]
            tag = Frame.parse(bytes([first, second | 1, 0x90 | third & 0x0C, fourth]))
            assert tag
            copy.write(tag.start.ljust(tag.size, b"\0"))
        if not frame.is_tag:
            stream.seek(offset)
            copy.write(stream.read(frame.size))
            count += 1
    assert tag
    copy.seek(tag.tag_offset)
    copy.write(b"Xing" + _HAS_FRAME_COUNT.to_bytes(4, "big") + count.to_bytes(4, "big"))
    copy.flush()
    copy.seek(0)


def _frames(stream: BinaryIO) -> Iterator[tuple[int, Frame]]:
    """Each whole frame with its offset, past any tags and junk."""
    end, offset, is_in_step = stream.seek(0, os.SEEK_END), 0, False
    while offset < end:
        stream.seek(offset)
        start = stream.read(_START_BYTES)
        frame = Frame.parse(start)
        if frame and offset + frame.size <= end and (is_in_step or _starts_run(stream, offset)):
            yield offset, frame
            offset, is_in_step = offset + frame.size, True
            continue
        is_in_step = False
        if start.startswith(b"ID3") and len(start) >= _ID3_HEADER_BYTES:
            size = sum(byte << 7 * place for place, byte in enumerate(start[9:5:-1]))
            offset += _ID3_HEADER_BYTES + size
        else:
            stream.seek(offset + 1)
            found = stream.read(_SEARCHED_BYTES).find(b"\xff")
            offset += 1 + (_SEARCHED_BYTES if found < 0 else found)


def _starts_run(stream: BinaryIO, offset: int) -> bool:
    for _ in range(_RUN_AFTER_JUNK):
        stream.seek(offset)
        if (frame := Frame.parse(stream.read(_HEADER_BYTES))) is None:
            return False
        offset += frame.size
    return True
