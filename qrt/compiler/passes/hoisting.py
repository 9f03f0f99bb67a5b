"""Move work that is the same in every iteration ahead of its loop."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from qrt.compiler.ir.kernel import Op
from qrt.compiler.memory.views import Buffer
from qrt.compiler.steps import Step, loops


def hoist_invariants(steps: Sequence[Step]) -> list[Step]:
    steps = list(steps)
    writers: dict[Buffer, set[Step]] = defaultdict(set)
    for step in steps:
        for buffer in step.writes():
            writers[buffer].add(step)
    # A buffer that several blocks write is carried by a loop, or is the result of a branch.
    blocks = dict(zip(steps, itertools.accumulate(step.is_barrier for step in steps)))
    merged = {buffer for buffer, own in writers.items() if len({blocks[step] for step in own}) > 1}
    movable = {step for step in steps if _is_pure(step) and merged.isdisjoint(step.writes())}
    # Inner loops come first, and reordering one moves neither end of another.
    for start, end in list(loops(steps)):
        loop = steps[start : end + 1]
        invariant = _invariant_steps(loop, movable, writers)
        steps[start : end + 1] = sorted(loop, key=lambda step: step not in invariant)
    return steps


def _invariant_steps(
    loop: Sequence[Step], movable: set[Step], writers: dict[Buffer, set[Step]]
) -> set[Step]:
    """Start from all that could move, and strike out whatever depends on a step that stays."""
    inside, moving = set(loop), movable.intersection(loop)
    while True:
        count = len(moving)
        for step in loop:
            if step in moving:
                inputs_change = any((writers[b] & inside) - moving for b in step.reads())
                result_is_rewritten = any(writers[b] - moving for b in step.writes())
                if inputs_change or result_is_rewritten:
                    moving.remove(step)
        if len(moving) == count:
            return moving


def _is_pure(step: Step) -> bool:
    """It cannot fail, so it may run even if the loop, or its own branch, would not."""
    has_effects = any(buffer.outlasts_the_run for buffer in step.writes())
    return isinstance(step, Op) and not has_effects and not step.uses_extents
