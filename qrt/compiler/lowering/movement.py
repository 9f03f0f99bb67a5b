"""Operators that move data. Most only change a View's strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qrt.cker.tensor import concatenation, padding, scatter, views
from qrt.compiler.ir.expression import look_up, values_of
from qrt.compiler.ir.values import U8
from qrt.compiler.kernels.copy import Copy, write_window
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import lowers
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacities, is_live


@lowers(views.identity, live=True)
def _identity(lower: Lowering, _: None, x: View) -> View:
    return x


@lowers(views.transpose, live=True)
def _transposed(lower: Lowering, params: views.TransposeParams, x: View) -> View:
    return lower.reshape(x, *params.shape).transpose(params.permutation)


@lowers(views.slices, live=True)
def _slices(lower: Lowering, params: views.SliceParams, x: View) -> list[View]:
    def sliced(piece: Sequence[views.Span]) -> View:
        part = x
        for axis, span in enumerate(piece):
            part = part.narrow(axis, *span)
        return lower.fitted(part)

    return list(map(sliced, params.pieces))


@lowers(views.broadcast, live=True)
def _broadcast(lower: Lowering, params: views.BroadcastParams, x: View) -> View:
    return lower.fitted(lower.reshape(x, *params.shape).broadcast_to(params.target))


@lowers(concatenation.concatenate, live=True, unsigned=True)
def _concatenate(lower: Lowering, params: concatenation.ConcatenateParams, *parts: View) -> View:
    def rescaled(x: View, table: np.ndarray | None) -> View:
        if table is None:
            return x
        return lower.compute(look_up(table[values_of(x.dtype).view(U8)], x))

    joined = [
        rescaled(lower.reshape(x, *shape), table)
        for x, shape, table in zip(parts, params.shapes, params.tables)
        if x.capacity
    ]
    return _as_update(lower, joined, params.axis) or lower.concatenate(joined, params.axis)


def _as_update(lower: Lowering, parts: Sequence[View], axis: int) -> View | None:
    """x[:i], a row and x[i + 1:] are how a converter stores a row in x. That can be in place."""
    if not is_live(part.shape[axis] for part in parts) or is_live(lower.output.shape):
        return None
    slices = [lower.reusable.originals.get(part, part) for part in parts]
    whole = replace(View.whole(slices[0].buffer, lower.output.shape), dtype=parts[0].dtype)
    if not whole.is_whole:
        return None
    result, start = lower.like(whole, whole), 0
    for part, original in zip(parts, slices):
        unchanged = whole.narrow(axis, start, part.shape[axis])
        if original != unchanged:
            target = result.narrow(axis, start, part.shape[axis])
            lower.add(Copy(replace(part, shape=target.shape), target))
        start += part.shape[axis]
    return result


@lowers(scatter.update_slice, live=True)
def _update_slice(lower: Lowering, _: None, x: View, update: View, start: View) -> View:
    """The copy of x costs nothing if nothing reads the old value afterwards."""
    result = lower.like(x, x if x.is_whole else lower.new(x.dtype, x.shape))
    lower.routine(write_window, [update, lower.plain(start)], [result])
    return result


@lowers(padding.pad, live=True)
def _pad(lower: Lowering, params: padding.PadParams, x: View) -> View:
    return lower.pad(x, params.widths, params.value.item())


@lowers(padding.mirror_pad, live=True)
def _mirror_pad(lower: Lowering, params: padding.MirrorPadParams, x: View) -> View:
    """On each axis, a concatenation with two reversed slices."""
    skipped = 0 if params.repeat_edge else 1
    for axis, (before, after) in enumerate(params.widths):
        if any(capacities((before, after))):
            head = x.narrow(axis, before - 1 + skipped, before, -1)
            tail = x.narrow(axis, x.shape[axis] - 1 - skipped, after, -1)
            x = lower.concatenate([part for part in (head, x, tail) if part.capacity], axis)
    return x


@lowers(padding.space_to_batch, live=True)
def _space_to_batch(lower: Lowering, params: padding.SpaceToBatchParams, x: View) -> View:
    return _transposed(lower, params.blocks, _pad(lower, params.padding, x))


@lowers(padding.batch_to_space, live=True)
def _batch_to_space(lower: Lowering, params: padding.BatchToSpaceParams, x: View) -> View:
    x = lower.reshape(_transposed(lower, params.blocks, x), *params.uncropped)
    for axis, crop in enumerate(params.crop[1:], 1):
        x = x.narrow(axis, crop.start, lower.output.shape[axis])
    return lower.fitted(x)
