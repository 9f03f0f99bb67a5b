"""Fold each Map into the kernel that makes its input, and drop what nobody reads.

This one rule fuses activations, tables and residual sums into a product's output stage, joins
elementwise chains, and lets a kernel write straight into a concatenation, a transposed layout or
the padded frame of the next convolution.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from qrt.jit.ir import expression as expressions
from qrt.jit.ir.kernel import Op, Step
from qrt.jit.kernels.elementwise import Map, Writer
from qrt.plan.memory import Buffer, View

_ROUNDS = 3  # a fusion can free another, as when two branches of one tensor have met again
_MOST_NODES = 40
_MOST_DESTINATIONS = 3


def fuse(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    steps = without_unread(steps, outputs)
    for _ in range(_ROUNDS):
        count, steps = len(steps), without_unread(_fuse_once(steps, outputs), outputs)
        if len(steps) == count:
            break
    return steps


def without_unread(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    needed, kept = set(outputs), []

    def is_needed(buffer: Buffer) -> bool:
        return buffer in needed or buffer.is_state

    for step in reversed(steps):
        if any(map(is_needed, step.writes())) or not isinstance(step, Op):
            if isinstance(step, Writer):
                step.destinations = [to for to in step.destinations if is_needed(to.buffer)]
            needed.update(step.reads())
            kept.append(step)
    return kept[::-1]


def _fuse_once(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    readers = Counter([*outputs, *(buffer for step in steps for buffer in set(step.reads()))])
    written_at: dict[Buffer, int] = {}
    kept: list[Step] = []
    for step in steps:
        # Only the last of its inputs' writers runs late enough to have them all.
        at = max((written_at.get(buffer, -1) for buffer in step.reads()), default=-1)
        writer = kept[at] if at >= 0 else None
        moves_state = any(buffer.is_state for buffer in step.writes())
        if isinstance(step, Map) and isinstance(writer, Writer) and not moves_state:
            before = [*set(writer.reads()), *set(step.reads())]
            if _absorb(writer, step, readers):
                readers.subtract(before)
                readers.update(set(writer.reads()))
                for buffer in step.writes():
                    written_at[buffer] = max(at, written_at.get(buffer, at))
                continue
        written_at.update(dict.fromkeys(step.writes(), len(kept)))
        kept.append(step)
    return kept


def _absorb(writer: Writer, consumer: Map, readers: Counter[Buffer]) -> bool:
    loads = [
        view for view in expressions.views(consumer.expression) if view.buffer in writer.writes()
    ]
    if len(loads) != 1 or loads[0].size != loads[0].buffer.size:
        return False
    link = loads[0].buffer
    if not any(
        isinstance(to, View) and to.buffer is link and to.is_whole for to in writer.destinations
    ):
        return False
    aligned = _in_memory_order(consumer, loads[0])
    if aligned is None:
        return False

    own, taken = (writer.expression, list(writer.destinations)), aligned.reshaped(writer.shape)
    if taken is None and isinstance(writer, Map) and (moved := writer.reshaped(aligned.shape)):
        own, taken = moved, (aligned.expression, list(aligned.destinations))
    if taken is None:
        return False
    (expression, destinations), (then, targets) = own, taken
    side_inputs = [view for view in expressions.views(then) if view.buffer is not link]
    if not all(map(writer.accepts, [*targets, *side_inputs])):
        return False

    if isinstance(then, View):  # a plain copy: one more store
        fused, destinations = expression, destinations + targets
    elif readers[link] == 1 and len(destinations) == 1:
        joined = expressions.substitute(then, lambda at: expression if at.buffer is link else at)
        assert joined is not None
        fused, destinations = joined, targets
    else:
        return False
    if len(expressions.nodes(fused)) > _MOST_NODES or len(destinations) > _MOST_DESTINATIONS:
        return False
    writer.expression, writer.destinations = fused, destinations
    if fused is not expression:
        writer.operators = sorted({*writer.operators, *consumer.operators})
    return True


def _in_memory_order(op: Map, load: View) -> Map | None:
    """The same Map, with its axes in the order in which `load` lies in its buffer."""
    if load.is_dense:
        return op
    axes = sorted(range(len(load.shape)), key=lambda axis: -load.strides[axis])
    targets = [to.transpose(axes) for to in op.destinations if isinstance(to, View)]
    if not load.transpose(axes).is_dense or len(targets) < len(op.destinations):
        return None
    expression = expressions.substitute(op.expression, lambda view: view.transpose(axes))
    assert expression is not None
    return replace(op, expression=expression, destinations=targets)
