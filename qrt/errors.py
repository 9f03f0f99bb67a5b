"""Everything that qrt raises on purpose."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of every error that qrt raises on purpose."""


class ModelError(Error):
    """The model cannot be read, or it breaks the format's rules."""


class UnsupportedError(Error):
    """The model is well formed, but uses something that qrt has no kernel for."""


class InputError(Error, ValueError):
    """An input or an argument has the wrong shape, type or value."""


class OptionError(InputError):
    """The options do not suit the model. No other input would do better, so a job stops."""


class LimitError(Error):
    """The work is past one of qrt's adjustable limits."""


@contextlib.contextmanager
def naming(subject: object) -> Iterator[None]:
    """Start the message of any error with what it is about, such as a file or a tensor."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from error
