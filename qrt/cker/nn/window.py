"""The sliding window of convolutions and pools, over arrays laid out [batch, *space, channels]."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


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
            count = max((length - (1 if same else reach)) // step + 1, 0)
            padding.append(max((count - 1) * step + reach - length, 0) // 2 if same else 0)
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
