"""Variables, loops and element access for kernels whose control flow depends on their data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, I64, Index, Operand, Value
from qrt.compiler.memory.views import View
from qrt.compiler.targets.portable import with_sign


class Local:
    """A scalar variable. It lives in scratch memory, so any branch or loop may assign to it."""

    def __init__(self, k: Kernel, initial: Operand) -> None:
        """A plain number makes an int64."""
        self._k, (value,) = k, k.alike(initial)
        self._pointer = k.scratch(value.dtype, 1)
        self._pointer.store(value)

    @property
    def value(self) -> Value:
        return self._pointer.load()

    @value.setter
    def value(self, value: Value) -> None:
        self._pointer.store(value.astype(self._pointer.dtype))


@contextlib.contextmanager
def while_loop(k: Kernel, condition: Callable[[], Value]) -> Iterator[None]:
    """`condition` emits the test, and is called for the loop's entry and for its end."""
    with k.when(condition()), k.repeat() as again:
        yield
        again(condition())


def each(k: Kernel, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
    """A loop that may be empty, and whose index is always a Value."""
    first, end = k.alike(start, stop)
    with k.when(first < end):
        for index in k.range(first, end, step):
            assert isinstance(index, Value)
            yield index


def load(k: Kernel, view: View, *coordinates: Index, lanes: int = 1) -> Value:
    """An element and its neighbours in memory, with the view's own sign."""
    return with_sign(k.at(view, coordinates).load(lanes), view.dtype)


def store(k: Kernel, view: View, *coordinates: Index, value: Value, count: int = 1) -> None:
    k.at(view, coordinates).store(with_sign(value, view.buffer.dtype), count)


def any_lane(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    like = mask.code.constant(False, BOOL)
    return mask.code.call(f"llvm.vector.reduce.or.{mask.suffix}", like, mask)


def lanes_below(k: Kernel, count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes. `count` is not negative, and may exceed `lanes`."""
    numbers = np.arange(lanes, dtype=np.int32)
    return k.constant(numbers, numbers.dtype) < count.minimum(lanes).astype(numbers.dtype)


def pack_pair(high: Value, low: Value) -> Value:
    """Two 32-bit integers in an int64, which then orders by `high` first."""
    return (high.astype(I64) << 32) | (low.astype(I64) & 0xFFFFFFFF)
