"""Copies that read no byte beyond their source, which may be state or part of a mapped file."""

from __future__ import annotations

from qrt.jit.ir.builder import I64, U64, Pointer, next_power_of_two, offset_of
from qrt.jit.ir.kernel import Kernel
from qrt.jit.targets.portable import with_sign
from qrt.plan.memory import View


def _copy_row(k: Kernel, source: Pointer, target: Pointer, length: int) -> None:
    lanes = min(k.isa.vector_bytes // source.dtype.itemsize, next_power_of_two(length + 1) // 2)
    for at in k.cover(length, lanes):
        (target + at).store(with_sign((source + at).load(lanes), target.dtype))


def copy_exactly(k: Kernel, source: View, target: View) -> None:
    """Both are dense."""
    for _ in k.share(1, cycles=source.size / k.isa.lanes):
        _copy_row(k, k.at(source), k.at(target), source.size)


def take(
    fault: int, k: Kernel, source: View, indices: View, target: View, status: View | None = None
) -> None:
    """target[batch, outer, n] = source[batch, outer, *indices[batch, n]], which are rows.

    An index outside its axis reads row 0, and is noted in `status`, after `fault`. Without
    a status, the indices are constants that have been checked.
    """
    *grid, length = target.shape
    cycles = 4 + length * source.dtype.itemsize / k.isa.vector_bytes
    for batch, outer, n in k.tiles(tuple(grid), (1, 1, 1), cycles):
        coordinates = []
        for axis, size in enumerate(source.shape[2:-1]):
            index = k.at(indices, (batch, n, axis)).load().astype(I64)
            if status:
                outside = index.view(U64) >= size
                with k.when(outside):
                    for at, note in enumerate(k.alike(fault, index, size)):
                        k.at(status, (at,)).store(note)
                index = outside.select(0, index)
            coordinates.append(index)
        row = k.at(source, (batch, outer)) + offset_of(coordinates, source.strides[2:])
        _copy_row(k, row, k.at(target, (batch, outer, n)), length)
