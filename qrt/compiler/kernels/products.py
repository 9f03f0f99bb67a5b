"""What matrix and depthwise kernels share: per-channel tables, initial sums and epilogues."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from qrt.bundle.spaces import aligned
from qrt.cker.arithmetic.products import (
    Arithmetic,
    FloatArithmetic,
    HybridArithmetic,
    IntegerArithmetic,
)
from qrt.cker.arithmetic.rescale import Rounding
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir import requantize
from qrt.compiler.ir.float_rescale import FloatRescale
from qrt.compiler.ir.fma_rescale import FmaRescale
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.top_byte_rescale import TopByteRescale, narrow_top_bytes
from qrt.compiler.ir.values import F32, HALF, I32, I64, U8, Index, Pointer, Value
from qrt.compiler.kernels.elementwise import Writer
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot, load_anew, sign_offset
from qrt.graph.extents import capacities

if TYPE_CHECKING:
    from qrt.compiler.ir.halves_rescale import HalvesRescale

_LARGEST_BYTE_PRODUCT = 255 * 255  # of an input and a weight, each less its zero point
_LEAST_LANES_TO_SPLAT = 8  # With fewer, Arm's extra instruction for the address would cost more.
_RESULTS_PER_MODE_CHANGE = 1024  # Fewer do not pay for setting and restoring the rounding mode.
_MANY_CHANNELS, _PIXELS_PER_SEARCH = 512, 64


class ChannelTable:
    """Per-channel numbers, laid out in the order in which each block of channels loads them."""

    def __init__(
        self, k: Kernel, channels: np.ndarray, block: Index, *, is_read_once: bool = False
    ) -> None:
        """`channels` is [blocks, registers, lanes]; `block` is the one that the code is at.

        A table that is read once costs its bytes, so there a register of equal lanes is one number.
        """
        self.k, self.channels = k, channels
        self._splats = is_read_once and k.isa.lanes >= _LEAST_LANES_TO_SPLAT
        self._entries: dict[int, np.ndarray] = {}  # by offset
        self._bytes = 0  # in whole words, so that words stay aligned
        self._gap = 0  # where the unused bytes of a word start, if there are any
        self._buffer = Buffer.of(np.zeros(0, U8))
        self._stride = Value(k, f"%{k.fresh()}", k.index_type)
        self._start = (k.pointer(self._buffer) + block * self._stride).aligned(I32.itemsize)
        k.on_finish(self._lay_out)

    def register(self, index: int) -> TableColumns:
        return TableColumns(self, self.channels[:, index])

    def add(self, arranged: np.ndarray) -> Value:
        """Append [blocks, lanes] to the table, and load the current block."""
        lanes, first = arranged.shape[1], arranged[:, :1]
        if self._splats and first.repeat(lanes, 1).tobytes() == arranged.tobytes():
            return self.place(first).load().splat(lanes)
        return self.place(arranged).load(lanes)

    def place(self, arranged: np.ndarray) -> Pointer:
        """Append [blocks, lanes] to the table. The result points at the current block."""
        entry = np.ascontiguousarray(arranged).view(U8)
        size = entry.shape[1]
        offset = self._gap if size <= -self._gap % I32.itemsize else self._bytes
        self._entries[offset] = entry
        self._bytes = max(self._bytes, aligned(offset + size, I32.itemsize))
        if size % I32.itemsize:
            self._gap = offset + size
        return (self._start + offset).view(arranged.dtype)

    def _lay_out(self) -> None:
        table = np.zeros((len(self.channels), self._bytes) if self._entries else (1, 1), U8)
        for offset, entry in self._entries.items():
            table[:, offset : offset + entry.shape[1]] = entry
        self._buffer.data, self._buffer.size = table, table.size
        self.k.entry.append(f"{self._stride.name} = add {self._stride.type} 0, {self._bytes}")


class TableColumns(requantize.Columns):
    def __init__(self, table: ChannelTable, channels: np.ndarray) -> None:
        super().__init__(table.k)
        self._table, self._channels = table, channels

    def arrange(self, per_channel: np.ndarray) -> np.ndarray:
        """One number may serve all the channels. Where size comes first, it then stands once."""
        if per_channel.size == 1 and self.k.isa.prefers_size:
            return super().arrange(per_channel.ravel())
        return per_channel.take(self._channels, mode="wrap")

    def constants(self, arranged: np.ndarray) -> Value:
        return self._table.add(arranged) if arranged.ndim > 1 else super().constants(arranged)

    def copies(self, per_channel: np.ndarray) -> Callable[[], Value]:
        if not self.k.isa.copies_cost_arithmetic:
            return super().copies(per_channel)
        pointer = self._table.place(self.arrange(per_channel))
        return lambda: load_anew(pointer, self.k.isa.lanes)


def dot_for(isa: Isa, dtype: np.dtype) -> Dot:
    if dtype == HALF and isa.half_dot:
        return isa.half_dot
    return {1: isa.byte_dot, 2: isa.word_dot, 4: isa.float_dot}[dtype.itemsize]


def zero_point_as_seen(source: View, dot: Dot, zero_point: int) -> int:
    """A byte dot sees its own sign. A wider one widens whatever is stored."""
    seen = dot.input_type if dot.input_type.itemsize == 1 else source.buffer.dtype
    return zero_point + sign_offset(source.dtype, seen)


def scale_count(arithmetic: Arithmetic) -> int:
    if isinstance(arithmetic, IntegerArithmetic):
        return arithmetic.stage.rescale.multiplier.size
    return arithmetic.weight_scales.size if isinstance(arithmetic, HybridArithmetic) else 1


def weight_zero_point(arithmetic: Arithmetic) -> int:
    return arithmetic.weight_zero_point if isinstance(arithmetic, IntegerArithmetic) else 0


def _largest_int16_sum(arithmetic: IntegerArithmetic, weights: np.ndarray, bias: np.ndarray) -> int:
    """In magnitude, of any channel."""
    magnitudes = np.abs(weights.astype(I32) - arithmetic.weight_zero_point).sum(1, dtype=I64)
    largest_input = 2**15 + abs(arithmetic.input_zero_point)
    return int(magnitudes.max()) * largest_input + max(int(bias.max()), -int(bias.min()))


def _may_round_toward_zero(k: Kernel, op: Writer) -> bool:
    """A fused function that may compute in floats needs the usual mode."""
    nodes = expressions.nodes(op.expression)
    needs_usual_mode = any(isinstance(n, expressions.Apply) and not n.is_integer for n in nodes)
    is_large = math.prod(capacities(op.shape)) >= _RESULTS_PER_MODE_CHANGE
    return k.isa.rescales_in_floats and is_large and not needs_usual_mode


def _may_search_for_fma(k: Kernel, op: Writer, channels: int) -> bool:
    """The search delays a first run for each channel, and only many pixels repay that."""
    pixels = k.turns * math.prod(capacities(op.shape)) // channels
    is_repaid = channels < _MANY_CHANNELS or pixels >= _PIXELS_PER_SEARCH
    return k.isa.rescales_in_floats and is_repaid


@dataclass(frozen=True, eq=False)
class Accumulation:
    """How sums of stored inputs times weights start, and the epilogue that makes them results.

    The input's zero point, times the total of a channel's weights, is folded into the start with
    the bias.
    """

    arithmetic: Arithmetic
    initial: np.ndarray  # for each channel; for hybrid sums, to be multiplied by the zero point
    addend: np.ndarray | None  # for each channel, where it cannot be part of the start
    bound: int = requantize.ANY_INT32  # on the magnitude of a finished sum
    sum_range: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None  # of each channel
    # In place of the general output stage.
    shortcut: FmaRescale | FloatRescale | TopByteRescale | HalvesRescale | None = None

    @classmethod
    def of(
        cls,
        arithmetic: Arithmetic,
        source: View,
        dot: Dot,
        weights: np.ndarray | None,
        bias: np.ndarray | None,
        *,
        terms: int,
        adds_later: bool = False,
        prefers_size: bool = False,
    ) -> Accumulation:
        """`weights` is [channel, term] as stored, or None if the run adds their part of the start.

        With `adds_later`, the epilogue is also given a bias that the run computes.
        With `prefers_size`, sums are finished in 32 bits wherever that is exact.
        """
        if isinstance(arithmetic, FloatArithmetic):
            return cls(arithmetic, np.zeros(1, F32) if bias is None else bias, None)
        totals = np.zeros(1, I64)
        if weights is not None:
            totals = weights.sum(1, dtype=I32).astype(I64) - terms * weight_zero_point(arithmetic)
        if isinstance(arithmetic, HybridArithmetic):
            return cls(arithmetic, -totals.astype(I32), bias)
        bias = np.zeros(1, I64) if bias is None else bias.astype(I64)
        correction = -zero_point_as_seen(source, dot, arithmetic.input_zero_point) * totals
        if source.dtype.itemsize > 1:  # The sum of an int16 product is finished in 64 bits.
            if prefers_size and weights is not None:
                bound = _largest_int16_sum(arithmetic, weights, bias)
                if bound < 2**31:
                    return cls(arithmetic, (bias + correction).astype(I32), None, bound)
            return cls(arithmetic, np.zeros(1, I32), bias + correction)
        bound = _LARGEST_BYTE_PRODUCT * terms + int(np.abs(bias).max())
        wraps = arithmetic.stage.rescale.rounding is Rounding.DOUBLE
        if bound >= 2**31 and prefers_size and wraps and not adds_later:
            return cls(arithmetic, (bias + correction).astype(I32), None)
        if bound >= 2**31 or adds_later:
            return cls(arithmetic, correction.astype(I32), bias)

        def sum_range() -> tuple[np.ndarray, np.ndarray]:
            if weights is None:
                return np.array(-bound), np.array(bound)
            zero = weight_zero_point(arithmetic)
            positive = np.maximum(weights, zero).sum(1, dtype=I32).astype(I64) - terms * zero
            negative, limits = totals - positive, np.iinfo(source.dtype)
            low, high = (x - arithmetic.input_zero_point for x in (limits.min, limits.max))
            return bias + positive * low + negative * high, bias + positive * high + negative * low

        return cls(arithmetic, (bias + correction).astype(I32), None, bound, sum_range)

    def largest_sum(self) -> int:
        """A bound on the magnitude of a finished sum, which is tighter than `bound`."""
        return int(np.abs(self.sum_range()).max()) if self.sum_range else self.bound

    @contextlib.contextmanager
    def with_shortcut(self, k: Kernel, op: Writer) -> Iterator[Accumulation]:
        """Goes around an Op's loops, and gives the Accumulation to use within them."""
        if not (isinstance(self.arithmetic, IntegerArithmetic) and self.sum_range):
            yield self
            return
        stage = self.arithmetic.stage
        sum_range = functools.cache(self.sum_range)
        may_search = _may_search_for_fma(k, op, stage.rescale.multiplier.size)
        if k.isa.rescales_to_top_byte:
            yield replace(self, shortcut=TopByteRescale.of(stage, sum_range))
        elif may_search and (fma := FmaRescale.of(stage, *sum_range())):
            starts = np.resize(self.initial, max(self.initial.size, fma.start.size))
            yield replace(self, initial=starts + fma.start, shortcut=fma)
        elif _may_round_toward_zero(k, op) and (floats := FloatRescale.of(stage, *sum_range())):
            with k.isa.rounding_toward_zero(k.scratch(I32, 1)):
                yield replace(self, shortcut=floats)
        elif k.isa.prefers_size:
            from qrt.compiler.ir.halves_rescale import HalvesRescale

            yield replace(self, shortcut=HalvesRescale.of(k.isa, stage, self.bound))
        else:
            yield self

    def epilogue(
        self, channels: requantize.Columns, bias: Value | None = None
    ) -> Callable[[Value, Value | None], Value]:
        """(sums, the hybrid input's scale) -> 32-bit results that `narrow` takes."""
        arithmetic = self.arithmetic
        addend = None if self.addend is None else channels[self.addend]
        if bias is not None:
            addend = bias if addend is None else addend + bias.astype(addend.dtype)
        if isinstance(arithmetic, FloatArithmetic):
            return lambda sums, _: sums if addend is None else sums + addend
        if isinstance(arithmetic, HybridArithmetic):
            scales = channels[arithmetic.weight_scales]

            def dequantize(sums: Value, input_scale: Value | None) -> Value:
                assert input_scale is not None
                real, scale = sums.astype(F32), scales * input_scale
                return real * scale if addend is None else real.multiply_add(scale, addend)

            return dequantize
        if self.shortcut:
            shorter = self.shortcut.rescaler(channels)
            return lambda sums, _: shorter(sums)
        stage = arithmetic.stage
        signed = requantize.shows_negatives(stage)
        rescale = requantize.rescaler(channels, stage.rescale, self.bound, signed)
        return lambda sums, _: rescale(sums if addend is None else sums.astype(I64) + addend)

    def finish_tile(
        self,
        table: ChannelTable,
        sums: Sequence[Value],
        biases: Sequence[Value] | None = None,
        scales: Sequence[Pointer] | None = None,
    ) -> Iterable[Value]:
        """The epilogue of sums that are listed by pixel, then by register of channels."""
        registers = range(table.channels.shape[1])
        if isinstance(self.shortcut, TopByteRescale):
            # Each is computed only as it is stored, or LLVM loads all addends first, and spills.
            rescalers = [self.shortcut.rescaler(table.register(at)) for at in registers]
            return (rescale(x) for rescale, x in zip(itertools.cycle(rescalers), sums))
        if isinstance(self.shortcut, FmaRescale) and self.shortcut.scale.size == 1:
            return list(map(self.shortcut.rescaler(table.register(0)), sums))
        results = list(sums)
        for register in registers:  # One at a time, few of their constants take up registers.
            finish = self.epilogue(table.register(register), biases[register] if biases else None)
            for pixel, at in enumerate(range(register, len(sums), len(registers))):
                results[at] = finish(sums[at], scales[pixel].load() if scales else None)
        return results

    def narrow(self, k: Kernel, results: Value) -> Value:
        if isinstance(self.shortcut, TopByteRescale):
            return narrow_top_bytes(k, self.shortcut.stage, results)
        if isinstance(self.shortcut, FmaRescale):
            return self.shortcut.narrow(k, results)
        if self.shortcut and not isinstance(self.shortcut, FloatRescale):
            return self.shortcut.narrow(results)
        if isinstance(self.arithmetic, IntegerArithmetic):
            return requantize.narrow_for(k, self.arithmetic.stage, results)
        return k.isa.clamp_floats(results, self.arithmetic.low, self.arithmetic.high)
