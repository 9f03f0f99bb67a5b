"""The sliding window of convolutions and pools, over arrays laid out [batch, *space, channels]."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from qrt.graph.extents import maximum
from qrt.on_demand import dataclass


class Tap(NamedTuple):
    """One cell of a window, and where it falls inside the input: `outputs` read `inputs` there."""

    cell: tuple[int, ...]
    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]


@dataclass(frozen=True)
class Window:
    """On each spatial axis, cell k of output i reads input i * stride + k * dilation - padding."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # before the input; what follows it is whatever `output` needs
    output: tuple[int, ...]

    @classmethod
    def over(
        cls,
        space: Sequence[int],
        size: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        *,
        same: bool,
    ) -> Window:
        """SAME padding gives an output for each stride, and VALID those that need no padding."""
        padding, output = [], []
        for length, cells, step, gap in zip(space, size, stride, dilation):
            reach = (cells - 1) * gap + 1
            count = maximum((length - (1 if same else reach)) // step + 1, 0)
            padding.append(maximum((count - 1) * step + reach - length, 0) // 2 if same else 0)
            output.append(count)
        return cls(tuple(size), tuple(stride), tuple(dilation), tuple(padding), tuple(output))

    def overlaps(self, axis: int, length: int) -> Iterator[tuple[int, slice, slice]]:
        """(cell, outputs, inputs) on one spatial axis, for each cell that meets the input."""
        stride, dilation = self.stride[axis], self.dilation[axis]
        padding, count = self.padding[axis], self.output[axis]
        first_cell = max(-(((count - 1) * stride - padding) // dilation), 0)
        for cell in range(first_cell, min((padding + length - 1) // dilation + 1, self.size[axis])):
            origin = cell * dilation - padding
            first, last = (
                max(-(origin // stride), 0),
                min((length - 1 - origin) // stride, count - 1),
            )
            if first <= last:
                inputs = slice(origin + first * stride, origin + last * stride + 1, stride)
                yield cell, slice(first, last + 1), inputs

    def taps(self, space: Sequence[int]) -> Iterator[Tap]:
        """The overlaps on all axes at once. Their slices start with the whole batch."""
        for overlaps in itertools.product(*map(self.overlaps, itertools.count(), space)):
            cell, outputs, inputs = zip(*overlaps)
            yield Tap(cell, (slice(None), *outputs), (slice(None), *inputs))

    @property
    def reach(self) -> tuple[int, ...]:
        """The inputs that one window spans on each axis."""
        return tuple((cells - 1) * gap + 1 for cells, gap in zip(self.size, self.dilation))

    def pads(self, space: Sequence[int]) -> list[bool]:
        """For each axis, whether any window reaches outside the input."""
        axes = zip(self.padding, self.output, self.stride, self.reach, space)
        return [
            before > 0 or (count - 1) * step + reach > length
            for before, count, step, reach, length in axes
        ]

    def inputs_of(self, outputs: Sequence[slice], space: Sequence[int]) -> tuple[slice, ...]:
        """The box of inputs that a box of outputs reads."""
        return tuple(
            _within(part.start * step - before, (part.stop - 1) * step - before + reach, length)
            for part, step, before, reach, length in zip(
                outputs, self.stride, self.padding, self.reach, space
            )
        )

    def outputs_of(self, inputs: Sequence[slice]) -> tuple[slice, ...]:
        """The box of outputs that read a box of inputs."""
        return tuple(
            _within(
                (part.start + before - reach) // step + 1,
                (part.stop - 1 + before) // step + 1,
                count,
            )
            for part, step, before, reach, count in zip(
                inputs, self.stride, self.padding, self.reach, self.output
            )
        )

    def between(self, inputs: Sequence[slice], outputs: Sequence[slice]) -> Window:
        """The same window, for arrays that hold only these boxes."""
        padding = tuple(
            before + read.start - written.start * step
            for before, read, written, step in zip(self.padding, inputs, outputs, self.stride)
        )
        return replace(self, padding=padding, output=extents(outputs))


def extents(box: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def _within(start: int, stop: int, length: int) -> slice:
    start = min(max(start, 0), length)
    return slice(start, min(max(stop, start), length))
