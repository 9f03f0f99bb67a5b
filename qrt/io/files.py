"""What every reader and writer shares."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from qrt.errors import InputError


@dataclasses.dataclass(frozen=True)
class File:
    """Read from disk as it is needed, unless its content is given."""

    path: Path
    content: bytes | None = dataclasses.field(default=None, repr=False)

    @property
    def data(self) -> bytes:
        return self.path.read_bytes() if self.content is None else self.content

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)

    def __reduce__(self) -> tuple[Any, ...]:
        return _at_path, (File, self.path.as_posix(), self.content)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One sample of an .npz that holds many: its arrays, under the archive's names."""

    path: Path
    arrays: Mapping[str, np.ndarray] = dataclasses.field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _at_path, (Row, self.path.as_posix(), self.arrays)


def _at_path(kind: type, path: str, content: object) -> Any:
    """Paths are pickled as text, since Linux cannot unpickle one from Windows."""
    return kind(Path(path), content)


def decode(data: bytes, warnings: list[str] | None = None) -> str:
    """UTF-8, or UTF-16 with its mark. Anything else is taken for Windows-1252, with a warning."""
    from charset_normalizer import from_bytes

    # The first that decodes wins: ranking by content misreads short files, even valid UTF-8.
    unranked: dict[str, Any] = {
        "threshold": 10,
        "language_threshold": 2,
        "steps": 1,
        "chunk_size": 1,
    }
    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], **unranked).best()
    if match is None or "\0" in str(match):
        raise InputError("it is not text in a known encoding: save it as UTF-8")
    if match.encoding == "cp1252" and warnings is not None:
        warnings.append(
            "it is not UTF-8, so the encoding Windows-1252 (cp1252) is assumed: "
            "if names look wrong, save it as UTF-8"
        )
    return str(match)


def describe(error: BaseException) -> str:
    """An error's message, without Python's `[Errno 2]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def check_destination(path: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse, before any work is done, a place that cannot or must not be written."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input, and would be overwritten: choose another name")


def to_json(value: object) -> str:
    """Strict JSON, on one line, of dataclasses, arrays and plain data. NaN becomes null."""
    return json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return _plain(value.tolist())
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)
