"""The checkpoint: an .npz of plain arrays, one of which, "header", is JSON in UTF-8.

docs/training.md describes the format. What a released version wrote must keep opening.
"""

from __future__ import annotations

import json
import reprlib
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qrt.errors import InputError
from qrt.writing import writing

FORMAT, VERSION = "qrt-checkpoint", 2
_DIGESTS = ("model", "data")  # settings whose values tell a user nothing
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    header: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]

    def write(self, path: Path) -> None:
        """The file gets all of it, or stays as it was."""
        text = json.dumps({**self.header, "format": FORMAT, "version": VERSION})
        arrays: dict[str, Any] = {"header": np.frombuffer(text.encode(), np.uint8), **self.arrays}
        with writing(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(arrays.pop("header").tobytes())
            kind, version = header["format"], int(header["version"])
        except _DAMAGE as error:
            raise InputError(f"{path} is not a checkpoint, or it is damaged") from error
        if kind != FORMAT:
            raise InputError(f"{path} is not a checkpoint")
        if version > VERSION:
            raise InputError(
                f"{path} has version {version} of the checkpoint format, "
                f"and this qrt reads up to {VERSION}: upgrade it"
            )
        return cls(header, arrays)

    def setting(self, section: str, name: str) -> Any:
        """None if it has none, which `require` reports."""
        stored = self.header.get(section)
        return stored.get(name) if isinstance(stored, dict) else None

    def require(self, section: str, settings: Mapping[str, Any]) -> None:
        """Refuse a checkpoint of a run that this one would not continue."""
        stored = self.header.get(section)
        if not isinstance(stored, dict):
            raise InputError(f"it is not from this kind of run: it has no {section!r} settings")
        for name, value in settings.items():
            if stored.get(name) != value:
                both = f": it has {reprlib.repr(stored.get(name))}, not {reprlib.repr(value)}"
                values = "" if name in _DIGESTS else both
                raise InputError(f"it is from a run that differs in its {name}{values}")
