"""The gated delta rule, on a state that it updates in place.

The state's columns do not depend on each other. So a task takes a strip of them, small enough to
stay in the first-level cache, through all the tokens. A token's arithmetic is the same however
many others the run has, so prefill and decode give the same bits.
"""

from __future__ import annotations

from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, Pointer, Value
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity

_MOST_REGISTERS = 4  # of a strip's row
_CYCLES_PER_REGISTER = 2.5  # of the state, for each token


def gated_delta(
    k: Kernel,
    queries: View,
    keys: View,
    values: View,
    rates: View,
    decays: View,
    state: View,
    outputs: View,
    updated: View,
) -> None:
    """`updated` may be `state` itself."""
    assume.contiguous(queries, keys, values, state, outputs, updated)
    batch, heads, tokens, columns = values.shape
    rows, sharing = state.shape[2], heads // keys.shape[1]
    # Strips cannot overlap as tiles do, or a column would be updated twice.
    width = max(n for n in range(1, _MOST_REGISTERS * k.isa.lanes + 1) if columns % n == 0)
    strip = _Strip(k, rows, width)
    cycles = _CYCLES_PER_REGISTER * capacity(tokens) * capacity(rows) * len(strip.starts)
    for sample, head, number in k.share(batch, heads, columns // width, cycles=cycles):
        column, (key_head, _) = number * width, divmod(head, sharing)
        corner = sample, head, 0, column
        strip.copy(k.at(state, corner), state.strides[2], strip.first, strip.pitch)
        for token in k.range(0, tokens):
            query, key = (k.at(x, (sample, key_head, token)) for x in (queries, keys))
            rate, decay = (k.at(x, (sample, head, token)).load() for x in (rates, decays))
            value, output = (k.at(x, (sample, head, token, column)) for x in (values, outputs))
            pairs = zip(strip.load(value), strip.times(key))
            deltas = [(wanted - recalled * decay) * rate for wanted, recalled in pairs]
            strip.store(output, strip.update(decay, key, deltas, query))
        strip.copy(strip.first, strip.pitch, k.at(updated, corner), updated.strides[2])


class _Strip:
    """Some columns of one head's state, in scratch memory, where its rows adjoin."""

    def __init__(self, k: Kernel, rows: int, width: int) -> None:
        self.k, self.rows, self.width, self.lanes = k, rows, width, k.isa.lanes
        self.starts = range(0, width, self.lanes)
        self.pitch = len(self.starts) * self.lanes
        self.first = k.scratch(F32, capacity(rows) * self.pitch)

    def load(self, row: Pointer) -> list[Value]:
        return [(row + start).load(self.lanes) for start in self.starts]

    def store(self, row: Pointer, registers: list[Value]) -> None:
        for start, register in zip(self.starts, registers):
            (row + start).store(register, min(self.lanes, self.width - start))

    def copy(self, source: Pointer, source_pitch: int, target: Pointer, target_pitch: int) -> None:
        for row in self.k.range(0, self.rows):
            self.store(target + row * target_pitch, self.load(source + row * source_pitch))

    def times(self, key: Pointer) -> list[Value]:
        sums = self._zeros()
        for row in self.k.range(0, self.rows, 1, sums):
            factor, registers = (key + row).load(), self.load(self.first + row * self.pitch)
            sums[:] = [x.multiply_add(factor, total) for x, total in zip(registers, sums)]
        return sums

    def update(
        self, decay: Value, key: Pointer, deltas: list[Value], query: Pointer
    ) -> list[Value]:
        """Decay it and add key x deltas. It gives the new strip times the query."""
        sums = self._zeros()
        for row in self.k.range(0, self.rows, 1, sums):
            place = self.first + row * self.pitch
            weight, factor = (key + row).load(), (query + row).load()
            # Fused, a decayed value is never rounded to a denormal number, which is slow.
            new = [x.multiply_add(decay, d * weight) for x, d in zip(self.load(place), deltas)]
            self.store(place, new)
            sums[:] = [x.multiply_add(factor, total) for x, total in zip(new, sums)]
        return sums

    def _zeros(self) -> list[Value]:
        return [self.k.constant(0, F32, self.lanes)] * len(self.starts)
