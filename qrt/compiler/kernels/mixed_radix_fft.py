"""The passes of `cker/signal/fft.py`, over [row, point, 2], with that module's own butterflies.

A front end transforms one row in a run. So, unlike in `fft.py`, the lanes lie within a row.
"""

from __future__ import annotations

import math

from qrt.cker.signal import fft
from qrt.cker.signal.fft import Complex, FFTParams
from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import Index, Pointer
from qrt.compiler.memory.views import View

_CYCLES_PER_POINT = 4


def _load(pairs: Pointer, at: Index, lanes: int = 1, step: int = 1) -> Complex:
    """A step of -1 reads downwards from `at`."""
    both = (pairs + (at if step > 0 else at - (lanes - 1)) * 2).load(2 * lanes)
    return Complex(*(both.shuffle(range(part, 2 * lanes, 2)[::step]) for part in (0, 1)))


def _store(pairs: Pointer, at: Index, z: Complex, step: int = 1) -> None:
    lanes = z.re.lanes
    interleaved = (lane + part for lane in range(lanes)[::step] for part in (0, lanes))
    (pairs + (at if step > 0 else at - (lanes - 1)) * 2).store(z.re.shuffle(interleaved, z.im))


def _lanes(k: Kernel, count: int) -> int:
    return 1 if k.isa.prefers_size else math.gcd(count, k.isa.lanes)


def stage(params: FFTParams, radix: int, bins: int, k: Kernel, source: View, target: View) -> None:
    """Join transforms that have `bins` bins, `radix` at a time."""
    assume.dense(source, target, first_axis=1)
    roots, count = k.table(params.roots), len(params.roots)
    transforms = count // (bins * radix)
    lanes = _lanes(k, transforms)
    for (row,) in k.share(source.shape[0], cycles=_CYCLES_PER_POINT * count):
        before, after = k.at(source, (row,)), k.at(target, (row,))
        for turn in k.range(0, bins * transforms, transforms):
            twiddles = [_load(roots, turn * n) for n in range(1, radix)]
            for at in k.range(0, transforms, lanes):
                points = [
                    _load(before, turn * radix + at + n * transforms, lanes) for n in range(radix)
                ]
                for n, z in enumerate(fft.butterfly(params, points, twiddles)):
                    _store(after, turn + at + n * count // radix, z)


def mirror(params: FFTParams, k: Kernel, source: View, target: View) -> None:
    """Between the transform of the complex points and the real signal's, which has a bin more."""
    assume.dense(source, target, first_axis=1)
    roots, count, pairs = k.table(params.mirror_roots), len(params.roots), len(params.mirror_roots)
    lanes = _lanes(k, pairs)
    for (row,) in k.share(source.shape[0], cycles=_CYCLES_PER_POINT * count):
        before, after = k.at(source, (row,)), k.at(target, (row,))
        first = _load(before, 0)
        if params.is_inverse:
            _store(after, 0, fft.ends(params, Complex(first.re, _load(before, count).re)))
        else:
            ends, zero = fft.ends(params, first), k.constant(0, source.dtype)
            _store(after, 0, Complex(ends.re, zero))
            _store(after, count, Complex(ends.im, zero))
        for at in k.range(0, pairs, lanes):
            low, high = at + 1, count - 1 - at
            points = _load(before, low, lanes), _load(before, high, lanes, step=-1)
            rising, falling = fft.mirrored(params, *points, _load(roots, at, lanes))
            _store(after, low, rising)
            _store(after, high, falling, step=-1)
