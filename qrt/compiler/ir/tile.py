"""Moving blocks of lanes between registers and views, at offsets known when code is generated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from qrt.compiler.ir.expression import Expression, evaluate
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import HALF, U8, UNUSED, Index, Pointer, Value, next_power_of_two
from qrt.compiler.memory.views import Frame, View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import sign_offset, with_sign
from qrt.graph.extents import is_live

Destination: TypeAlias = View | Frame

_CYCLES_PER_BORDER_ROW, _CYCLES_PER_BORDER_STORE = 8, 1
_MOST_NARROW_STORES = 4  # for each stretch of a border, on average


class Piece(NamedTuple):
    """`size` lanes from `lane` on hold neighbours along the last axis.

    The first of them lies `delta` from the tile's corner, in the last len(delta) axes.
    """

    lane: int
    size: int
    delta: tuple[int, ...]


class Tile:
    """A small region of a kernel's output space, around a corner that is known at run time."""

    def __init__(self, k: Kernel, corner: Sequence[Index]) -> None:
        self.k, self.corner = k, corner
        self._origins: dict[object, Pointer] = {}

    def write(
        self,
        expression: Expression,
        destinations: Sequence[Destination],
        pieces: Sequence[Piece],
        lanes: int,
        computed: Value | None = None,
    ) -> None:
        value = evaluate(self.k, expression, lambda view: self.load(view, pieces, lanes), computed)
        for destination in destinations:
            self.store(destination, pieces, value)

    def load(self, view: View, pieces: Sequence[Piece], lanes: int) -> Value:
        """Elements near each other come in one load, and a shuffle puts them in their lanes."""
        origin = self._origin(view)
        wanted = sorted(
            (_distance(piece.delta, view) + at * view.strides[-1], piece.lane + at)
            for piece in pieces
            for at in range(piece.size)
        )
        result, filled = None, [UNUSED] * lanes
        # LLVM's instruction selection can loop for ever on arithmetic with a register of poison.
        spare = set(range(lanes)).difference(lane for _, lane in wanted)
        while wanted:
            first = wanted[0][0]
            near = [(offset - first, lane) for offset, lane in wanted if offset < first + lanes]
            wanted = wanted[len(near) :]
            span = (origin + first).load(next_power_of_two(near[-1][0] + 1))
            picks = filled.copy()
            for offset, lane in near:
                picks[lane], filled[lane] = offset + (0 if result is None else lanes), lane
            if result is None:
                for lane in spare:
                    picks[lane], filled[lane] = lane % span.lanes, lane
                result = span.shuffle(picks)
            else:
                result = result.shuffle(picks, span.slice(0, lanes))
        assert result is not None
        return result

    def store(self, destination: Destination, pieces: Sequence[Piece], value: Value) -> None:
        """Pieces that adjoin in memory leave in one store."""
        value = as_stored(self.k, value, destination.buffer.dtype)
        step = destination.strides[-1] if isinstance(destination, View) else 1
        runs: list[tuple[Pointer, list[int]]] = []
        for piece in pieces:
            pointer = self._locate(destination, piece.delta)
            lanes = list(range(piece.lane, piece.lane + piece.size))
            if step != 1 and piece.size > 1:
                runs += [(pointer + at * step, [lane]) for at, lane in enumerate(lanes)]
            elif runs and runs[-1][0] + len(runs[-1][1]) == pointer:
                runs[-1][1].extend(lanes)
            else:
                runs.append((pointer, lanes))
        for pointer, lanes in runs:
            padding = [UNUSED] * (next_power_of_two(len(lanes)) - len(lanes))
            pointer.store(value.shuffle(lanes + padding), len(lanes))

    def _origin(self, view: View) -> Pointer:
        if view not in self._origins:
            self._origins[view] = self.k.at(view, self.corner)
        return self._origins[view]

    def _locate(self, destination: Destination, delta: tuple[int, ...]) -> Pointer:
        if isinstance(destination, View):
            return self._origin(destination) + _distance(delta, destination)
        down, right, channel = delta
        right, phase = divmod(right, destination.phases)
        if (destination, phase) not in self._origins:
            image, y, x, first_channel = self.corner
            pixel, plane = divmod(self.k.index(x + (destination.left + phase)), destination.phases)
            place = (image, y + destination.top, plane, pixel, first_channel)
            self._origins[destination, phase] = self.k.at(destination.planes, place)
        distance = _distance((down, 0, right, channel), destination.planes)
        return self._origins[destination, phase] + distance


def as_stored(k: Kernel, value: Value, dtype: np.dtype) -> Value:
    """For a buffer of that type."""
    return k.isa.to_half(value) if dtype == HALF else with_sign(value, dtype)


def _distance(delta: tuple[int, ...], view: View) -> int:
    return sum(at * stride for at, stride in zip(reversed(delta), reversed(view.strides)) if at)


def fill(k: Kernel, pointer: Pointer, count: int, number: float) -> None:
    """Exactly `count` elements."""
    if count:
        lanes = min(max(k.isa.vector_bytes // pointer.dtype.itemsize, 1), count)
        for start in k.cover(count, lanes):
            (pointer + start).store(number, lanes)


def has_border_step(frame: Frame, isa: Isa) -> bool:
    """Whether a step of its own draws the border, after the Op that writes the images.

    Tiles overhang the edge of live images. And where size comes first, that Op's source may lie
    where the border goes.
    """
    return frame.is_live or isa.prefers_size


def stored_fill(frame: Frame) -> float:
    return frame.fill + sign_offset(frame.dtype, frame.buffer.dtype)


def fill_border(k: Kernel, frame: Frame) -> None:
    """The border shares the arena with other tensors, so every run draws it anew."""
    number = stored_fill(frame)
    if frame.is_live:
        _fill_border_by_rows(k, frame, number)
    elif k.isa.prefers_size:
        _fill_border_by_series(k, frame, number)
    elif not _fill_border_from_table(k, frame, number):
        _fill_border_by_rows(k, frame, number)


def _fill_border_by_series(k: Kernel, frame: Frame, number: float) -> None:
    """The same code for every frame. A table has the series of equal stretches, a row apart."""
    starts, stops = (ends * frame.dtype.itemsize for ends in _border_stretches(frame))
    image_bytes, row_bytes = (n * frame.dtype.itemsize for n in frame.planes.strides[:2])
    following: dict[tuple[int, int], list[int]] = {}  # by the stretch that would continue it
    for start, length in zip(starts.tolist(), (stops - starts).tolist()):
        first, _, end = following.pop((start, length), [start, length, start])
        following[end + row_bytes, length] = [first, length, end + row_bytes]
    if not following:
        return
    width = min(k.isa.vector_bytes, next_power_of_two(int((stops - starts).min()) + 1) // 2)
    pattern = np.full(width // frame.dtype.itemsize, number, frame.buffer.dtype).view(U8)
    series = np.array([*following.values()], k.index_type)
    table, value = k.table(series), k.table(pattern).load(width)
    for image in k.range(0, frame.shape[0]):
        origin = k.pointer(frame.buffer).view(U8) + image * image_bytes
        for at in k.range(0, k.constant(Loaded(series.size), k.index_type), series.shape[1]):
            first, length, end = ((table + at + field).load() for field in range(3))
            for start in k.range(first, end, Loaded(row_bytes)):
                last = start + length - width
                for offset in k.range(start, last, width):
                    (origin + offset).store(value)
                (origin + last).store(value)


def _fill_border_from_table(k: Kernel, frame: Frame, number: float) -> bool:
    """One loop, which compiles faster than one for each edge. Its stores all have one width, so it
    declines where a short stretch would make too many of them."""
    starts, stops = _border_stretches(frame)
    if not len(starts):
        return True
    register, lengths = k.isa.vector_bytes // frame.dtype.itemsize, stops - starts
    lanes = min(register, int(lengths.min()))
    if lanes < register and lengths.mean() > _MOST_NARROW_STORES * lanes:
        return False
    offsets = [
        min(at, stop - lanes)
        for start, stop in zip(starts.tolist(), stops.tolist())
        for at in range(start, stop, lanes)
    ]
    table = k.table(np.array(offsets, k.index_type))
    for image, at in k.share(frame.shape[0], len(offsets), cycles=_CYCLES_PER_BORDER_STORE):
        (k.at(frame.planes, (image,)) + (table + at).load()).store(number, lanes)
    return True


def _border_stretches(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Where the stretches of an image's border start and stop: around each plane's own pixels."""
    _, height, width, channels = frame.shape
    phases, rows = np.arange(frame.phases), np.arange(frame.top, frame.top + height)
    planes = np.add.outer(rows * frame.phases, phases) * frame.plane_pixels
    first, end = (planes - (phases - x) // frame.phases for x in (frame.left, frame.left + width))
    starts = np.append(0, end) * channels
    stops = np.append(first, frame.rows * frame.phases * frame.plane_pixels) * channels
    return starts[starts < stops], stops[starts < stops]


def _fill_border_by_rows(k: Kernel, frame: Frame, number: float) -> None:
    (batch, height, width, channels), planes = frame.shape, frame.planes

    def fill_pixels(first: Pointer, count: int) -> None:
        if is_live([count]):
            for pixel in k.range(0, count):
                fill(k, first + pixel * planes.strides[3], channels, number)
        else:
            fill(k, first, count * channels, number)

    for image, row in k.share(batch, frame.rows, cycles=_CYCLES_PER_BORDER_ROW):
        y = k.alike(row)[0] - frame.top
        inside = (y >= 0) & (y < height)
        row_planes = [k.at(planes, (image, row, phase)) for phase in range(frame.phases)]
        with k.when(~inside):
            for plane in row_planes:
                fill_pixels(plane, frame.plane_pixels)
        with k.when(inside):
            for phase, plane in enumerate(row_planes):
                first = ceil_div(frame.left - phase, frame.phases)
                end = ceil_div(frame.left + width - phase, frame.phases)
                fill_pixels(plane, first)
                fill_pixels(plane + end * planes.strides[3], frame.plane_pixels - end)
