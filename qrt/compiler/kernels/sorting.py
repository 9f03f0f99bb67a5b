"""Sorting and searching. Sorts move entries: int64 with an order key above an element's index."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from qrt.compiler.ir import assume
from qrt.compiler.ir.functions import sign_mask
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.scalar import (
    Local,
    any_lane,
    each,
    lanes_below,
    load,
    pack_pair,
    store,
    while_loop,
)
from qrt.compiler.ir.values import F32, I32, I64, Index, Pointer, Value, next_power_of_two
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity

LOWEST_KEY = int(np.iinfo(I32).min)
_LOWEST_ENTRY = int(np.iinfo(I64).min)
_RUN = 16  # entries that are sorted by counting, before any are merged
_CYCLES_PER_MERGE = 8  # for each entry, in each pass


def order_key(x: Value) -> Value:
    """An int32 that orders as x does. Both zeros get one key, and NaN the lowest."""
    if x.dtype != F32:
        return x.astype(I32)
    bits = x.view(I32)
    magnitude, sign = abs(x).view(I32), sign_mask(bits)
    return x.equals(x).select((magnitude ^ sign) - sign, LOWEST_KEY)


def top_k(k: Kernel, source: View, values: View, indices: View) -> None:
    """The largest values of each row, in descending order. Of equals the first wins.

    Candidates collect in a buffer of twice the wanted number. When it is full, it is sorted and
    cut, and the last one kept is the threshold for the rest of the row. Soon most registers hold
    nothing above the threshold, and cost one comparison.
    """
    assume.contiguous(source)
    (rows, length), wanted, lanes = source.shape, values.shape[1], k.isa.lanes
    full, longest = max(2 * capacity(wanted), _RUN), capacity(length)
    most_entries = min(full, longest) + lanes + _RUN
    entries, spare = k.scratch(I64, most_entries), k.scratch(I64, most_entries)
    cycles = longest + _CYCLES_PER_MERGE * capacity(wanted) * math.log2(full)
    for (row,) in k.share(rows, cycles=cycles):
        position, count, threshold = Local(k, 0), Local(k, 0), Local(k, _LOWEST_ENTRY)
        with k.repeat() as again:
            with while_loop(k, lambda: (position.value < length) & (count.value < full)):  # noqa: B023
                _collect(k, source, row, position.value, threshold.value, entries, count)
                position.value += lanes
            _sort_descending(k, entries, spare, count.value, wanted, min(full + lanes, longest))
            count.value = count.value.minimum(wanted)
            threshold.value = (entries + (count.value - 1).maximum(0)).load()
            again(position.value < length)
        for at in k.range(0, wanted):
            index = ~(entries + at).load().astype(I32)
            store(k, indices, row, at, value=index.astype(indices.dtype))
            store(k, values, row, at, value=load(k, source, row, index.astype(I64)))


def _collect(
    k: Kernel,
    source: View,
    row: Index,
    start: Value,
    threshold: Value,
    entries: Pointer,
    count: Local,
) -> None:
    """Append those of one register's elements whose entries exceed the threshold."""
    lanes, length = k.isa.lanes, source.shape[1]
    keys = order_key(load(k, source, row, start, lanes=lanes))
    is_inside = lanes_below(k, k.alike(length)[0] - start, lanes)
    # A later element loses a tie, so an equal key counts only while there is no threshold yet.
    is_better = (keys > (threshold >> 32).astype(I32)) | threshold.equals(_LOWEST_ENTRY)
    is_candidate = is_better & is_inside
    with k.when(any_lane(is_candidate)):
        end, advances = count.value, is_candidate.astype(I32)
        for lane in range(lanes):  # Without branches: each is written, and only candidates stay.
            (entries + end).store(pack_pair(keys.lane(lane), ~(start + lane)))
            end += advances.lane(lane).astype(I64)
        count.value = end


def _sort_descending(
    k: Kernel, entries: Pointer, spare: Pointer, count: Value, wanted: int, most: int
) -> None:
    """A merge sort of at most `most` distinct entries, of which the first `wanted` end up right."""
    run = min(_RUN, max(next_power_of_two(most), 2))
    (entries + count).store(_LOWEST_ENTRY, run)
    for start in each(k, 0, count, run):
        _sort_run(k, entries + start, run)
    if most <= run:
        return
    width = Local(k, run)
    with while_loop(k, lambda: width.value < count):  # two passes, to end where it began
        _merge_runs(k, entries, spare, count, width.value, wanted)
        _merge_runs(k, spare, entries, count, width.value * 2, wanted)
        width.value *= 4


def _sort_run(k: Kernel, run: Pointer, size: int) -> None:
    """An entry's place is the number of larger ones. Padding all goes to one place after them."""
    entries, scalars = run.load(size), [(run + at).load() for at in range(size)]
    places = functools.reduce(operator.add, ((entries < x).astype(I64) for x in scalars))
    for at, entry in enumerate(scalars):
        (run + places.lane(at)).store(entry)


def _merge_runs(
    k: Kernel, source: Pointer, target: Pointer, count: Value, width: Value, wanted: int
) -> None:
    """Merge neighbouring runs without branches. Each gives its first `wanted` entries only."""
    start = Local(k, 0)
    with while_loop(k, lambda: start.value < count):
        first = start.value
        middle, end = (first + width).minimum(count), (first + width * 2).minimum(count)
        heads = [first, middle]
        for at in k.range(first, end.minimum(first + wanted), 1, heads):
            left, right = heads
            a = (left < middle).select((source + left).load(), _LOWEST_ENTRY)
            b = (right < end).select((source + right).load(), _LOWEST_ENTRY)
            takes_left = (a > b).astype(I64)
            (target + at).store(a.maximum(b))
            heads[:] = left + takes_left, right + (1 - takes_left)
        start.value = end


class Heap:
    """A binary heap with the smallest entry on top.

    It moves entries exactly as Python's heapq and C++'s priority queues do. That matters where
    only keys are compared, since it settles the order in which equal keys come out.
    """

    def __init__(self, k: Kernel, entries: Pointer, compares_indices: bool) -> None:
        """`entries` has room for one more than the heap will hold."""
        self._k, self._entries, self._compares_indices = k, entries, compares_indices
        self.size = Local(k, 0)

    @property
    def top(self) -> Value:
        return self._entries.load()

    def push(self, entry: Value) -> None:
        self._sift_up(self.size.value, entry, 0)
        self.size.value += 1

    def pop(self) -> Value:
        top = self.top
        self.size.value -= 1
        self.replace(0, (self._entries + self.size.value).load())
        return top

    def append(self, entry: Value) -> None:
        """Without ordering it: `heapify` must follow."""
        (self._entries + self.size.value).store(entry)
        self.size.value += 1

    def heapify(self) -> None:
        parents = self.size.value >> 1
        for done in each(self._k, 0, parents):
            at = parents - 1 - done
            self.replace(at, (self._entries + at).load())

    def replace(self, at: Index, entry: Value) -> None:
        """Move the hole down to a leaf along the smaller children, then let the entry rise."""
        hole, size = Local(self._k, at), self.size.value
        with while_loop(self._k, lambda: hole.value * 2 + 1 < size):
            left = hole.value * 2 + 1
            a, b = (self._entries + left).load(), (self._entries + left + 1).load()
            goes_right = (left + 1 < size) & ~self._is_less(a, b)
            (self._entries + hole.value).store(goes_right.select(b, a))
            hole.value = left + goes_right.astype(I64)
        self._sift_up(hole.value, entry, at)

    def _sift_up(self, at: Value, entry: Value, highest: Index) -> None:
        hole = Local(self._k, at)

        def parent() -> Value:
            return ((hole.value - 1) >> 1).maximum(0)

        def rises() -> Value:
            return (hole.value > highest) & self._is_less(entry, (self._entries + parent()).load())

        with while_loop(self._k, rises):
            (self._entries + hole.value).store((self._entries + parent()).load())
            hole.value = parent()
        (self._entries + hole.value).store(entry)

    def _is_less(self, a: Value, b: Value) -> Value:
        return a < b if self._compares_indices else (a >> 32) < (b >> 32)


def search_sorted(after_equals: bool, k: Kernel, tables: View, wanted: View, places: View) -> None:
    """np.searchsorted, with a table for each row of `wanted`. NaN goes last if `after_equals`."""
    size = tables.shape[1]
    for row, at in k.tiles(wanted.shape, (1, 1), cycles=_CYCLES_PER_MERGE * size.bit_length()):
        x, place = load(k, wanted, row, at), k.constant(0, I64)
        for bit in reversed(range(size.bit_length())):
            further = (place + 2**bit).minimum(size)
            passed = load(k, tables, row, further - 1)
            place = (~(x < passed) if after_equals else passed < x).select(further, place)
        store(k, places, row, at, value=place.astype(places.dtype))
