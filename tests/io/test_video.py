"""Videos, as players show them."""

import sys
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qrt
from qrt.io import video
from qrt.io.files import File
from qrt.io.samples import Sample
from qrt.io.video_writer import writing_video
from tests.kit import one_operator, tensor
from tests.kit.videos import greys, tag_rotation, write_video

av = pytest.importorskip("av")

# Red, green, blue and black quarters, so that every turn and flip differs.
QUARTERS = np.uint8([[[200, 0, 0], [0, 200, 0]], [[0, 0, 200], [0, 0, 0]]]).repeat(16, 0)
QUARTERS = QUARTERS.repeat(24, 1)
TONE = np.sin(np.arange(16000) * 0.1) / 2


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, fps=None):
    frames = video.frames(File(Path(name)), fps, Sample())
    return [(getattr(frame, "pixels", frame), step) for frame, step in frames]


def numbers(frames):
    return [round(np.mean(picture) / 10) for picture, _ in frames]


def starts(frames):
    return [step.start for _, step in frames]


def assert_looks_like(picture, expected):
    assert np.shape(picture) == expected.shape
    assert np.median(np.abs(np.asarray(picture, int) - expected).max(-1)) <= 4


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "h264") for suffix in ("mp4", "MOV", "mkv", "avi", "ts", "flv", "h264")),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mpeg4"),
        ("a.wmv", "wmv2"),
    ],
)
def test_each_frame_comes_with_its_time(name, codec):
    frames = read(write_video(name, greys(12), codec=codec))
    assert numbers(frames) == list(range(12))
    assert starts(frames) == pytest.approx(np.arange(12) / 10)
    assert frames[-1][1].end == pytest.approx(1.2)
    assert [step.last for _, step in frames] == [False] * 11 + [True]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_uneven_times_count_from_the_first_frame(name):
    times = np.array([0, 0.04, 0.5, 0.52, 3, 3.1])
    write_video(name, greys(6), 7 + times)
    assert starts(read(name)) == pytest.approx(times)
    assert numbers(read(name, fps=2)) == [0, 2, 4]
    assert [step.end for _, step in read(name, fps=2)][:2] == pytest.approx([0.5, 3])


def test_a_videos_own_rate_keeps_all_frames_though_times_are_rounded():
    write_video("a.mkv", greys(20), np.arange(20) / 30)
    assert numbers(read("a.mkv", fps=30)) == numbers(read("a.mkv", fps=99)) == list(range(20))
    assert numbers(read("a.mkv", fps=10)) == list(range(0, 20, 3))


def test_time_goes_on_where_recordings_were_joined():
    Path("both.ts").write_bytes(Path(write_video("a.ts", greys(5))).read_bytes() * 2)
    assert starts(read("both.ts")) == pytest.approx(np.arange(10) / 10)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_rotation_tag_is_honoured(degrees, mirrored):
    tag_rotation(write_video("a.mp4", [QUARTERS] * 2), degrees, mirrored)
    turned = np.rot90(QUARTERS, degrees // 90)  # counterclockwise, and then mirrored
    assert_looks_like(read("a.mp4")[1][0], turned[:, ::-1] if mirrored else turned)


def test_pixels_are_made_square_before_the_turn():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    tag_rotation(write_video("a.mp4", [QUARTERS], prepare=prepare), 90)
    ((picture, _),) = read("a.mp4")
    assert_looks_like(picture, np.rot90(QUARTERS.repeat(2, axis=1)))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_file_that_is_cut_off_gives_its_frames_and_then_an_error(name):
    noise = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    whole = Path(write_video(name, noise, codec="mpeg4", movflags="faststart")).read_bytes()
    Path(name).write_bytes(whole[: len(whole) * 2 // 3])
    steps = []
    with pytest.raises(qrt.InputError, match="damaged or cut off after"):
        for _, step in video.frames(File(Path(name)), None, Sample()):
            steps.append(step)
    assert 8 <= len(steps) < 15 and not any(step.last for step in steps)


def test_a_sound_track_may_outlast_the_frames():
    assert numbers(read(write_video("a.mp4", greys(3), sound=TONE))) == [0, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(text):
    write_video("other.ts", greys(3))
    Path("list.mp4").write_text(text)
    with pytest.raises(qrt.InputError, match="it is no video"):
        read("list.mp4")


def test_a_files_name_is_never_an_address():
    write_video("other.ts", greys(3))
    with pytest.raises(OSError):
        read("concat:other.ts")


def test_large_frames_are_refused(monkeypatch):
    monkeypatch.setattr(qrt.limits, "image_pixels", 255)
    with pytest.raises(qrt.LimitError):
        read(write_video("a.mp4", greys(1)))


@pytest.mark.parametrize(("name", "frames"), [("a.m4a", 0), ("a.mp4", 3)])
def test_a_model_of_sound_hears_the_sound_track(name, frames):
    echo = qrt.Predictor(
        one_operator("NEG", [tensor((1, 8000))], [tensor((1, 8000))]), sample_rate=16000, jit=False
    )
    heard = list(echo.stream(write_video(name, greys(frames), sound=TONE)))
    assert [(x.start, x.end) for x in heard] == [(0, 0.5), (0.5, 1)]
    assert np.abs(np.ravel([x.outputs[0] for x in heard]) + TONE).mean() < 0.01
    with pytest.raises(qrt.InputError, match=r"mute\.mp4: it has no sound track"):
        echo.predict(write_video("mute.mp4", greys(2)))


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    write_video("a.mp4", greys(1))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(qrt.UnsupportedError, match=r"extra `video`: pip install av"):
        read("a.mp4")


@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv"])
def test_a_written_video_keeps_times_and_colours_at_any_size(name):
    times = [0, 0.04, 0.5, 0.52, 2]
    with writing_video(Path(name)) as writer:
        for start, end in pairwise(times):
            writer.add(Image.fromarray(QUARTERS[:-1, :-1]), start, end)
    frames = read(name)
    assert [*starts(frames), frames[-1][1].end] == pytest.approx(times)
    assert_looks_like(frames[0][0], QUARTERS)


def test_an_interrupted_video_leaves_the_old_file():
    Path("out.mp4").write_text("old")
    with pytest.raises(KeyboardInterrupt), writing_video(Path("out.mp4")) as writer:
        writer.add(Image.fromarray(QUARTERS), 0, 1)
        raise KeyboardInterrupt
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
