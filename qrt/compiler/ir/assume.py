"""What a kernel takes for granted of a view. Each states that before it emits any code.

A view can have any strides: negative, 0 where it broadcasts, and arbitrary on an axis of size 1. A
kernel that states nothing reads and writes single elements, or goes through a `Tile`.

A rule must copy an operand that its kernel cannot take. These checks stop a rule that forgot to,
which would otherwise give wrong results in silence.
"""

from __future__ import annotations

from qrt.compiler.memory.views import View
from qrt.errors import UnsupportedError


class BrokenAssumption(UnsupportedError):
    """A fault in a lowering rule or a pass, and never in the model."""


def contiguous(*views: View, axis: int = -1) -> None:
    """Neighbours along the axis come in one vector load."""
    for view in views:
        _check(view, view.is_contiguous_along(axis), f"contiguous along axis {axis}")


def contiguous_either_way(*matrices: View) -> None:
    for view in matrices:
        _check(view, view.is_contiguous_either_way, "contiguous along its rows or its columns")


def contiguous_or_broadcast(*views: View, axis: int) -> None:
    for view in views:
        holds = view.strides[axis] == 0 or view.is_contiguous_along(axis)
        _check(view, holds, f"contiguous or broadcast along axis {axis}")


def dense(*views: View, first_axis: int = 0) -> None:
    """From `first_axis` on, the elements are one run in row-major order."""
    for view in views:
        _check(view, view.is_dense_from(first_axis), f"dense from axis {first_axis} on")


def distinct(view: View, *, first_axis: int) -> None:
    _check(view, not view.repeats_from(first_axis), f"free of repeats from axis {first_axis} on")


def fit(*views: View) -> None:
    """Tiles may overhang live extents, up to their capacities."""
    for view in views:
        _check(view, view.fits, "inside its buffer at full capacity")


def _check(view: View, holds: bool, assumption: str) -> None:
    if not holds:
        raise BrokenAssumption(
            f"a native kernel was given {view.dtype}{list(view.shape)} with strides "
            f"{list(view.strides)}, which is not {assumption}. That is a fault in qrt: "
            "until it is mended, run this model with jit=False or --no-jit"
        )
