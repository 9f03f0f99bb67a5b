"""Errors that are qrt's, and also of the types that code written for the peers catches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from qrt.errors import Error, UnsupportedError
from qrt.graph import Shape
from qrt.limits import out_of_memory


class RunError(Error, RuntimeError):
    """Tensors cannot be allocated, or a run cannot be made."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of the wrong Python type."""


class DelegateError(UnsupportedError, ValueError, OSError):
    """The peers raise ValueError for a missing device, and OSError for a missing library."""


def converted(error: Error | MemoryError, kind: type[Error]) -> Error:
    return kind(str(out_of_memory(error) if isinstance(error, MemoryError) else error))


@contextlib.contextmanager
def raised_as(kind: type[Error]) -> Iterator[None]:
    """Entering it takes as long as a small model's run, so hot paths use `converted`."""
    try:
        yield
    except (Error, MemoryError) as error:
        raise converted(error, kind) from error


def require_resizable(name: str, allowed: Shape, shape: Shape, strict: bool) -> None:
    """`allowed` has -1 where the model leaves a dimension free."""
    fits = len(shape) == len(allowed) and all(a in (n, -1) for a, n in zip(allowed, shape))
    is_negative = min(shape, default=0) < 0
    if is_negative or (strict and not fits):
        rule = "a size is negative" if is_negative else "strict=True only changes a dimension of -1"
        raise RunError(f"cannot resize {name} from {list(allowed)} to {list(shape)}: {rule}")
