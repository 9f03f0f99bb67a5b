"""Everything that qrt raises on purpose."""


class Error(Exception):
    """The base of every error that qrt raises on purpose."""


class ModelError(Error):
    """The model cannot be read, or it breaks the format's rules."""


class UnsupportedError(Error):
    """The model is well formed, but uses something that qrt has no kernel for."""


class InputError(Error, ValueError):
    """An input or an argument has the wrong shape, type or value."""


class LimitError(Error):
    """The work is past one of qrt's adjustable limits."""
