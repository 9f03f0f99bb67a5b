"""Fourier transforms of rows whose length is a power of two.

Each lane of a register works on another row, so the butterflies need no shuffles, and their twiddle
factors are broadcasts. The arithmetic is in float64, as cker's is: in float32, the rounding of a
loud tone would drown the quiet bins that a log-spectrogram shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qrt.compiler.ir import assume, complex_numbers
from qrt.compiler.ir.complex_numbers import C64
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, F64, I64, Index, Pointer, Value, next_power_of_two
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph.extents import capacity

_CYCLES_PER_POINT = 3  # for each radix-2 level, and as much again for the way in and out


@dataclass(frozen=True)
class _Complex:
    """A register of real parts and one of imaginary parts, or two scalars."""

    re: Value
    im: Value

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: _Complex) -> _Complex:
        re = self.re.multiply_add(other.re, -(self.im * other.im))
        return _Complex(re, self.re.multiply_add(other.im, self.im * other.re))

    def conjugate(self) -> _Complex:
        return _Complex(self.re, -self.im)

    def times_minus_i(self) -> _Complex:
        return _Complex(self.im, -self.re)


class _Points:
    """The points of `lanes` rows, in scratch memory."""

    def __init__(self, k: Kernel, count: int, lanes: int) -> None:
        self.count, self.lanes = count, lanes
        self._start = k.scratch(F64, 2 * self.lanes * count)

    def __getitem__(self, at: Index) -> _Complex:
        point = self._start + at * (2 * self.lanes)
        return _Complex(point.load(self.lanes), (point + self.lanes).load(self.lanes))

    def __setitem__(self, at: Index, z: _Complex) -> None:
        point = self._start + at * (2 * self.lanes)
        point.store(z.re)
        (point + self.lanes).store(z.im)


def fft(window: np.ndarray | None, k: Kernel, source: View, target: View) -> None:
    """Transform the last axis of [row, length].

    A complex64 source gives `length` bins. A float32 source gives length / 2 + 1: its even and odd
    samples are read as the two parts of half as many complex points, and are separated afterwards.
    `window` holds a float64 factor for each sample of a real source.
    """
    assume.contiguous(source, target)
    (rows, length), is_real = source.shape, source.dtype == F32
    lanes = min(ceil_div(k.isa.vector_bytes, F64.itemsize), next_power_of_two(capacity(rows)))
    points = _Points(k, length // 2 if is_real else length, lanes)
    cycles = _CYCLES_PER_POINT * points.count * (math.log2(points.count) + 2)
    for (group,) in k.share(ceil_div(rows, lanes), cycles=cycles):
        # Lanes past the last row repeat it.
        own_rows = [k.alike(group * lanes + lane)[0].minimum(rows - 1) for lane in range(lanes)]
        _load(k, [k.at(source, (row,)).view(C64) for row in own_rows], points, window)
        _butterflies(k, points)
        spectrum = _real_spectrum(k, points) if is_real else _complex_spectrum(k, points)
        _store(k, spectrum, target.shape[1], [k.at(target, (row,)) for row in own_rows])


def _load(k: Kernel, rows: list[Pointer], points: _Points, window: np.ndarray | None) -> None:
    factors = None if window is None else k.table(window)
    for start in k.range(0, points.count, len(rows)):
        columns = k.isa.transpose([(row + start).load(len(rows)) for row in rows])
        for at, z in enumerate(columns[: points.count]):
            re, im = complex_numbers.real(z).astype(F64), complex_numbers.imaginary(z).astype(F64)
            if factors:
                pair = _table_entry(factors, start + at)
                re, im = re * pair.re, im * pair.im
            points[start + at] = _Complex(re, im)


def _store(
    k: Kernel, spectrum: Callable[[Index], _Complex], bins: int, rows: list[Pointer]
) -> None:
    count = min(len(rows), bins)
    for start in k.cover(bins, count):
        columns = [
            complex_numbers.from_parts(z.re.astype(F32), z.im.astype(F32))
            for z in (spectrum(start + at) for at in range(count))
        ]
        columns += columns[-1:] * (len(rows) - count)
        for row, values in zip(rows, k.isa.transpose(columns)):
            (row + start).store(values, count)


def _butterflies(k: Kernel, points: _Points) -> None:
    """Decimation in frequency, in place and two levels a pass. The bins end up bit-reversed."""
    roots, size = k.table(_roots_of_unity(points.count, points.count)), points.count
    while size >= 4:
        quarter, stride = size // 4, points.count // size
        for j in k.range(0, quarter):
            twiddles = [_table_entry(roots, j * (power * stride)) for power in (2, 1, 3)]
            for block in k.range(0, points.count, size):
                places = [block + j + part * quarter for part in range(4)]
                a, b, c, d = (points[at] for at in places)
                even, odd, turned = a + c, b + d, (b - d).times_minus_i()
                results = [even - odd, a - c + turned, a - c - turned]
                points[places[0]] = even + odd
                for at, z, twiddle in zip(places[1:], results, twiddles):
                    points[at] = z * twiddle if quarter > 1 else z  # The last twiddles are all 1.
        size = quarter
    if size == 2:
        for block in k.range(0, points.count, 2):
            a, b = points[block], points[block + 1]
            points[block], points[block + 1] = a + b, a - b


def _complex_spectrum(k: Kernel, points: _Points) -> Callable[[Index], _Complex]:
    """Bins by their number, from 0 through `points.count`, which is bin 0 again."""
    order = np.zeros(1, I64)
    while len(order) < points.count:
        order = np.concatenate([2 * order, 2 * order + 1])
    bit_reversed = k.table(np.append(order, 0))
    return lambda at: points[(bit_reversed + at).load()]


def _real_spectrum(k: Kernel, points: _Points) -> Callable[[Index], _Complex]:
    """With Z the transform of even + i odd, conj Z[-n] is that of even - i odd."""
    packed = _complex_spectrum(k, points)
    half_roots = k.table(_roots_of_unity(2 * points.count, points.count + 1) / 2)

    def spectrum(at: Index) -> _Complex:
        z, mirrored = packed(at), packed(points.count - at).conjugate()
        twice_even, twice_odd = z + mirrored, (z - mirrored).times_minus_i()
        even = _Complex(twice_even.re * 0.5, twice_even.im * 0.5)
        return even + twice_odd * _table_entry(half_roots, at)

    return spectrum


def _roots_of_unity(order: int, count: int) -> np.ndarray:
    """e^(-2 pi i n / order), as pairs of float64. Those on an axis are exact."""
    roots = np.exp(-2j * np.pi / order * np.arange(count)).view(F64)
    return np.where(np.abs(roots) < np.finfo(F64).eps, 0, roots)


def _table_entry(table: Pointer, at: Index) -> _Complex:
    pair = table + at * 2
    return _Complex(pair.load(), (pair + 1).load())
