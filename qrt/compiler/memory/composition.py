"""Looking through a tensor to what it was made from, by composing the strides of two views."""

from __future__ import annotations

import math
from dataclasses import replace

from qrt.compiler.memory.views import View, merge_axes
from qrt.graph.extents import capacities, is_live


class NeedsSplit(Exception):
    """An axis has no single stride, but would have two as [size / inner, inner]."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def memory_order(view: View) -> list[int]:
    """Its axes by falling stride, after those of size 1, whose strides mean nothing."""
    sizes = capacities(view.shape)
    return sorted(
        range(len(sizes)), key=lambda at: -view.strides[at] if sizes[at] > 1 else -math.inf
    )


def compose(view: View, result: View, operand: View) -> View | None:
    """The elements of `operand` that correspond to those of `view`, in `view`'s shape.

    `view` lies in the buffer that `result` fills, and `operand` has `result`'s shape. None if no
    strides describe them, whatever is split.
    """
    axes = memory_order(result)
    result, operand = result.transpose(axes), operand.transpose(axes)
    if not result.is_whole or is_live([view.offset]) or min(view.strides, default=0) < 0:
        return None
    sizes, (own, theirs) = merge_axes(capacities(result.shape), [result.strides, operand.strides])
    first = [view.offset // stride % size for size, stride in zip(sizes, own)]
    last, strides = first.copy(), []
    for axis, (count, stride) in enumerate(zip(capacities(view.shape), view.strides)):
        if count == 1 or stride == 0:
            strides.append(0)
            continue
        along = next(at for at, unit in enumerate(own) if unit <= stride)
        step, remainder = divmod(stride, own[along])
        if remainder:
            return None
        if step * (count - 1) >= sizes[along]:
            inner, remainder = divmod(sizes[along], step)
            if remainder or count % inner or is_live([view.shape[axis]]):
                return None
            raise NeedsSplit(axis, inner)
        last[along] += step * (count - 1)
        strides.append(step * theirs[along])
    if any(reached >= size for reached, size in zip(last, sizes)):
        return None
    offset = operand.offset + sum(map(math.prod, zip(first, theirs)))
    return replace(operand, shape=view.shape, strides=tuple(strides), offset=offset)


def split(view: View, axis: int, inner: int) -> View:
    """With one axis as two, of which the second has the size `inner`."""
    shape, strides = list(view.shape), list(view.strides)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    strides[axis : axis + 1] = strides[axis] * inner, strides[axis]
    return replace(view, shape=tuple(shape), strides=tuple(strides))
