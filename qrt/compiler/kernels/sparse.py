"""A float product with a matrix that is mostly zeros, of which only the other blocks are stored.

A block is a few neighbours in one unit's row of weights. The format is sliced ELLPACK: units go in
groups that advance together, one block each at a time, so the inner loop has several independent
sums and no branches. Units are grouped by their number of blocks, so few need padding.
"""

from __future__ import annotations

import numpy as np

from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I64
from qrt.compiler.memory.views import View
from qrt.on_demand import dataclass

_COLUMN = np.dtype(np.uint16)
MOST_BLOCK_COLUMNS = 2**16
_GROUP_SIZE = I64.itemsize // _COLUMN.itemsize  # so that one load brings a slice's columns


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    units: np.ndarray  # int64 [group, member]
    starts: np.ndarray  # int64 [group + 1]: where each group's slices begin
    columns: np.ndarray  # [slice, member]: which block of its row each one is
    blocks: np.ndarray  # [slice, member, width]

    @classmethod
    def of(cls, weights: np.ndarray, width: int) -> SparseMatrix:
        """`weights` is [unit, depth], and `width` divides its depth."""
        blocks = weights.reshape(len(weights), -1, width)
        is_kept = np.count_nonzero(blocks, axis=2) > 0
        counts = is_kept.sum(axis=1)
        # The last group is filled up with copies of its last unit.
        order = np.pad(np.argsort(counts, kind="stable"), (0, -len(counts) % _GROUP_SIZE), "edge")
        units = order.reshape(-1, _GROUP_SIZE).astype(I64)
        lengths = counts[units[:, -1]].clip(min=1)  # The kernel's loop is never empty.
        starts = np.append(0, lengths.cumsum()).astype(I64)

        ranks, columns = np.nonzero(is_kept[order])
        groups, members = np.divmod(ranks, _GROUP_SIZE)
        slices = starts[groups] + (is_kept.cumsum(axis=1) - 1)[order[ranks], columns]
        shape = (starts[-1], _GROUP_SIZE)
        matrix = cls(units, starts, np.zeros(shape, _COLUMN), np.zeros((*shape, width), F32))
        matrix.columns[slices, members] = columns
        matrix.blocks[slices, members] = blocks[order[ranks], columns]
        return matrix


def cycles_per_block(rows: int, width: int, lanes: int) -> float:
    """For one tile. A block loads its weights and each register of inputs, two loads a cycle."""
    return (2 + max(rows * width / lanes, 1)) / 2


def sparse_product(matrix: SparseMatrix, k: Kernel, x: View, sums: View) -> None:
    """From [tile, block column, row, width] to [tile, unit, row].

    In that layout, the inputs that a block meets in all the rows of a tile are one vector.
    """
    assume.dense(x, sums)
    (tiles, _, rows, width), groups = x.shape, len(matrix.units)
    lanes = rows * width
    units, starts, blocks = map(k.table, (matrix.units, matrix.starts, matrix.blocks))
    columns = k.table(matrix.columns).view(I64)
    cycles = cycles_per_block(rows, width, k.isa.lanes) * matrix.columns.size / groups
    for tile, group in k.share(tiles, groups, cycles=cycles):
        inputs, totals = k.at(x, (tile,)), [k.constant(0, F32, lanes)] * _GROUP_SIZE
        for at in k.range((starts + group).load(), (starts + group + 1).load(), 1, totals):
            packed, own_blocks = (columns + at).load(), blocks + at * (_GROUP_SIZE * width)
            for member, total in enumerate(totals):
                column = (packed >> (8 * _COLUMN.itemsize * member)) & (MOST_BLOCK_COLUMNS - 1)
                weights = (own_blocks + member * width).load(width).shuffle([*range(width)] * rows)
                totals[member] = (inputs + column * lanes).load(lanes).multiply_add(weights, total)
        for member, total in enumerate(totals):
            while total.lanes > rows:  # A row's sum is spread over neighbouring lanes.
                even, odd = (total.shuffle(range(first, total.lanes, 2)) for first in (0, 1))
                total = even + odd
            k.at(sums, (tile, (units + group * _GROUP_SIZE + member).load())).store(total)
