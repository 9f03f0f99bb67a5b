"""Compiled resizing, against Pillow's."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

import qrt
from qrt.io import frame_resizer
from qrt.io.picture_layout import PictureLayout
from tests.kit import one_operator, tensor
from tests.kit.platforms import needs_jit

BILINEAR = Image.Resampling.BILINEAR
ECHO = one_operator("ABS", [tensor((1, 96, 96, 3))], [tensor((1, 96, 96, 3))])


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("seed", range(10))
def test_the_model_gives_pillows_bytes(seed, monkeypatch):
    monkeypatch.setattr(frame_resizer, "Executor", partial(qrt.Executor, jit=False))
    monkeypatch.setattr(frame_resizer, "uses_jit", lambda _: True)

    def in_numpy(picture, size, region):
        return frame_resizer._compiled(np.shape(picture), size, region).run(np.asarray(picture))[0]

    *own, width, height = np.random.default_rng(seed).integers(4, [90, 90, 40, 40]).tolist()
    picture, layout = Image.fromarray(noise(*own)), PictureLayout(height, width, 3)
    stretched, cropped = (layout.place(picture, fit, in_numpy)[0] for fit in ("stretch", "crop"))
    assert np.array_equal(stretched, picture.resize((width, height), BILINEAR))
    assert np.array_equal(cropped, ImageOps.fit(picture, (width, height), BILINEAR))


@needs_jit
@pytest.mark.parametrize("jit", [True, False])
def test_like_frames_leave_pillow_and_keep_its_bytes(jit, monkeypatch):
    frames = [noise(320, 240, seed) for seed in range(4)]
    frames[-1] = frames[-1][..., ::-1]
    expected = [Image.fromarray(frame).resize((96, 96), BILINEAR) for frame in frames]
    stream = qrt.Predictor(ECHO, pixels="0..255", jit=jit).stream(frames)
    found, calls = [next(stream) for _ in range(3)], []
    monkeypatch.setattr(Image.Image, "resize", lambda *x: calls.append(x) or expected[-1])
    found.append(next(stream))
    assert np.array_equal([x.outputs[0][0] for x in found], expected)
    assert bool(calls) != jit


@needs_jit
def test_a_warm_start_resizes_without_llvm(tmp_path):
    (tmp_path / "echo.tflite").write_bytes(ECHO)
    script = (
        "import sys, numpy, qrt\n"
        "predictor = qrt.Predictor('echo.tflite', pixels='0..255')\n"
        "list(predictor.stream(numpy.zeros((3, 240, 320, 3), 'uint8')))\n"
        "print('llvmlite' in sys.modules)"
    )
    env = os.environ | {"QRT_CACHE_DIR": str(tmp_path / "cache")}
    run = partial(subprocess.check_output, [sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert [run().strip(), run().strip()] == [b"True", b"False"]


def test_a_pillow_that_rounds_otherwise_keeps_the_work(monkeypatch):
    monkeypatch.setattr(frame_resizer, "resized", lambda *_: np.zeros((4, 4, 3), np.uint8))
    assert frame_resizer._compiled((5, 5, 3), (4, 4), (0, 0, 5, 5)) is None
