"""Choose each Op's tiles, and pack its constant operands now, once for the model."""

from __future__ import annotations

from collections.abc import Sequence

from qrt.bundle.spaces import Space
from qrt.compiler.ir.kernel import Foldable, Op
from qrt.compiler.pool import Pool
from qrt.compiler.steps import Step
from qrt.compiler.targets import Isa
from qrt.mapping import release_pages_behind


def pack(steps: Sequence[Step], isa: Isa, pool: Pool) -> list[Step]:
    packed: list[Step] = []
    for step in steps:
        for part in step.tiled(isa) if isinstance(step, Op) else [step]:
            part.operators, part.uses_extents = step.operators, step.uses_extents
            if isinstance(part, Foldable) and part.source.is_constant:
                _fold(part, pool)
            else:
                packed.append(part)
    return packed


def _fold(op: Foldable, pool: Pool) -> None:
    """Its target becomes a constant, which the pool computes unless it has it already."""
    buffer, source = op.target.buffer, op.source.values()
    buffer.name = pool.add(source, repr(op.layout), op.fold)
    buffer.space = Space.CONSTANT
    release_pages_behind(source)  # or the file's weights would be resident beside the packed ones
