"""Numbers that a kernel loads from a table, so that layers which differ only in them share it.

Each Op has its own table and emits its own text, and Ops share a kernel only where the texts are
equal. So Python may branch on a Loaded number, or prove a shortcut for it, as for any int.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def _staying_loaded(operation: Callable[..., int]) -> Any:
    def method(*operands: object) -> object:
        result = operation(*operands)
        return result if result is NotImplemented else Loaded(result)

    return method


class Loaded(int):
    """These operators give a Loaded too, such as a count of tiles from a size.

    Any other gives a plain int, which goes into the code: still right, but less often shared.
    """

    __add__ = __radd__ = _staying_loaded(int.__add__)
    __mul__ = __rmul__ = _staying_loaded(int.__mul__)
    __sub__ = _staying_loaded(int.__sub__)
    __floordiv__ = _staying_loaded(int.__floordiv__)
