"""Run neighbouring steps that work row by row as one, over bands of rows that stay in cache.

Layer norm, softmax and dynamic-range quantization each pass over their rows several times.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from qrt.compiler.ir import expression as expressions
from qrt.compiler.kernels.bands import Bands, Windows
from qrt.compiler.kernels.elementwise import Map, Writer
from qrt.compiler.kernels.reduce import Reduce
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.steps import Step
from qrt.compiler.targets import Isa

_BAND_BYTES = 12 << 10  # of the widest tensor, so that a few such fit in the L1 cache
_LEAST_BANDS = 4
_LOWEST_BAND = 4  # rows, which share the work that a band does once


def band_rows(steps: Sequence[Step], outputs: Collection[Buffer], isa: Isa) -> list[Step]:
    users = Counter([*outputs, *(buffer for step in steps for buffer in _buffers(step))])
    banded: list[Step] = []
    at = 0
    while at < len(steps):
        run = _longest_run(steps, at)
        bands = _as_bands(run, users, isa) if len(run) > 1 else None
        count = max(len(run), 1)
        banded += [bands] if bands else steps[at : at + count]
        at += count
    return banded


def _buffers(step: Step) -> set[Buffer]:
    return {*step.reads(), *step.writes()}


def _longest_run(steps: Sequence[Step], first: int) -> list[Writer]:
    """From a reduction of rows on, the steps that need only their own rows of what the run makes.

    They are given with the rows as their first axis.
    """
    start = steps[first]
    if not isinstance(start, Reduce) or start.shape[-1] != 1 or start.uses_extents:
        return []
    rows, run = math.prod(start.shape), list[Writer]()
    written, touched = set[Buffer](), set[Buffer]()
    for at in range(first, len(steps)):
        op = _by_rows(steps[at], rows)
        if op is None or not touched.isdisjoint(op.writes()):
            break
        written.update(op.writes())
        if not all(_stays_in_its_row(x) for x in _views(op) if x.buffer in written):
            break
        touched |= _buffers(op)
        run.append(op)
    return run


def _by_rows(step: Step, rows: int) -> Writer | None:
    """The same Map or Reduce, with views of [row, column] or terms of [row, count, 1]."""
    if not isinstance(step, Map | Reduce) or step.uses_extents:
        return None
    if not all(isinstance(to, View) and not to.buffer.outlasts_the_run for to in step.destinations):
        return None
    columns, remainder = divmod(math.prod(step.shape), rows)
    if remainder or (isinstance(step, Reduce) and (columns, step.shape[-1]) != (1, 1)):
        return None
    if (reshaped := step.reshaped((rows, columns))) is None:
        return None
    op = replace(step, expression=reshaped[0], destinations=reshaped[1])
    if isinstance(op, Map):
        return op
    terms = expressions.substitute(op.terms, lambda view: view.reshape((rows, op.count, 1)))
    return replace(op, terms=terms) if terms else None


def _views(op: Writer) -> list[View]:
    terms = expressions.views(op.terms) if isinstance(op, Reduce) else []
    return [*terms, *op.views()]


def _stays_in_its_row(view: View) -> bool:
    """Whether row n of the view lies in the nth of as many equal parts of its buffer."""
    rows, pitch = view.shape[0], view.strides[0]
    last = view.offset + (view.shape[1] - 1) * view.strides[1]
    return rows * pitch == view.buffer.size and 0 <= view.offset <= last < pitch


def _as_bands(run: Sequence[Writer], users: Counter[Buffer], isa: Isa) -> Bands | None:
    rows = run[0].shape[0]
    widest = max(x.shape[1] * x.dtype.itemsize for op in run for x in _views(op))
    tiles = 1 if isa.prefers_size else max(_BAND_BYTES // (widest * isa.lanes), 1)
    height = tiles * isa.lanes  # A Reduce's tile is so high.
    while height > _LOWEST_BAND and height * widest > 2 * _BAND_BYTES:
        height //= 2
    if rows < _LEAST_BANDS * height:
        return None
    inside = Counter(buffer for op in run for buffer in _buffers(op))
    local = {
        buffer: Buffer(buffer.dtype, buffer.size // rows * height)
        for op in run
        for buffer in op.writes()
        if inside[buffer] == users[buffer]
    }
    windows, bands = Windows(height), dict[View, View]()
    written = {buffer for op in run for buffer in op.writes()}

    def band(view: View) -> View:
        own = replace(view, shape=(height, *view.shape[1:]))
        if view.buffer in local:
            return replace(own, buffer=local[view.buffer])
        if view.buffer not in written:
            return windows.band(view, 0)
        # All the views of a result share one window, so that its readers depend on its writer.
        whole = View.whole(view.buffer, (rows, view.strides[0]))
        if whole not in bands:
            bands[whole] = windows.band(whole, 0)
        return replace(own, buffer=bands[whole].buffer)

    body = [_with_views(op, band) for op in run]
    operators = sorted({operator for op in run for operator in op.operators})
    return Bands((rows,), height, body, windows, operators=operators)


def _with_views(op: Writer, change: Callable[[View], View]) -> Writer:
    if isinstance(op, Reduce):
        op = replace(op, terms=expressions.substitute(op.terms, change) or op.terms)
    return replace(
        op,
        expression=expressions.substitute(op.expression, change) or op.expression,
        destinations=[change(to) for to in op.destinations if isinstance(to, View)],
    )
