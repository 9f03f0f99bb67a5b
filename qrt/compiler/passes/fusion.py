"""Fold each Map into the Op that makes its input, and drop what nobody reads.

This one rule fuses activations, tables and residual sums into a product's epilogue, joins
elementwise chains, and lets a kernel write straight into a concatenation, a transposed layout or
the padded frame of the next convolution.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from qrt import on_demand
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Expression
from qrt.compiler.ir.kernel import Op
from qrt.compiler.ir.tile import Destination
from qrt.compiler.kernels.elementwise import Map, Writer
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.steps import Step, loops

if TYPE_CHECKING:
    from qrt.compiler.memory import pressure as memory_pressure
else:
    memory_pressure = on_demand.Module("qrt.compiler.memory.pressure")

_ROUNDS = 3  # a fusion can free another, as when two branches of one tensor have met again
# An epilogue is unrolled for each register of a tile, so these bound the size of the code.
_MOST_NODES = 40
_MOST_DESTINATIONS = 3


class _Store(NamedTuple):
    expression: Expression
    destinations: list[Destination]


def fuse(
    steps: Sequence[Step], outputs: Collection[Buffer], *, saves_memory: bool = False
) -> list[Step]:
    """A fused result is written sooner. With `saves_memory`, that must not raise the peak."""
    steps = without_unread(steps, outputs)
    for _ in range(_ROUNDS):
        pressure = memory_pressure.Pressure(steps, outputs) if saves_memory else None
        count, steps = len(steps), without_unread(_fuse_once(steps, outputs, pressure), outputs)
        if len(steps) == count:
            break
    return steps


def without_unread(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    """Dead code elimination, of Ops and of single destinations."""
    needed, kept = set(outputs), set[Step]()
    has_loops = any(loops(steps))

    def is_needed(buffer: Buffer) -> bool:
        return buffer in needed or buffer.outlasts_the_run

    while True:
        count = len(kept)
        for step in reversed(steps):
            must_stay = not isinstance(step, Op) or any(map(is_needed, step.writes()))
            if must_stay and step not in kept:
                needed.update(step.reads())
                kept.add(step)
        if len(kept) == count or not has_loops:  # In a loop, a reader may precede its writer.
            break
    for step in kept:
        if isinstance(step, Writer):
            step.destinations = [to for to in step.destinations if is_needed(to.buffer)]
    return [step for step in steps if step in kept]


def _fuse_once(
    steps: Sequence[Step], outputs: Collection[Buffer], pressure: memory_pressure.Pressure | None
) -> list[Step]:
    readers = Counter([*outputs, *(buffer for step in steps for buffer in set(step.reads()))])
    written_at: dict[Buffer, int] = {}
    kept: list[Step] = []
    barrier = -1  # the position of the last one
    positions = {step: position for position, step in enumerate(steps)}

    def has_room(producer: Step, consumer: Step, saved: Buffer | None) -> bool:
        return not pressure or pressure.try_advancing(
            positions[consumer], positions[producer], saved
        )

    for step in steps:
        # Only the last of its inputs' writers runs late enough to have them all.
        at = max((written_at.get(buffer, -1) for buffer in step.reads()), default=-1)
        producer = kept[at] if at > barrier else None
        has_effects = any(buffer.outlasts_the_run for buffer in step.writes())
        if isinstance(step, Map) and isinstance(producer, Writer) and not has_effects:
            before = [*set(producer.reads()), *set(step.reads())]
            if _absorb(producer, step, readers, has_room):
                readers.subtract(before)
                readers.update(set(producer.reads()))
                for buffer in step.writes():
                    written_at[buffer] = max(at, written_at.get(buffer, at))
                continue
        barrier = len(kept) if step.is_barrier else barrier
        written_at.update(dict.fromkeys(step.writes(), len(kept)))
        kept.append(step)
    return kept


def _absorb(
    producer: Writer,
    consumer: Map,
    readers: Counter[Buffer],
    has_room: Callable[[Step, Step, Buffer | None], bool],
) -> bool:
    """Have the producer do the consumer's work too, if every rule allows it."""
    link = _link(producer, consumer)
    aligned = link and _in_memory_order(consumer, link)
    stores = aligned and _in_one_shape(producer, aligned)
    if not link or not stores:
        return False
    own, then = stores
    side_inputs = [x for x in expressions.views(then.expression) if x.buffer is not link.buffer]
    stays_fast = all(map(producer.accepts, [*then.destinations, *side_inputs]))
    is_only_reader = readers[link.buffer] == 1
    fused = _joined(own, then, link.buffer, is_only_reader=is_only_reader)
    if not (stays_fast and fused and _is_small(fused)):
        return False
    if not has_room(producer, consumer, link.buffer if is_only_reader else None):
        return False
    producer.expression, producer.destinations = fused
    producer.uses_extents |= consumer.uses_extents
    if fused.expression is not own.expression:
        producer.operators = sorted({*producer.operators, *consumer.operators})
    return True


def _link(producer: Writer, consumer: Map) -> View | None:
    """The consumer's load of the producer's result.

    It must be the only one and take every element, so that elements correspond one to one.
    """
    written = producer.writes()
    loads = [view for view in expressions.views(consumer.expression) if view.buffer in written]
    if len(loads) != 1 or loads[0].capacity != loads[0].buffer.size:
        return None
    whole = [to.buffer for to in producer.destinations if isinstance(to, View) and to.is_whole]
    return loads[0] if loads[0].buffer in whole else None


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


def _in_one_shape(producer: Writer, consumer: Map) -> tuple[_Store, _Store] | None:
    """What each stores, in the producer's shape. Only a Map can take the consumer's instead."""
    if then := consumer.reshaped(producer.shape):
        return _Store(producer.expression, list(producer.destinations)), _Store(*then)
    if isinstance(producer, Map) and (own := producer.reshaped(consumer.shape)):
        return _Store(*own), _Store(consumer.expression, list(consumer.destinations))
    return None


def _joined(own: _Store, then: _Store, link: Buffer, *, is_only_reader: bool) -> _Store | None:
    """An Op stores one value. So a copy can always be added, and arithmetic only replace it."""
    if isinstance(then.expression, View):
        return _Store(own.expression, own.destinations + then.destinations)
    if not is_only_reader or len(own.destinations) > 1:
        return None
    expression = expressions.substitute(
        then.expression, lambda view: own.expression if view.buffer is link else view
    )
    assert expression is not None
    return _Store(expression, then.destinations)


def _is_small(store: _Store) -> bool:
    nodes = expressions.nodes(store.expression)
    return len(nodes) <= _MOST_NODES and len(store.destinations) <= _MOST_DESTINATIONS
