"""Pillow's bilinear resizing as a model, which the JIT runs in about half of Pillow's time.

Resizing a camera's frame would otherwise take as long as running a MobileNet on it.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from qrt.errors import LimitError
from qrt.format.files import ModelFile
from qrt.format.model import load
from qrt.graph import Model, Shape
from qrt.graph.builder import GraphBuilder, activation, constant
from qrt.io.picture_files import from_array
from qrt.io.picture_layout import Region, resized
from qrt.runtime.executor import Executor, uses_jit

if TYPE_CHECKING:
    from PIL.Image import Image

# A compile takes a few tenths of a second, so it is only for a stream of large, like frames.
_LIKE_FRAMES = 3
_LEAST_PIXELS = 320 * 240
_MOST_COMPILED = 4
_MOST_SHRINKING = 10  # along an axis: each source pixel of a sum is three operators

_WEIGHT_BITS = 22  # Pillow's

Geometry = tuple[Shape, tuple[int, int], Region]  # of a frame, of its result, and the part taken


class FrameResizer:
    """As `resized`, with the same bytes, for a picture whose pixels are also at hand as an array.

    Threads may share it. Its code is cached on disk only if that of the user's model is.
    """

    def __init__(self, *, is_on_disk: bool) -> None:
        self._is_on_disk = is_on_disk
        self._executors: dict[Geometry, Executor | None] = {}
        self._latest: Geometry | None = None
        self._repeats = 0

    def __call__(
        self, pixels: np.ndarray, picture: Image, size: tuple[int, int], region: Region
    ) -> np.ndarray:
        geometry = pixels.shape, size, region
        self._repeats = self._repeats + 1 if geometry == self._latest else 1
        self._latest = geometry
        is_new = geometry not in self._executors and len(self._executors) < _MOST_COMPILED
        if is_new and self._repeats >= _LIKE_FRAMES and _pays(picture.size, size):
            self._executors[geometry] = None  # so that other threads go on with Pillow
            with contextlib.suppress(LimitError):
                self._executors[geometry] = _compiled(*geometry, self._is_on_disk)
        if (executor := self._executors.get(geometry)) is None:
            return resized(picture, size, region)
        order = -1 if pixels.strides[2] < 0 else 1  # OpenCV's `frame[..., ::-1]` needs no copy
        return executor.run(pixels[..., ::order])[0][..., ::order]


def _pays(source: tuple[int, int], size: tuple[int, int]) -> bool:
    shrinking = max(source[0] / size[0], source[1] / size[1])
    return source[0] * source[1] >= _LEAST_PIXELS and 1 < shrinking <= _MOST_SHRINKING


def _compiled(
    shape: Shape, size: tuple[int, int], region: Region, is_on_disk: bool = False
) -> Executor | None:
    """None unless it gives this Pillow's bytes: its versions round differently."""
    from qrt.format.writer import write_model

    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    picture, (left, top, right, bottom) = from_array(noise), region
    expected = resized(picture, size, region)
    # Which axis it takes first also depends on its version, and on the sizes.
    narrow = resized(picture, (size[0], picture.height), (left, 0, right, picture.height))
    across_first = resized(from_array(narrow), size, (0, top, size[0], bottom))
    model = _resizing(shape, size, region, np.array_equal(across_first, expected))
    file = ModelFile(memoryview(write_model(model)), is_on_disk=is_on_disk)
    executor = Executor(load(file), threads=1)
    is_exact = np.array_equal(executor.run(noise)[0], expected)
    return executor if is_exact and uses_jit(executor) else None


def _resizing(shape: Shape, size: tuple[int, int], region: Region, is_across_first: bool) -> Model:
    """Each of the two passes first turns its axis to the front, so that it reads whole rows."""
    graph = GraphBuilder()

    def apply(name: str, shape: Shape, dtype: type, *operands: int | np.ndarray) -> int:
        inputs = [x if isinstance(x, int) else constant("", x.astype(np.int32)) for x in operands]
        return graph.operator(name, inputs, [activation("", shape, dtype)])

    def resample(x: int, axes: list[int], count: int, start: float, end: float) -> int:
        length, *rest = (graph.tensors[x].shape[axis] for axis in axes)
        x = apply("TRANSPOSE", (length, *rest), np.uint8, x, np.array(axes))
        made = (count, *rest)
        total: int | np.ndarray = np.array([1 << (_WEIGHT_BITS - 1)])  # which rounds
        for rows, weights in zip(*_taps(length, count, start, end)):
            taken = apply("CAST", made, np.int32, apply("GATHER", made, np.uint8, x, rows))
            term = apply("MUL", made, np.int32, taken, weights[:, None, None])
            total = apply("ADD", made, np.int32, term, total)
        total = apply("RIGHT_SHIFT", made, np.int32, total, np.array([_WEIGHT_BITS]))
        return apply("CAST", made, np.uint8, total)

    left, top, right, bottom = region
    picture = graph.input(activation("picture", shape, np.uint8))
    across, down = (size[0], left, right), (size[1], top, bottom)
    if is_across_first:
        result = resample(resample(picture, [1, 2, 0], *across), [2, 0, 1], *down)
    else:
        turned = resample(resample(picture, [0, 1, 2], *down), [1, 2, 0], *across)
        result = apply("TRANSPOSE", (*size[::-1], shape[2]), np.uint8, turned, np.array([2, 0, 1]))
    return Model((graph.build(result),))


def _taps(length: int, count: int, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
    """The source pixels under each result's triangle, and their weights, as [taps, count]."""
    first, last = np.float32(start), np.float32(end)  # as Pillow holds them
    step = float(last - first) / count
    reach = max(step, 1)
    centres = float(first) + (np.arange(count) + 0.5) * step
    starts, ends = ((centres + x + 0.5).astype(int).clip(0, length) for x in (-reach, reach))
    places = starts + np.arange((ends - starts).max())[:, None]
    weights = (1 - np.abs(places - centres + 0.5) / reach).clip(0) * (places < ends)
    return places.clip(0, length - 1), np.floor(weights / weights.sum(0) * 2**_WEIGHT_BITS + 0.5)
