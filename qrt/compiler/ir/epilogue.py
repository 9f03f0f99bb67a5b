"""Writing a tile through its epilogue: in a loop, where unrolling would only be more code."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qrt.compiler.ir import costs
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Expression
from qrt.compiler.ir.tile import Destination, Piece, Tile
from qrt.compiler.ir.values import Index, Value

_LEAST_COST_TO_LOOP = costs.QUANTIZE  # of an epilogue that hides a trip through memory
_LONGEST_PERIOD = 4  # in vectors; a tile has no more registers of channels than that


class Vector(NamedTuple):
    """Results on their way into the epilogue, and where its lanes belong."""

    computed: Value
    pieces: Sequence[Piece]


class _Repetition(NamedTuple):
    """Each turn writes vectors like the first `period`, but `shift` further in the tile."""

    period: int
    turns: int
    shift: tuple[int, ...]


def write_vectors(
    tile: Tile,
    expression: Expression,
    destinations: Sequence[Destination],
    vectors: Iterable[Vector],
) -> None:
    """Vectors that repeat at a fixed shift go to scratch, and one loop takes them from there."""

    def write(tile: Tile, vector: Vector) -> None:
        computed = vector.computed
        tile.write(expression, destinations, vector.pieces, computed.lanes, computed)

    if expressions.cost(expression) < _LEAST_COST_TO_LOOP:
        for vector in vectors:  # Each is computed only now, which keeps few registers in use.
            write(tile, vector)
        return
    k, rest = tile.k, list(vectors)
    while rest:
        period, turns, shift = _best_repetition(rest)
        if turns == 1:
            write(tile, rest.pop(0))
            continue
        looped, rest = rest[: period * turns], rest[period * turns :]
        pitch = max(vector.computed.lanes for vector in looped)
        scratch = k.scratch(looped[0].computed.dtype, len(looped) * pitch)
        for at, vector in enumerate(looped):
            (scratch + at * pitch).store(vector.computed)
        for turn in k.range(0, turns):
            moved = Tile(k, _shifted(tile.corner, turn, shift))
            first = scratch + turn * (period * pitch)
            for at, (computed, pieces) in enumerate(looped[:period]):
                write(moved, Vector((first + at * pitch).load(computed.lanes), pieces))


def _shifted(corner: Sequence[Index], turn: Index, shift: Sequence[int]) -> list[Index]:
    steps = [0] * (len(corner) - len(shift)) + list(shift)
    return [turn * step + at if step else at for at, step in zip(corner, steps)]


def _best_repetition(vectors: Sequence[Vector]) -> _Repetition:
    """The one that saves the most copies of the epilogue."""
    found = [_Repetition(1, 1, ())]
    for period in range(1, min(_LONGEST_PERIOD, len(vectors) // 2) + 1):
        first, later = vectors[0].pieces[0], vectors[period].pieces[0]
        shift, length = tuple(map(operator.sub, later.delta, first.delta)), period
        while length < len(vectors) and _follows(vectors[length - period], vectors[length], shift):
            length += 1
        found.append(_Repetition(period, length // period, shift))
    return max(found, key=lambda repetition: repetition.period * (repetition.turns - 1))


def _follows(earlier: Vector, later: Vector, shift: Sequence[int]) -> bool:
    moved = [
        piece._replace(delta=tuple(map(operator.add, piece.delta, shift)))
        for piece in earlier.pieces
    ]
    return earlier.computed.lanes == later.computed.lanes and moved == later.pieces
