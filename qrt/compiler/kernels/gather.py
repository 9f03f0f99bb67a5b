"""Rows by index. It reads no byte beyond them, so a table can stay in the model's mapped file."""

from __future__ import annotations

from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I64, U64, offset_of
from qrt.compiler.kernels.checks import Fault
from qrt.compiler.kernels.copy import copy_row, row_cycles
from qrt.compiler.memory.views import View


def take(
    fault: Fault | None, k: Kernel, source: View, indices: View, target: View, *_: View
) -> None:
    """target[batch, outer, *n] = source[batch, outer, *indices[batch, *n]], which are rows.

    Without a `fault` to report, the indices are constants that have been checked.
    """
    assume.contiguous(source, target)
    *grid, length = target.shape
    for batch, outer, *n in k.tiles(tuple(grid), (1,) * len(grid), row_cycles(k, source, length)):
        coordinates = []
        for axis, size in enumerate(source.shape[2:-1]):
            index = k.at(indices, (batch, *n, axis)).load().astype(I64)
            if fault:
                outside = index.view(U64) >= size
                fault.report(k, outside, index, size)
                index = outside.select(0, index)
            coordinates.append(index)
        row = k.at(source, (batch, outer)) + offset_of(coordinates, source.strides[2:])
        copy_row(k, row, k.at(target, (batch, outer, *n)), length)
