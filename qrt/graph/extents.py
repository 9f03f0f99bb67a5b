"""Live extents: sizes that only a run settles, each with bounds that are known before it.

An `Extent` stands in for an int wherever shapes are computed, so shape rules stay ordinary
arithmetic. It is a linear form over atoms, which are variables and the few operations that are not
linear. That is enough to see that `i + 1 + (n - i - 1)` is `n`, and it is no general algebra.

The upper bound of a dimension is its capacity. Capacities fix buffers and strides, and kernels read
the extent itself as the bound of their loops.

A comparison that the bounds do not settle gives a `Condition`. While guards are being recorded,
extents that may differ are taken to differ, and a guard checks that during the run.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Size: TypeAlias = Any
"""An int or an Extent."""

_INT32_MAX = 2**31 - 1


class Undecided(Exception):
    """The code at hand needs a number or an answer that only a run can give."""


@dataclass(eq=False)
class Variable:
    """A number that a run stores in this slot of its table of extents, within these bounds."""

    slot: int
    low: int
    high: int

    def __str__(self) -> str:
        return f"n{self.slot}"


@dataclass(eq=False)
class Operation:
    """Equal operations are one object, so atoms compare by identity."""

    name: str  # "product", "floor_divide" by a positive int, "minimum" or "maximum"
    operands: tuple[Size, ...]
    low: int
    high: int

    def __str__(self) -> str:
        shown = ("..." if _is_nested(x) else str(x) for x in self.operands)
        return f"{self.name}({', '.join(shown)})"


Atom: TypeAlias = Variable | Operation


class Extent:
    """constant + sum(coefficient * atom). Equal forms may carry different bounds."""

    __slots__ = ("constant", "high", "low", "terms")

    def __init__(self, terms: Mapping[Atom, int], constant: int, low: int, high: int) -> None:
        self.terms, self.constant, self.low, self.high = terms, constant, low, high

    def __repr__(self) -> str:
        parts = [str(atom) if n == 1 else f"{n}*{atom}" for atom, n in self.terms.items()]
        return " + ".join(parts + [str(self.constant)] * bool(self.constant)).replace("+ -", "- ")

    def __hash__(self) -> int:
        return hash(_form(self))

    def __index__(self) -> int:
        raise Undecided

    def __float__(self) -> float:
        raise Undecided

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __add__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        terms, (low, high) = dict(self.terms), bounds(other)
        for atom, coefficient in _terms(other).items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return _linear(terms, self.constant + _constant(other), self.low + low, self.high + high)

    def __mul__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        low, high = _product_bounds([bounds(self), bounds(other)])
        if isinstance(other, Extent):
            (a, own_factors), (b, other_factors) = _factorized(self), _factorized(other)
            return within(_product(own_factors + other_factors) * (a * b), low, high)
        terms = {atom: coefficient * int(other) for atom, coefficient in self.terms.items()}
        return _linear(terms, self.constant * int(other), low, high)

    def __floordiv__(self, divisor: Size) -> Size:
        if isinstance(divisor, Extent):
            return _exact_quotient(self, divisor)
        if (divisor := int(divisor)) <= 0:
            raise Undecided
        whole = _linear(
            {atom: n // divisor for atom, n in self.terms.items() if n % divisor == 0},
            self.constant // divisor,
        )
        rest = self - whole * divisor
        if isinstance(rest, Extent):
            low, high = _bounds_of_form(rest)
            whole += _operation("floor_divide", (rest, divisor), low // divisor, high // divisor)
        return within(whole, self.low // divisor, self.high // divisor)

    def __rfloordiv__(self, dividend: int) -> Size:
        raise Undecided

    def __mod__(self, divisor: Size) -> Size:
        rest = self - self // divisor * divisor
        return rest if isinstance(divisor, Extent) else within(rest, 0, int(divisor) - 1)

    def __divmod__(self, divisor: Size) -> tuple[Size, Size]:
        return self // divisor, self % divisor

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: Size) -> Any:
        return _compared(self - other, "==") if _is_size(other) else NotImplemented

    def __ne__(self, other: Size) -> Any:
        return _compared(self - other, "!=") if _is_size(other) else NotImplemented

    def __ge__(self, other: Size) -> Any:
        return _compared(self - other, ">=") if _is_size(other) else NotImplemented

    def __le__(self, other: Size) -> Any:
        return _compared(other - self, ">=") if _is_size(other) else NotImplemented

    def __gt__(self, other: Size) -> Any:
        return self - 1 >= other

    def __lt__(self, other: Size) -> Any:
        return self + 1 <= other


@dataclass(frozen=True, eq=False)
class Condition:
    """`value` stands in `relation` to zero."""

    value: Extent
    relation: str  # "==", "!=" or ">="
    is_capacity: bool = False  # if it fails, a plan with more room would do

    def __bool__(self) -> bool:
        if self.relation == ">=":
            raise Undecided
        if _guards.get() is not None:
            guard(Condition(self.value, "!="))
        return self.relation == "!="

    def __str__(self) -> str:
        return f"{self.value} {self.relation} 0"


_guards: contextvars.ContextVar[list[Condition] | None] = contextvars.ContextVar(
    "guards", default=None
)


@contextlib.contextmanager
def recording_guards() -> Iterator[list[Condition]]:
    """Collect the conditions that the code inside takes for granted."""
    guards: list[Condition] = []
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def guard(condition: Condition) -> None:
    if (guards := _guards.get()) is None:
        raise Undecided
    guards.append(condition)


def variable(slot: int, low: int, high: int) -> Extent:
    return Extent({Variable(slot, low, high): 1}, 0, low, high)


def as_variable(size: Size) -> Variable | None:
    """The variable that it is, if it is no more than that."""
    if isinstance(size, Extent) and not size.constant and list(size.terms.values()) == [1]:
        return next((atom for atom in size.terms if isinstance(atom, Variable)), None)
    return None


def is_live(sizes: Iterable[Size]) -> bool:
    return any(isinstance(size, Extent) for size in sizes)


def is_read(size: Size) -> bool:
    """Whether it rests on a tensor's value, which nothing bounds but its integer type."""
    return any(variable.high >= _INT32_MAX for variable in variables([size]))


def bounds(size: Size) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Extent) else (int(size), int(size))


def capacity(size: Size) -> int:
    return size.high if isinstance(size, Extent) else size


def capacities(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple([size.high if isinstance(size, Extent) else size for size in sizes])


def same(a: Size, b: Size) -> bool:
    """Whether they are equal in every run. It records no guard."""
    return (a == b) is True if is_live((a, b)) else a == b


def within(size: Size, low: float, high: float) -> Size:
    """With tighter bounds, which the caller has proved or guarded."""
    if not isinstance(size, Extent):
        return size
    return _linear(size.terms, size.constant, max(size.low, low), min(size.high, high))


def minimum(a: Size, b: Size) -> Size:
    if not is_live((a, b)):
        return min(a, b)
    low, high = map(min, bounds(a), bounds(b))
    least, most = bounds(a - b)
    if most <= 0 or least >= 0:
        return within(a if most <= 0 else b, low, high)
    loosest = map(min, _bounds_of_form(a), _bounds_of_form(b))
    return within(_operation("minimum", (a, b), *loosest), low, high)


def maximum(a: Size, b: Size) -> Size:
    if not is_live((a, b)):
        return max(a, b)
    low, high = map(max, bounds(a), bounds(b))
    least, most = bounds(a - b)
    if most <= 0 or least >= 0:
        return within(b if most <= 0 else a, low, high)
    loosest = map(max, _bounds_of_form(a), _bounds_of_form(b))
    return within(_operation("maximum", (a, b), *loosest), low, high)


def variables(sizes: Iterable[Size]) -> list[Variable]:
    """Those that the sizes depend on, each once."""
    seen: dict[Atom, None] = {}
    pending = list(sizes)
    while pending:
        for atom in _terms(pending.pop()):
            if atom not in seen:
                seen[atom] = None
                pending += atom.operands if isinstance(atom, Operation) else ()
    return [atom for atom in seen if isinstance(atom, Variable)]


def _is_size(value: object) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _is_nested(size: Size) -> bool:
    return any(isinstance(atom, Operation) for atom in _terms(size))


def _terms(size: Size) -> Mapping[Atom, int]:
    return size.terms if isinstance(size, Extent) else {}


def _constant(size: Size) -> int:
    return size.constant if isinstance(size, Extent) else int(size)


def _form(size: Size) -> Hashable:
    return frozenset(_terms(size).items()), _constant(size)


def _bounds_of_form(size: Size) -> tuple[int, int]:
    """What holds wherever the form is used, whichever guards have passed."""
    low = high = _constant(size)
    for atom, coefficient in _terms(size).items():
        ends = coefficient * atom.low, coefficient * atom.high
        low, high = low + min(ends), high + max(ends)
    for atom, coefficient in _terms(size).items():
        if isinstance(atom, Operation) and atom.name == "floor_divide":
            dividend, divisor = atom.operands
            times, rest = divmod(coefficient, divisor)
            if not rest and not _terms(size).keys().isdisjoint(dividend.terms):
                # d * (x // d) is x less a remainder, and x may then cancel, as in SAME padding.
                terms = Counter({**size.terms, atom: 0})
                terms.update({own: times * n for own, n in dividend.terms.items()})
                kept = {own: n for own, n in terms.items() if n}
                least, most = _bounds_of_form(
                    Extent(kept, size.constant + times * dividend.constant, 0, 0)
                )
                remainders = 0, -times * (divisor - 1)
                return max(low, least + min(remainders)), min(high, most + max(remainders))
    return low, high


def _linear(
    terms: Mapping[Atom, int], constant: int, low: float = -math.inf, high: float = math.inf
) -> Size:
    terms = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
    if not terms:
        return constant
    extent = Extent(terms, constant, 0, 0)
    least, most = _bounds_of_form(extent)
    extent.low, extent.high = int(max(low, least)), int(min(high, most))
    if extent.low > extent.high:  # A guard that always fails leads here.
        raise Undecided
    return extent.low if extent.low == extent.high else extent


_operations: weakref.WeakValueDictionary[Hashable, Operation] = weakref.WeakValueDictionary()


def _operation(name: str, operands: Sequence[Size], low: int, high: int) -> Size:
    key = name, frozenset(Counter(map(_form, operands)).items())
    return _linear({_operations.setdefault(key, Operation(name, tuple(operands), low, high)): 1}, 0)


def _compared(difference: Size, relation: str) -> bool | Condition:
    low, high = bounds(difference)
    if relation == ">=" and (low >= 0 or high < 0):
        return low >= 0
    if relation != ">=" and (low == high == 0 or low > 0 or high < 0):
        return (low == 0) == (relation == "==")
    return Condition(difference, relation)


def _product_bounds(ranges: Iterable[tuple[int, int]]) -> tuple[int, int]:
    low = high = 1
    for ends in ranges:
        corners = [a * b for a in (low, high) for b in ends]
        low, high = min(corners), max(corners)
    return low, high


def _factorized(size: Extent) -> tuple[int, list[Extent]]:
    """A whole number, and the extents that it multiplies."""
    common = math.gcd(size.constant, *size.terms.values())
    rest = size // common
    (atom, coefficient), *others = rest.terms.items()
    is_one_atom = not others and coefficient == 1 and not rest.constant
    if is_one_atom and isinstance(atom, Operation) and atom.name == "product":
        return common, list(atom.operands)
    return common, [rest]


def _product(factors: Sequence[Extent]) -> Size:
    if len(factors) < 2:
        return factors[0] if factors else 1
    # Bounds that rest on a guard must not travel with an atom, which all equal products share.
    unguarded = [_linear(factor.terms, factor.constant) for factor in factors]
    return _operation("product", unguarded, *_product_bounds(map(bounds, unguarded)))


def _exact_quotient(dividend: Extent, divisor: Extent) -> Size:
    """By cancelling factors, as for the size that a reshape leaves open."""
    (a, factors), (b, cancelled) = _factorized(dividend), _factorized(divisor)
    for factor in cancelled:
        position = next((at for at, x in enumerate(factors) if same(x, factor)), None)
        if position is None:
            raise Undecided
        del factors[position]
    quotient = _product(factors) * a // b
    if dividend.low >= 0 and divisor.low >= 0:
        return within(quotient, 0, math.inf)
    return quotient
