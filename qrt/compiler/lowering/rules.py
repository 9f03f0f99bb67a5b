"""The registry of lowering rules, and how a rule declines a case that it does not cover."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from qrt.compiler.ir.values import BOOL, F32, I8, I16, I32, I64, U8, U32, U64
from qrt.compiler.memory.views import View

NATIVE_TYPES = (BOOL, U8, I8, I16, I32, I64, F32, np.dtype(np.complex64))
WIDE_UNSIGNED = (U32, U64)

Rule = Callable[..., "View | Sequence[View]"]
"""(lowering, params, *operands) -> results, which need only have their outputs' sizes."""

RULES: dict[Callable[..., Any], Rule] = {}
LIVE_RULES: set[Callable[..., Any]] = set()
UNSIGNED_RULES: set[Callable[..., Any]] = set()
_SomeRule = TypeVar("_SomeRule", bound=Rule)


def lowers(
    *kernels: Callable[..., Any], live: bool = False, unsigned: bool = False
) -> Callable[[_SomeRule], _SomeRule]:
    """Register the native counterpart of cker kernels.

    With `live`, its shapes and Params may hold live extents, as those of elementwise rules always
    may. Where it then needs a plain number, it declines. With `unsigned`, it also takes and gives
    the WIDE_UNSIGNED types.
    """

    def register(rule: _SomeRule) -> _SomeRule:
        RULES.update(dict.fromkeys(kernels, rule))
        LIVE_RULES.update(kernels if live else ())
        UNSIGNED_RULES.update(kernels if unsigned else ())
        return rule

    return register


class Declined(Exception):
    """A rule does not cover this case, so the Layer runs in NumPy."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def constant(view: View) -> np.ndarray:
    require(view.is_constant)
    return view.values()


def is_constant(view: View) -> bool:
    return view.is_constant
