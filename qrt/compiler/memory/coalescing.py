"""Remove copies, by letting the source and the target of each be the same memory.

Lowering copies whenever a value changes its home: into and out of a loop's carried buffers, from
and to state, and before an update. This is a register allocator's coalescing, on buffers. It is
why an update writes in place when nothing reads the old value afterwards.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from qrt.bundle.spaces import Space
from qrt.compiler.memory.views import Buffer
from qrt.compiler.steps import Jump, Step

Homes = Mapping[Buffer, Buffer]
"""For a buffer that has no memory of its own, the one whose memory it uses."""

_SHAREABLE = (Space.ARENA, Space.STATE)


def coalesce(steps: Sequence[Step], outputs: Collection[Buffer]) -> tuple[list[Step], Homes]:
    copies = {
        step: ends
        for step in steps
        if (ends := step.copied()) and all(buffer.space in _SHAREABLE for buffer in ends)
    }
    buffers = list(dict.fromkeys(buffer for ends in copies.values() for buffer in ends))
    if not buffers:
        return list(steps), {}
    conflicts = _conflicts(steps, outputs, buffers)
    members = {buffer: 1 << number for number, buffer in enumerate(buffers)}
    parents: dict[Buffer, Buffer] = {}

    def home(buffer: Buffer) -> Buffer:
        while buffer in parents:
            buffer = parents[buffer]
        return buffer

    # Not all of them can go, so the largest have the first choice.
    for ends in sorted(copies.values(), key=lambda ends: -ends[0].nbytes):
        guest, host = sorted(map(home, ends), key=lambda buffer: buffer.is_state)
        interfere = conflicts[guest] & members[host] or conflicts[host] & members[guest]
        if guest is not host and not guest.is_state and not interfere:
            parents[guest] = host
            members[host] |= members[guest]
            conflicts[host] |= conflicts[guest]
    needless = {step for step, (source, target) in copies.items() if home(source) is home(target)}
    return [step for step in steps if step not in needless], {b: home(b) for b in parents}


def _conflicts(
    steps: Sequence[Step], outputs: Collection[Buffer], buffers: Sequence[Buffer]
) -> dict[Buffer, int]:
    """For each of `buffers`, those that a step needs while it writes that one, as a bit set."""
    bits = {buffer: 1 << number for number, buffer in enumerate(buffers)}

    def as_bits(some: Iterable[Buffer]) -> int:
        return sum(bits.get(buffer, 0) for buffer in set(some))

    uses, definitions, seen = [], [], 0
    for step in steps:
        read, written = as_bits(step.reads()), as_bits(step.writes())
        # A buffer starts with its first write. Of later writes, only a copy is sure to be whole.
        born = as_bits(b for b in step.writes() if not b.is_state) & ~seen
        uses.append(read & ~born)
        definitions.append(written if step.copied() else born)
        seen |= read | written

    at_end = as_bits([*outputs, *(buffer for buffer in buffers if buffer.is_state)])
    conflicts = dict.fromkeys(buffers, 0)
    for step, needed in zip(steps, _needed_after(steps, uses, definitions, at_end)):
        if step.copied():  # Its source may stay in use, since both then hold the same value.
            needed &= ~as_bits(step.reads())
        else:  # No kernel works in place, or writes one place as two destinations.
            needed |= as_bits([*step.reads(), *step.writes()])
        for buffer in step.writes():
            if buffer in bits:
                conflicts[buffer] |= needed & ~bits[buffer]
    return conflicts


def _needed_after(
    steps: Sequence[Step], uses: Sequence[int], definitions: Sequence[int], at_end: int
) -> list[int]:
    """Backward liveness analysis, repeated until the loops have settled."""
    positions = {step: at for at, step in enumerate(steps)}

    def successors(at: int) -> Iterator[int]:
        step = steps[at]
        if isinstance(step, Jump):
            yield positions[step.target]
        if not isinstance(step, Jump) or step.unless:
            yield at + 1

    before, after = [0] * len(steps) + [at_end], [0] * len(steps)
    while True:
        earlier = before.copy()
        for at in reversed(range(len(steps))):
            for successor in successors(at):
                after[at] |= before[successor]
            before[at] = after[at] & ~definitions[at] | uses[at]
        if before == earlier:
            return after
