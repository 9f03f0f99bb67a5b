"""A loop over time steps, whose body is made of the other Ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qrt.compiler.ir.kernel import Foldable, Kernel, Op
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.targets import Isa
from qrt.on_demand import dataclass


@dataclass(eq=False)
class Scan(Op):
    count: int
    body: Sequence[Op]
    sequences: Mapping[
        Buffer, View
    ]  # in each iteration, the buffer stands for that row of the view

    def reads(self) -> list[Buffer]:
        return [self._behind(buffer) for op in self.body for buffer in op.reads()]

    def writes(self) -> list[Buffer]:
        return [self._behind(buffer) for op in self.body for buffer in op.writes()]

    def _behind(self, buffer: Buffer) -> Buffer:
        return self.sequences[buffer].buffer if buffer in self.sequences else buffer

    def tiled(self, isa: Isa) -> list[Op]:
        packs, body = tiled_body(self.body, isa)
        return [*packs, replace(self, body=body)]

    def emit(self, k: Kernel) -> None:
        for time in k.in_sequence(self.count):
            for buffer, sequence in self.sequences.items():
                k.alias(buffer, k.at(sequence, (time,)))
            for op in self.body:
                op.emit(k)


def tiled_body(body: Sequence[Op], isa: Isa) -> tuple[list[Op], list[Op]]:
    """The Ops that pack a loop's constants, which go ahead of it, and those that stay inside."""
    tiled = [part for op in body for part in op.tiled(isa)]
    packs: list[Op] = [op for op in tiled if isinstance(op, Foldable) and op.source.is_constant]
    return packs, [op for op in tiled if op not in packs]
