"""Videos to the frames that a player shows, and their sound, through PyAV."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.errors import InputError, UnsupportedError
from qrt.io.files import File, Frame
from qrt.io.picture_files import from_array
from qrt.io.samples import Sample, TimeStep
from qrt.io.sound_files import Sound
from qrt.limits import limits

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264"),
)
SOUND_SUFFIXES = (".m4a", ".aac", ".wma", ".amr")  # which libsndfile does not read

# FFmpeg goes by a file's content, and some kinds, such as playlists, name other files and
# addresses. None of these kinds does, and no protocol is allowed that could open one.
_SELF_CONTAINED = {
    "format_whitelist": "mov,matroska,avi,asf,flv,mpeg,mpegts,h264,gif,aac,amr,mp3,ogg,wav",
    "protocol_whitelist": "none",
}
_STATE_THEIR_LENGTH = ("mov", "matroska")  # That of the others is an estimate.
_SPARE_SECONDS = 0.2  # by which a whole file may fall short of its stated length
_ROUNDING_SECONDS = Fraction(1, 1000)  # Matroska's times are whole milliseconds.
_USUAL_RATE = 25
# By the signs of a display matrix's a, b, c and d, which show (x, y) at (ax + cy, bx + dy).
_TO_UPRIGHT = {
    (-1, 0, 0, 1): "FLIP_LEFT_RIGHT",
    (1, 0, 0, -1): "FLIP_TOP_BOTTOM",
    (-1, 0, 0, -1): "ROTATE_180",
    (0, -1, 1, 0): "ROTATE_90",
    (0, 1, -1, 0): "ROTATE_270",
    (0, 1, 1, 0): "TRANSPOSE",
    (0, -1, -1, 0): "TRANSVERSE",
}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def needs_pyav(path: Path) -> bool:
    return path.suffix.lower() in (*SUFFIXES, *SOUND_SUFFIXES)


def has_pyav() -> bool:
    return importlib.util.find_spec("av") is not None


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise UnsupportedError(
            "videos, and sounds such as .m4a, need PyAV, which is the extra `video`: pip install av"
        ) from None
    return av


def frames(
    file: File, fps: float | None, sample: Sample
) -> Iterator[tuple[Image | Frame, TimeStep]]:
    """Each frame, or the first in each 1 / fps seconds. It lasts until the next of those."""
    with _opened(file) as container:
        still = pyav().stream.Disposition.attached_pic  # such as an album's cover
        stream = next((x for x in container.streams.video if not x.disposition & still), None)
        if stream is None:
            raise InputError("it has no video track")
        _require_decoder(stream)
        limits.check("image_pixels", stream.width * stream.height, "a frame")
        stream.thread_type = "AUTO"
        timed = _timed(_decoded(container, stream), stream)
        kept, kept_start, end = next(timed)
        screen, number = _Screen(stream, kept, sample), 0

        def until(time: Fraction, *, is_last: bool = False) -> tuple[Image | Frame, TimeStep]:
            return screen.show(kept), TimeStep(number, is_last, float(kept_start), float(time))

        try:
            for frame, start, end in timed:  # noqa: B007
                if not fps or _period(start, fps) > _period(kept_start, fps):
                    yield until(start)
                    kept, kept_start, number = frame, start, number + 1
        except InputError:
            yield until(end)  # All that came before the damage is good.
            raise
        yield until(end, is_last=True)


@contextlib.contextmanager
def open_sound_track(file: File) -> Iterator[Sound]:
    with _opened(file) as container:
        stream = container.streams.best("audio")
        if stream is None:
            raise InputError("it has no sound track, and the model takes no pictures")
        _require_decoder(stream)
        decoded = _decoded(container, stream)
        first = next(decoded)
        rate, channels = first.sample_rate, len(first.layout.channels)
        stated = round((stream.duration or 0) * stream.time_base * rate)
        # An encoder pads the last packet. Only MP4 says exactly where the sound ends.
        most = stated if stated and container.format.name.startswith("mov") else None
        yield Sound(rate, channels, stated, _blocks(itertools.chain([first], decoded), most))


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    av = pyav()
    with file.open() as stream:
        try:
            container = av.open(
                stream, "r", container_options=_SELF_CONTAINED, metadata_errors="replace"
            )
        except (av.FFmpegError, OSError) as error:  # An empty file fails a seek.
            raise InputError(
                "it is no video or sound, or its recording was cut off before its index was written"
            ) from error
        with container:
            yield container


def _require_decoder(stream: Any) -> None:
    if stream.codec_context is None:
        raise UnsupportedError(f"PyAV has no decoder for its {stream.type}: convert it with ffmpeg")


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """At least one frame. After those that can be read, damage or an early end is an error."""
    av = pyav()
    reached = longest = 0.0
    has_begun = is_damaged = False
    try:
        for packet in container.demux():  # of all streams, since any may be the longest
            # In a transport stream, that only marks a gap, as where recordings were joined.
            if packet.is_corrupt and container.format.name != "mpegts":
                is_damaged = True
                break
            if packet.pts is not None:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                reached, longest = max(reached, end), max(longest, end - reached) * has_begun
            if packet.stream is stream and packet.size:
                # A recording of a broadcast starts between key frames.
                with contextlib.suppress(*[] if has_begun else [av.InvalidDataError]):
                    for frame in packet.decode():
                        has_begun = True
                        yield frame
        for frame in stream.decode(_end_of(stream)):
            has_begun = True
            yield frame
    except av.FFmpegError:
        is_damaged = True
    stated = (container.duration or 0) / av.time_base
    is_short = reached + longest + _SPARE_SECONDS < stated
    if is_damaged or (is_short and container.format.name.startswith(_STATE_THEIR_LENGTH)):
        raise InputError(
            f"it is damaged or cut off after {reached:.1f} s: "
            "`ffmpeg -i FILE whole.mp4` keeps what can be read"
        )
    if not has_begun:
        raise InputError(f"there is no {stream.type} in it that can be decoded")


def _end_of(stream: Any) -> Any:
    """The empty packet for which a decoder gives up the frames that it holds back."""
    packet = pyav().Packet()
    packet.time_base = stream.time_base
    return packet


def _timed(frames: Iterator[Any], stream: Any) -> Iterator[tuple[Any, Fraction, Fraction]]:
    """Each with its start and end, in seconds from the first one's start."""
    usual = 1 / Fraction(stream.guessed_rate or _USUAL_RATE)
    start, end, offset = Fraction(-1), Fraction(0), None
    for frame in frames:
        stamp = None if frame.pts is None else frame.pts * stream.time_base
        if stamp is None:
            start = end
        else:
            if offset is None or stamp + offset <= start:  # as where recordings were joined
                offset = end - stamp
            start = stamp + offset
        end = start + (frame.duration * stream.time_base or usual)
        yield frame, start, end


def _period(time: Fraction, fps: float) -> int:
    return math.floor((time + _ROUNDING_SECONDS) * fps)


class _Screen:
    """Shows a stream's frames upright, in RGB, and with square pixels."""

    def __init__(self, stream: Any, first: Any, sample: Sample) -> None:
        self._aspect = stream.sample_aspect_ratio or 1
        self._turn = _turn_of(first)
        self._converter = pyav().video.reformatter.VideoReformatter()
        if self._aspect != 1:
            sample.assume(f"the video's pixels are {self._aspect} as wide as high, and made square")
        if self._turn:
            sample.assume("the video is turned upright by its tag")
        if first.color_trc in _HDR_TRANSFERS:
            sample.warnings.append("the video is HDR, and is not tone-mapped: colours are paler")

    def show(self, frame: Any) -> Image | Frame:
        from PIL import Image

        width = max(1, round(frame.width * self._aspect))
        limits.check("image_pixels", width * frame.height, "a frame")
        rgb = self._converter.reformat(frame, width, frame.height, "rgb24")
        if self._turn:
            return from_array(rgb.to_ndarray()).transpose(Image.Transpose[self._turn])
        return Frame(rgb.to_ndarray())


def _turn_of(frame: Any) -> str | None:
    """To the nearest right angle."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _TO_UPRIGHT.get(tuple(np.sign(nearest).tolist()))


def _blocks(frames: Iterator[Any], most: int | None) -> Iterator[np.ndarray]:
    to_floats = pyav().AudioResampler("flt")  # which holds nothing back, as it keeps the rate
    for frame in frames:
        try:
            converted = to_floats.resample(frame)
        except ValueError as error:
            raise InputError(
                "its sound changes its rate or channels: convert it with `ffmpeg -i FILE sound.wav`"
            ) from error
        for part in converted:
            block = part.to_ndarray().reshape(part.samples, -1)[:most]
            most = most and most - len(block)
            yield block
