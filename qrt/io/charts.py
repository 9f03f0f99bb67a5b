"""Write a matplotlib figure in the format that its file's name says."""

from __future__ import annotations

import importlib.util
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrt.errors import InputError, UnsupportedError
from qrt.writing import writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_chart(path: Path) -> None:
    """Refuse, before any work is done, what `save_chart` could not do."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"cannot write {path}: its name must end in one of {' '.join(_SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise UnsupportedError("--plot needs matplotlib: pip install matplotlib")


def save_chart(path: Path, figure: Figure, **options: Any) -> None:
    with writing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script without a font
        figure.savefig(file, format=path.suffix.lower()[1:], **options)
