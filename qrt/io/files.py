"""What every reader and writer shares."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from qrt.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from qrt.io.sound_files import Sound

_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a bad byte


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


@dataclasses.dataclass(frozen=True)
class Line:
    """One text of a file that holds many."""

    path: Path
    number: int
    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _at_path, (Line, self.path.as_posix(), self.number, self.text)


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """A picture as uint8[height, width], with or without an axis of grey, RGB or RGBA."""

    pixels: np.ndarray

    @property
    def is_rgb(self) -> bool:
        return self.pixels.shape[2:] == (3,)


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """What a program has in memory. `path` is only its name in messages."""

    path: Path
    value: Image | Frame | Sound | np.ndarray = dataclasses.field(repr=False)


def _at_path(kind: type, path: str, *content: object) -> Any:
    """Paths are pickled as text, since Linux cannot unpickle one from Windows."""
    return kind(Path(path), *content)


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32. Nothing in a file tells the older encodings apart."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise _not_utf8(data.count(b"\n", 0, error.start) + 1) from error


def read_lines(file: File) -> Generator[str, None, None]:
    """As `decode`, a line at a time, with its end. Files that were joined have several BOMs."""
    with file.open() as stream:
        if not stream.seekable():
            raise InputError("it is a pipe or a device: save its text in a file")
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        number = 0
        try:
            for number, line in enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape"), 1):
                if _UNDECODED.search(line):
                    raise _not_utf8(number)
                yield line.lstrip("\ufeff")
        except UnicodeDecodeError as error:
            raise _not_utf8(number + 1) from error


def _not_utf8(line: int) -> InputError:
    return InputError(
        f"line {line} is not UTF-8, and the file does not say which encoding it has: "
        "save it as UTF-8 (in Excel, as CSV UTF-8)"
    )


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
