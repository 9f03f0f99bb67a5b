"""Where the bundled demo is."""

from __future__ import annotations

import atexit
import contextlib
from importlib import resources
from pathlib import Path

_NAMES = "digits_int8.tflite", "digits_sample.png"


def demo_files() -> tuple[Path, Path]:
    """The model and its picture: inside the package in a wheel, and beside it in a checkout."""
    folder = resources.files("qrt") / "models"
    if not folder.is_dir():
        folder = Path(__file__).resolve().parents[2] / "models"
    copies = contextlib.ExitStack()  # of files that are in a zip
    atexit.register(copies.close)
    model, picture = (copies.enter_context(resources.as_file(folder / name)) for name in _NAMES)
    return model, picture
