"""Copying rows that indices pick."""

from __future__ import annotations

from qrt.jit.builder import I64, U64, next_power_of_two, offset_of
from qrt.jit.isa.portable import with_sign
from qrt.jit.kernel import Kernel
from qrt.jit.memory import View


def take(fault: int, k: Kernel, source: View, indices: View, target: View, status: View) -> None:
    """target[batch, outer, n] = source[batch, outer, *indices[batch, n]], which are rows.

    An index outside its axis reads row 0, and leaves `fault` in `status`. Reads are exact, so
    the source may be a table in a mapped file.
    """
    *grid, length = target.shape
    lanes = min(k.isa.vector_bytes // source.dtype.itemsize, next_power_of_two(length + 1) // 2)
    for batch, outer, n in k.tiles(tuple(grid), (1, 1, 1), cycles=4 + length / lanes):
        coordinates = []
        for axis, size in enumerate(source.shape[2:-1]):
            index = k.at(indices, (batch, n, axis)).load().astype(I64)
            outside = index.view(U64) >= size
            with k.when(outside):
                k.at(status).store(fault)
            coordinates.append(outside.select(0, index))
        row = k.at(source, (batch, outer)) + offset_of(coordinates, source.strides[2:])
        copy = k.at(target, (batch, outer, n))
        for at in k.cover(length, lanes):
            (copy + at).store(with_sign((row + at).load(lanes), copy.dtype))
