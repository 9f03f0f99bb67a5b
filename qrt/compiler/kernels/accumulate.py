"""Kernels that accumulate in a fixed order: running sums, and updates at computed indices."""

from __future__ import annotations

from collections.abc import Callable

from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.scalar import load, store
from qrt.compiler.ir.values import I64, Value, next_power_of_two
from qrt.compiler.kernels.checks import Fault
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity

_CYCLES_PER_TERM = 4  # an addition's latency


def running_sum(exclusive: bool, k: Kernel, source: View, target: View) -> None:
    """Along the middle axis of [outer, count, inner]."""
    assume.contiguous(source, target)
    outer, count, inner = source.shape
    columns = min(capacity(inner), k.isa.lanes)
    lanes = next_power_of_two(columns)
    cycles = _CYCLES_PER_TERM * capacity(count)
    for row, column in k.tiles((outer, inner), (1, columns), cycles):
        total = [k.constant(0, source.dtype, lanes)]
        for at in k.range(0, count, 1, total):
            before = total[0]
            total[0] = before + load(k, source, row, at, column, lanes=lanes)
            store(
                k, target, row, at, column, value=before if exclusive else total[0], count=columns
            )


def ascending_rows(fault: Fault, k: Kernel, ids: View, rows: View, status: View) -> None:
    """Copy ids that ascend from 0. Any other is a fault, and is -1 if it is out of range."""
    for _ in k.share(1, cycles=_CYCLES_PER_TERM * ids.capacity):
        last, before = load(k, ids, ids.size - 1), [k.constant(0, ids.dtype)]
        for n in k.range(0, ids.size, 1, before):
            row = load(k, ids, n)
            fault.report(k, row < before[0])
            store(k, rows, n, value=((row < 0) | (row > last)).select(-1, row).astype(rows.dtype))
            before[0] = row


def scatter(
    combine: Callable[[Value, Value], Value],
    k: Kernel,
    initial: View,
    rows: View,
    updates: View,
    target: View,
) -> None:
    """Fill the target with `initial`, then combine each update into target[rows[n]].

    `rows` have been checked against the target. A negative one leaves its update out.
    """
    assume.contiguous(updates)
    assume.dense(target)
    count, width = updates.shape
    lanes = k.isa.lanes
    for _ in k.share(1, cycles=target.capacity / lanes + updates.capacity):
        flat, first = target.regrouped(target.size), load(k, initial).splat(lanes)
        for at in k.cover(target.size, lanes):
            store(k, flat, at, value=first, count=min(lanes, target.capacity))
        for n in k.range(0, count):
            row = load(k, rows, n).astype(I64)
            with k.when(row >= 0):
                # Pieces must not overlap, as they may elsewhere, or an update would count twice.
                whole = width // lanes * lanes
                for start, stop, size in ((0, whole, lanes), (whole, width, width - whole)):
                    for at in k.range(start, stop, size) if size else ():
                        old = load(k, target, row, at, lanes=lanes)
                        new = combine(old, load(k, updates, n, at, lanes=lanes))
                        store(k, target, row, at, value=new, count=size)
