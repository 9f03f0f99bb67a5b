"""Where the bundled demo is."""

from __future__ import annotations

from pathlib import Path


def demo_files() -> tuple[Path, Path]:
    """The model and its picture: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "models" if (package / "models").is_dir() else package.parent / "models"
    return folder / "digits_int8.tflite", folder / "digits_sample.png"
