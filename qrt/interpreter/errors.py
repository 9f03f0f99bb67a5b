"""Errors that are qrt's, and also of the types that code written for the peers catches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from qrt.errors import Error, UnsupportedError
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
