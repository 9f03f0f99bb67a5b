"""Loops for cores with few registers: addresses that move, and sizes that are loaded where needed.

From indices, LLVM derives a register for each multiple of a stride, and then spills them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I32, U8, Index, Pointer, Value, type_name
from qrt.compiler.memory.views import Buffer, ceil_div


class Sizes:
    """As Loaded numbers, but each is loaded where it is asked for, and holds no register before."""

    def __init__(self, k: Kernel) -> None:
        self._k, self._numbers = k, list[int]()
        self._buffer = Buffer.of(np.zeros(0, I32))

    def __call__(self, number: int) -> Value:
        entry = self._k.pointer(self._buffer) + len(self._numbers)
        self._numbers.append(number)
        self._buffer.data, self._buffer.size = np.array(self._numbers, I32), len(self._numbers)
        return entry.load()


def past(pointer: Pointer, nbytes: Index) -> Pointer:
    """So many bytes further, which must be whole elements."""
    return (pointer.view(U8) + nbytes).view(pointer.dtype).aligned(pointer.dtype.itemsize)


class Cursor:
    """An address that a loop carries, and the bytes from one of the loop's items to the next."""

    def __init__(self, start: Pointer, stride: Index) -> None:
        k = self._k = start.code
        self.address = [k.value(f"ptrtoint {start} to {type_name(k.index_type)}", k.index_type)]
        self._dtype, self._stride = start.dtype, stride

    @property
    def pointer(self) -> Pointer:
        name = self._k.name(f"inttoptr {self.address[0]} to ptr")
        return Pointer(self._k, name, self._dtype, alignment=self._dtype.itemsize)

    def advance(self, items: Index = 1) -> None:
        moved = self.address[0] + (self._stride if items == 1 else self._stride * items)
        if isinstance(self._stride, Value):  # or LLVM regroups the additions, and makes more
            moved = self._k.value(f"freeze {moved}", moved.dtype)
        self.address[0] = moved

    def take(self) -> Pointer:
        """The present item. It moves on to the next."""
        pointer = self.pointer
        self.advance()
        return pointer

    def take_several(self, count: int) -> list[Pointer]:
        """In twos, since a load or a store can add one stride for free."""
        pointers: list[Pointer] = []
        for taken in range(0, count, 2):
            first, items = self.pointer, min(count - taken, 2)
            pointers += [first, past(first, self._stride)][:items]
            self.advance(items)
        return pointers


def walk(
    k: Kernel, turns: Index, *cursors: Cursor, carry: list[Value] | None = None
) -> Iterator[Value]:
    """A loop of at least one turn, whose body moves the cursors. It gives the turns that follow."""
    if turns == 1:
        yield k.constant(0, k.index_type)
        return
    left = [turns if isinstance(turns, Value) else k.constant(turns, k.index_type)]
    with k.repeat(left, carry or [], *(cursor.address for cursor in cursors)) as again:
        left[0] -= 1
        yield left[0]
        again(left[0].differs(0))


def cover(
    k: Kernel, size: Callable[[int], Index], count: int, step: int, *cursors: Cursor
) -> Iterator[None]:
    """A loop over `count` items, whose body moves each cursor on by `step` of them.

    A last turn that would overhang steps back, and does some work twice.
    """
    overhang = -count % step
    for following in walk(k, size(ceil_div(count, step)), *cursors):
        yield
        if overhang:
            addresses = [cursor.address[0] for cursor in cursors]
            with k.when(following.equals(1), addresses):
                back = size(-overhang)
                for at, cursor in enumerate(cursors):
                    cursor.advance(back)
                    addresses[at] = cursor.address[0]
            for cursor, address in zip(cursors, addresses):
                cursor.address[0] = address
