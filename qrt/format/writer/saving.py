"""The one way to put a model's bytes into a file, whose name says in which form."""

from __future__ import annotations

from pathlib import Path

from qrt.format import c_array
from qrt.writing import writing


def save_model(path: Path, content: bytes) -> None:
    """A C or C++ file gets them as an array, and any other as they are."""
    with writing(path) as file:
        if c_array.names_c_source(path):
            file.writelines(f"{line}\n".encode() for line in c_array.source_lines(path, content))
        else:
            file.write(content)
