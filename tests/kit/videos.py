"""Small videos and .m4a sounds, as recorders write them."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

TICKS = 1000


def write_video(name, pictures, times=None, *, codec="h264", sound=None, prepare=None, **muxer):
    """Ten frames a second, unless `times` gives their starts. `sound` is at 16 kHz."""
    av = pytest.importorskip("av")
    with av.open(str(name), "w", options=muxer) as container:
        if len(pictures):
            height, width, _ = pictures[0].shape
            stream = container.add_stream(
                codec, 10, {"crf": "2", "qmax": "2"}, width=width, height=height
            )
            stream.pix_fmt = "yuv444p" if width % 2 else "yuv420p"
            if times is not None:
                stream.codec_context.time_base = Fraction(1, TICKS)
            if prepare:
                prepare(stream)
        if sound is not None:
            track = container.add_stream("aac", 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.float32([sound]), "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux([*track.encode(frame), *track.encode()])
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = number if times is None else round(times[number] * TICKS)
            container.mux(stream.encode(frame))
        if len(pictures):
            container.mux(stream.encode())
    return str(name)


def tag_rotation(name, degrees, mirrored=False):
    """Counterclockwise, in the matrix of an MP4's track header. PyAV 17 cannot write that."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    across = -1 if mirrored else 1
    matrix = np.rint(np.array([across * cos, -sin, 0, across * sin, cos]) * 2**16)
    data = bytearray(Path(name).read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = matrix.astype(">i4").tobytes()
    Path(name).write_bytes(data)


def greys(count, height=16, width=16):
    """Frame n has the level 10 n."""
    return [np.full((height, width, 3), 10 * n, np.uint8) for n in range(count)]
