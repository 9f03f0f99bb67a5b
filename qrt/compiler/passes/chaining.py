"""Run a depthwise layer and its neighbours as one step, over bands of rows that stay in cache.

The layer before it usually expands the channels, and the one after it projects them back. So the
two tensors between them are a network's largest, and neither needs to exist as a whole.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.tile import Destination
from qrt.compiler.kernels.bands import Bands, Lead, Windows
from qrt.compiler.kernels.depthwise import Depthwise
from qrt.compiler.kernels.matmul import Matmul
from qrt.compiler.kernels.products import dot_for
from qrt.compiler.memory.views import Buffer, Frame, View, ceil_div
from qrt.compiler.steps import Step
from qrt.compiler.targets import Isa
from qrt.graph import Shape

_CACHE_SHARE = 0.5  # for the inner tensors, beside the weights and the rows that come and go
# Short rows and low tiles cost some of the arithmetic's speed, and some of the time for memory
# hides behind it. This share stands for both. It was fitted to MobileNet's and DeepLab's blocks.
_LOSS_IN_BANDS = 0.3
_SETUP_IN_ROWS = 0.25  # what each band costs, as a share of the work for one row
_LEAST_PIXELS_IN_A_ROW = 8  # to fill a tile, since the first layer makes one row at a time

_Layer = TypeVar("_Layer", Matmul, Depthwise)


class _Chain(NamedTuple):
    """A neighbour joins only if no other step uses the tensor between it and the middle."""

    before: Matmul | None
    middle: Depthwise
    after: Matmul | None

    @property
    def ops(self) -> list[Matmul | Depthwise]:
        return [op for op in self if op]

    @property
    def inner(self) -> list[Buffer]:
        return [op.destinations[0].buffer for op in self.ops[:-1]]

    def inner_bytes(self, rows: int) -> int:
        """For so many rows of one image's results."""
        source, result = self.middle.source, self.middle.destinations[0].buffer
        before = self.source_rows(rows) * source.strides[1] * source.buffer.dtype.itemsize
        after = rows * result.nbytes // (self.middle.shape[0] * self.middle.shape[1])
        return before * bool(self.before) + after * bool(self.after)

    def source_rows(self, rows: int) -> int:
        window = self.middle.window
        return (rows - 1) * window.stride[0] + window.reach[0]


def chain_layers(
    steps: Sequence[Step], outputs: Collection[Buffer], isa: Isa, threads: int
) -> list[Step]:
    if isa.prefers_size:  # It has no cache.
        return list(steps)
    users = Counter([*outputs, *(x for step in steps for x in {*step.reads(), *step.writes()})])
    chained: list[Step] = []
    at = 0
    while at < len(steps):
        step, at = steps[at], at + 1
        chain = _chain_around(step, chained[-1:], steps[at : at + 2], users)
        if chain and _pays(chain, isa, threads) and (heights := _heights(chain, isa)):
            del chained[len(chained) - bool(chain.before) :]
            at += bool(chain.after)
            step = _as_bands(chain, _best_height(heights, chain.middle.shape, threads))
        chained.append(step)
    return chained


def _chain_around(
    step: Step, earlier: Sequence[Step], later: Sequence[Step], users: Counter[Buffer]
) -> _Chain | None:
    if not isinstance(step, Depthwise) or step.is_live or step.source.is_live:
        return None
    before, after = (_convolution(near[0]) if near else None for near in (earlier, later))
    if before and not _leads(before, step, users):
        before = None
    if after and not _follows(step, after, users):
        after = None
    # Between two depthwise layers it joins the second, since its result is usually the larger.
    if after and len(later) > 1 and _leads(after, later[1], users):
        after = None
    chain = _Chain(before, step, after)
    side_inputs = (view.buffer for op in chain.ops for view in expressions.views(op.expression))
    return chain if chain.inner and set(chain.inner).isdisjoint(side_inputs) else None


def _convolution(step: Step) -> Matmul | None:
    """The step, if it is a product of fixed images and the same constants for all of them."""
    if not isinstance(step, Matmul) or step.is_live or step.source.is_live or step.rows:
        return None
    constants = [step.weights, *filter(None, [step.bias])]
    is_shared = all(x.is_constant and x.without_repeats().shape[0] == 1 for x in constants)
    return step if len(step.shape) == 4 and is_shared else None


def _only_result(op: Matmul | Depthwise, users: Counter[Buffer]) -> Destination | None:
    """Where it writes, if just one other step uses that."""
    result, *others = op.destinations
    is_private = users[result.buffer] == 2 and not result.buffer.outlasts_the_run
    return result if is_private and not others else None


def _as_frame(place: Destination | None) -> Frame | None:
    """Images that need no border are a plain tensor."""
    if not isinstance(place, View):
        return place
    _, height, width, _ = place.shape
    frame = Frame(place.buffer, place.dtype, place.shape, 0, 0, height, width, 1, 0)
    return frame if place.is_whole else None


def _leads(op: Matmul, reader: Step, users: Counter[Buffer]) -> bool:
    frame = _as_frame(_only_result(op, users))
    return isinstance(reader, Depthwise) and frame is not None and frame.planes == reader.source


def _follows(op: Depthwise, reader: Matmul, users: Counter[Buffer]) -> bool:
    """Whether each of the reader's pixels takes just that pixel of the result."""
    result, source = _only_result(op, users), reader.source
    patches = replace(source, shape=(*source.shape, reader.run), strides=(*source.strides, 1))
    if not (isinstance(result, View) and result.is_whole and patches.is_whole):
        return False
    is_same = patches.buffer is result.buffer and patches.shape == result.shape
    return is_same and list(reader.runs) == [0]


def _pays(chain: _Chain, isa: Isa, threads: int) -> bool:
    """Whether the inner tensors' trip beyond the cache takes longer than bands would add.

    Threads gain sooner: whole tensors would pass between their caches, with a wait for each.
    """
    if chain.before and chain.before.shape[2] < _LEAST_PIXELS_IN_A_ROW:
        return False
    (batch, height, *_), costs = chain.middle.shape, isa.costs
    cached = costs.cached_bytes * _CACHE_SHARE / min(threads, 2)
    trip = (batch * chain.inner_bytes(height) - cached) / costs.memory_bytes_per_cycle
    return trip > _LOSS_IN_BANDS * sum(_arithmetic_cycles(op, isa) for op in chain.ops)


def _arithmetic_cycles(op: Matmul | Depthwise, isa: Isa) -> float:
    dot = dot_for(isa, op.source.buffer.dtype)
    terms = op.terms if isinstance(op, Matmul) else math.prod(op.window.size)
    return math.prod(op.shape) / isa.lanes * ceil_div(terms, dot.depth) * dot.cycles(isa.costs)


def _heights(chain: _Chain, isa: Isa) -> list[int]:
    """Those of bands that stay in cache, from the lowest up. The lowest may fill all of it."""
    window, cache = chain.middle.window, isa.costs.cached_bytes
    # The rows that a band leaves for the next are copied, and must not overlap their new place.
    least = max(ceil_div(window.reach[0], window.stride[0]) - 1, 1)

    def fits(rows: int) -> bool:
        return chain.inner_bytes(rows) <= cache * (_CACHE_SHARE if rows > least else 1)

    return list(itertools.takewhile(fits, range(least, chain.middle.shape[1] + 1)))


def _best_height(heights: Sequence[int], shape: Shape, threads: int) -> int:
    """The one with the least work for the busiest thread."""

    def cost(rows: int) -> float:
        return ceil_div(shape[0] * ceil_div(shape[1], rows), threads) * (rows + _SETUP_IN_ROWS)

    return min(heights, key=cost)


def _as_bands(chain: _Chain, height: int) -> Bands:
    before, middle, after = chain
    windows, step, rows = Windows(height), middle.window.stride[0], chain.source_rows(height)
    if before:
        source = _local(middle.source, rows)
        lead = _lead(before, source, step, height)
    else:
        source, lead = windows.images(middle.source, rows, step), None
    results = windows.places(chain.ops[-1].destinations)
    if after:
        filtered = _local(middle.destinations[0], height)
        body = [
            _in_band(middle, source, [filtered], windows),
            _in_band(after, filtered.first_column(), results, windows),
        ]
    else:
        body = [_in_band(middle, source, results, windows)]
    return Bands(
        middle.shape[:2],
        height,
        body,
        windows,
        lead,
        frames=[to for to in chain.ops[-1].destinations if isinstance(to, Frame)],
        operators=sorted({operator for op in chain.ops for operator in op.operators}),
    )


def _local(whole: Destination, rows: int) -> View:
    """So many rows of one image, in a buffer of their own."""
    band = View.new(whole.buffer.dtype, (1, rows, *whole.shape[2:]))
    return replace(band, dtype=whole.dtype)


def _lead(op: Matmul, band: View, step: int, height: int) -> Lead:
    frame, windows = _as_frame(op.destinations[0]), Windows(1)
    assert frame
    buffer, shape = Buffer(frame.buffer.dtype, 0), (1, 1, *frame.shape[2:])
    row = replace(frame, buffer=buffer, shape=shape, top=0, rows=1)
    one_row = _in_band(op, windows.images(op.source), [row], windows)
    return Lead(
        one_row, windows, frame, row, band, step, kept=max(band.shape[1] - height * step, 0)
    )


def _in_band(
    op: _Layer, source: View, destinations: Sequence[Destination], windows: Windows
) -> _Layer:
    expression = expressions.substitute(op.expression, windows.images)
    assert expression is not None
    op = replace(op, source=source, expression=expression, destinations=destinations)
    if isinstance(op, Depthwise):
        return op
    return replace(op, weights=op.weights.narrow(0, 0, 1), bias=op.bias and op.bias.narrow(0, 0, 1))
