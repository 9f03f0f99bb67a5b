"""UNIQUE, by a hash table with linear probing."""

from __future__ import annotations

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.scalar import Local, each, load, store, while_loop
from qrt.compiler.ir.tile import fill
from qrt.compiler.ir.values import F32, I32, I64, U64, Value, next_power_of_two
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity

_EMPTY = -1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # times 2^-64: Knuth's multiplier for hashing
_CYCLES_PER_ELEMENT = 12


def unique(k: Kernel, x: View, values: View, places: View) -> None:
    """The distinct values in order of first appearance, and each element's place among them."""
    size = next_power_of_two(2 * capacity(x.size))  # so the table is at most half full
    table = k.scratch(I32, size)  # of places
    for _ in k.share(1, cycles=_CYCLES_PER_ELEMENT * capacity(x.size)):
        fill(k, table, size, _EMPTY)
        count = Local(k, 0)
        for at in each(k, 0, x.size):
            value = load(k, x, at)
            slot = Local(k, _hash(value, size))

            def is_taken(slot: Local = slot, value: Value = value) -> Value:
                place = (table + slot.value).load()
                return place.differs(_EMPTY) & load(k, values, place.maximum(0)).differs(value)

            with while_loop(k, is_taken):
                slot.value = (slot.value + 1) & (size - 1)
            place = (table + slot.value).load().astype(I64)
            is_new = place.equals(_EMPTY)
            store(k, places, at, value=is_new.select(count.value, place).astype(places.dtype))
            with k.when(is_new):
                store(k, values, count.value, value=value)
                with k.when(value.equals(value)):  # Each NaN is new, so none needs to be found.
                    (table + slot.value).store(count.value.astype(I32))
                count.value += 1
        k.define(values.shape[0], count.value)


def _hash(value: Value, size: int) -> Value:
    bits = (value + 0.0).view(I32) if value.dtype == F32 else value  # Adding makes -0 into 0.
    product = (bits.astype(I64) * _GOLDEN_RATIO).view(U64)
    return (product >> (64 - (size.bit_length() - 1))).view(I64)
