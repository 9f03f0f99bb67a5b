"""Real Fourier transforms that round as kissfft does, in int16, int32 and float32.

Complex numbers lie in pairs along the last axis. A real signal is transformed as half as many
complex points, in one stage for each factor of that count. Integers are fractions of their type's
range, and each stage divides by its radix so that they stay within it.

The butterflies use only what arrays and the compiler's Values have in common, so both run them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qrt.on_demand import dataclass

RADICES = (4, 2, 3, 5)
"""In the order in which they are divided out. The last factor is the first stage."""


def _widened(x: Any) -> Any:
    """In a type that holds the product of two."""
    return x if x.dtype.kind == "f" else x.astype(np.dtype(f"i{2 * x.dtype.itemsize}"))


def _rounded(product: Any, dtype: np.dtype) -> Any:
    """From a product of fractions to a fraction. Ties go up."""
    if dtype.kind == "f":
        return product
    bits = 8 * dtype.itemsize - 1
    return ((product + (1 << bits - 1)) >> bits).astype(dtype)


def _times(x: Any, fraction: Any) -> Any:
    return _rounded(_widened(x) * fraction, x.dtype)


def _half(x: Any) -> Any:
    return x * 0.5 if x.dtype.kind == "f" else x >> 1


@dataclass(frozen=True)
class Complex:
    re: Any
    im: Any

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = map(_widened, (self.re, self.im, other.re, other.im))
        dtype = self.re.dtype
        return Complex(_rounded(a * c - b * d, dtype), _rounded(a * d + b * c, dtype))

    def each(self, function: Callable[[Any], Any]) -> Complex:
        return Complex(function(self.re), function(self.im))

    def scaled(self, fraction: float) -> Complex:
        return self.each(lambda x: _times(x, fraction))

    def shrunk(self, divisor: int) -> Complex:
        """Integers make room for a sum of that many. Floats need none."""
        dtype = self.re.dtype
        return self if dtype.kind == "f" else self.scaled(np.iinfo(dtype).max // divisor)

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

    def times_i(self) -> Complex:
        return Complex(-self.im, self.re)


def _unit_circle(angles: np.ndarray, dtype: np.dtype) -> np.ndarray:
    points = np.stack([np.cos(angles), np.sin(angles)], -1)
    if dtype.kind != "f":
        points = np.floor(0.5 + np.iinfo(dtype).max * points)
    return points.astype(dtype)


def factors(count: int) -> list[int]:
    """Those among RADICES, so that their product falls short of a count that has others."""
    found = []
    for radix in RADICES:
        while count % radix == 0:
            found.append(radix)
            count //= radix
    return found


@dataclass(frozen=True, eq=False)
class FFTParams:
    length: int  # of the real signal
    is_inverse: bool
    roots: np.ndarray  # [length / 2, 2]: those of unity
    mirror_roots: np.ndarray  # [length / 4, 2]: for bins 1 and up, each with its mirror image

    @classmethod
    def of(cls, length: int, dtype: np.dtype, is_inverse: bool) -> FFTParams:
        count, pi = length // 2, np.pi if is_inverse else -np.pi
        angles = 2 * pi * np.arange(count) / count
        mirror_angles = pi * (np.arange(1, count // 2 + 1) / count + 0.5)
        return cls(
            length, is_inverse, _unit_circle(angles, dtype), _unit_circle(mirror_angles, dtype)
        )

    @property
    def radices(self) -> list[int]:
        """Of each stage in turn."""
        return factors(len(self.roots))[::-1]


def butterfly(
    params: FFTParams, points: Sequence[Complex], twiddles: Sequence[Complex]
) -> list[Complex]:
    """The transform of 2 to 5 points, after all but the first are turned by their twiddles."""
    radix = len(points)
    first, *others = (point.shrunk(radix) for point in points)
    turned = [point * twiddle for point, twiddle in zip(others, twiddles)]

    def root(power: int) -> list[float]:
        return params.roots[power * len(params.roots) // radix].tolist()

    match turned:
        case [b]:
            return [first + b, first - b]
        case [b, c]:
            middle, side = first - (b + c).each(_half), (b - c).scaled(root(1)[1]).times_i()
            return [first + (b + c), middle + side, middle - side]
        case [b, c, d]:
            even, odd, middle = first + c, b + d, first - c
            side = (b - d if params.is_inverse else d - b).times_i()
            return [even + odd, middle + side, even - odd, middle - side]
    b, c, d, e = turned
    (cos1, sin1), (cos2, sin2) = root(1), root(2)
    outer, inner, outer_gap, inner_gap = b + e, c + d, b - e, c - d
    near = first + outer.scaled(cos1) + inner.scaled(cos2)
    far = first + outer.scaled(cos2) + inner.scaled(cos1)
    near_side = (outer_gap.scaled(sin1) + inner_gap.scaled(sin2)).times_i()
    far_side = (outer_gap.scaled(sin2) - inner_gap.scaled(sin1)).times_i()
    return [
        first + (outer + inner),
        near + near_side,
        far + far_side,
        far - far_side,
        near - near_side,
    ]


def mirrored(params: FFTParams, low: Complex, high: Complex, root: Complex) -> list[Complex]:
    """Bins n and -n of the complex points' transform to those of the real signal's, or back."""
    low, high = low.shrunk(2), high.conjugate().shrunk(2)
    even, odd = low + high, (low - high) * root
    if params.is_inverse:
        return [even + odd, (even - odd).conjugate()]
    dtype = params.roots.dtype
    if dtype.itemsize == 2:  # C adds these as ints, so the sums do not wrap.
        even, odd = even.each(_widened), odd.each(_widened)
    sums = even + odd, Complex(even.re - odd.re, odd.im - even.im)
    return [z.each(lambda x: _half(x).astype(dtype)) for z in sums]


def ends(params: FFTParams, z: Complex) -> Complex:
    """Likewise for the real signal's first and last bins. They are real, so they make one point."""
    z = z if params.is_inverse else z.shrunk(2)
    result = Complex(z.re + z.im, z.re - z.im)
    return result.shrunk(2) if params.is_inverse else result


def _points(pairs: np.ndarray) -> Complex:
    return Complex(pairs[..., 0], pairs[..., 1])


def _pairs(z: Complex) -> np.ndarray:
    return np.stack([z.re, z.im], -1)


def _transform(params: FFTParams, x: np.ndarray) -> np.ndarray:
    """Of [row, point, 2]. Each stage joins transforms of interleaved points into longer ones."""
    rows, bins, transforms = len(x), 1, len(params.roots)
    for radix in params.radices:
        transforms //= radix
        parts = x.reshape(rows, bins, radix, transforms, 2)
        turns = np.arange(bins)[:, None] * transforms
        points = [_points(parts[:, :, n]) for n in range(radix)]
        twiddles = [_points(params.roots[n * turns]) for n in range(1, radix)]
        x = np.stack([_pairs(z) for z in butterfly(params, points, twiddles)], 1)
        bins *= radix
    return x.reshape(rows, bins, 2)


def _mirror(params: FFTParams, source: np.ndarray, target: np.ndarray) -> None:
    low = np.arange(1, len(params.mirror_roots) + 1)
    high = len(params.roots) - low
    pair = _points(source[:, low]), _points(source[:, high])
    rising, falling = mirrored(params, *pair, _points(params.mirror_roots))
    target[:, low], target[:, high] = _pairs(rising), _pairs(falling)


def rfft(params: FFTParams, x: np.ndarray) -> np.ndarray:
    """The last axis is padded with zeros to the transform's length."""
    count = len(params.roots)
    padded = np.pad(x.reshape(-1, x.shape[-1]), ((0, 0), (0, params.length - x.shape[-1])))
    packed = _transform(params, padded.reshape(-1, count, 2))
    spectrum = np.zeros((len(packed), count + 1, 2), x.dtype)
    spectrum[:, ::count, 0] = _pairs(ends(params, _points(packed[:, 0])))
    _mirror(params, packed, spectrum)
    return spectrum


def irfft(params: FFTParams, x: np.ndarray) -> np.ndarray:
    count = len(params.roots)
    spectrum = x.reshape(-1, count + 1, 2)
    packed = np.empty_like(spectrum[:, :count])
    packed[:, 0] = _pairs(ends(params, _points(spectrum[:, ::count, 0])))
    _mirror(params, spectrum, packed)
    signal = _transform(params, packed)
    return signal / np.float32(params.length) if x.dtype.kind == "f" else signal
