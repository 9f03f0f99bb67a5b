"""Pictures to a video file, through PyAV."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.errors import InputError
from qrt.io.video import pyav
from qrt.writing import writing

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}

_TICKS = 90_000  # in a second, which the usual frame rates divide
_QUALITY = {"crf": "20", "preset": "veryfast"}
_BT_709, _LIMITED_RANGE = 1, 1  # as FFmpeg numbers them


@contextlib.contextmanager
def writing_video(path: Path) -> Iterator[VideoWriter]:
    """The file gets all the frames, or stays as it was."""
    av = pyav()
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"cannot write {path}: a video's name must end in {' '.join(FORMATS)}")
    with (
        writing(path) as draft,
        # PyAV would swallow a Ctrl-C that came while it ran Python code, such as the draft's.
        io.FileIO(draft.raw.fileno(), "r+", closefd=False) as file,  # type: ignore[attr-defined]
    ):
        container = av.open(file, "w", FORMATS[path.suffix.lower()])
        try:
            writer = VideoWriter(container)
            yield writer
            writer.finish()
        except BaseException as error:
            with contextlib.suppress(av.FFmpegError, OSError):
                container.close()
            if isinstance(error, av.FFmpegError):
                raise InputError(f"cannot write {path}: {error.strerror}") from error
            raise


class VideoWriter:
    """H.264 that any player takes, at the size of the first picture."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._converter = pyav().video.reformatter.VideoReformatter()
        self._durations: dict[int, int] = {}  # of the frames in the encoder, by their start
        self._latest = -1

    def add(self, picture: Image, start: float, end: float) -> None:
        """It is shown between these times, in seconds."""
        # Colours are stored for blocks of 2x2 pixels, so an odd side repeats its edge.
        odd = (0, picture.height % 2), (0, picture.width % 2), (0, 0)
        pixels = np.pad(np.asarray(picture), odd, "edge")
        stream = self._stream = self._stream or self._start(pixels.shape, end - start)
        frame = self._converter.reformat(
            pyav().VideoFrame.from_ndarray(pixels, "rgb24"),
            stream.width,
            stream.height,
            stream.pix_fmt,
            dst_colorspace=_BT_709,
            dst_color_range=_LIMITED_RANGE,
        )
        frame.pts = self._latest = max(round(start * _TICKS), self._latest + 1)
        frame.time_base = Fraction(1, _TICKS)
        self._durations[frame.pts] = max(1, round(end * _TICKS) - frame.pts)
        self._encode(frame)

    def finish(self) -> None:
        self._encode(None)
        self._container.close()

    def _start(self, shape: tuple[int, ...], frame_seconds: float) -> Any:
        rate = Fraction(_TICKS, max(1, round(frame_seconds * _TICKS)))  # only a hint
        stream = self._container.add_stream("h264", rate, _QUALITY)
        stream.height, stream.width, stream.pix_fmt = *shape[:2], "yuv420p"
        codec = stream.codec_context
        codec.time_base = stream.time_base = Fraction(1, _TICKS)
        codec.colorspace, codec.color_range = _BT_709, _LIMITED_RANGE
        codec.max_b_frames = 0  # With frames out of order, MP4 gets uneven durations wrong.
        return stream

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)
