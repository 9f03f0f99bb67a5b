"""Which qrt this is. Compiled code serves only the release that made it."""

from __future__ import annotations

import functools
import os
import sys
import zipimport
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import qrt
from qrt import on_demand

if TYPE_CHECKING:
    import zipfile
else:
    zipfile = on_demand.Module("zipfile")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NEVER_PLAN = {
    *("__pycache__", "__pyinstaller", "cli", "deploy", "diagnose", "interpreter", "io"),
    *("language", "optimize", "predict"),
}
_READ_BYTES = 1 << 20


def release() -> str:
    """The version, and a checksum of the source that plans, which tells commits apart."""
    return f"{qrt.__version__}+{_checksum():08x}"


@functools.cache
def _checksum() -> int:
    """It is the same on every system, and from a folder, a zip or a frozen program's sources."""
    checksum = 0
    for name, content in _code(".py") or _code(".pyc") or _program():
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(content.replace(b"\r", b""), checksum)  # as Git adds on Windows
    return checksum


def _code(suffix: str) -> list[tuple[str, bytes]]:
    """Each module's path within the package, and its content."""
    if os.path.isfile(os.path.splitext(__file__)[0] + suffix):
        return sorted(_in_folder("", suffix))
    if isinstance(loader := __spec__.loader, zipimport.zipimporter):
        return sorted(_in_zip(loader.archive, suffix))
    return []


def _in_folder(folder: str, suffix: str) -> Iterator[tuple[str, bytes]]:
    for entry in os.scandir(f"{_PACKAGE}/{folder}"):
        if not _may_plan(entry.name):
            continue
        if entry.name.endswith(suffix):
            with open(entry.path, "rb", buffering=0) as file:
                yield folder + entry.name, file.read()
        elif entry.is_dir():
            yield from _in_folder(f"{folder}{entry.name}/", suffix)


def _in_zip(path: str, suffix: str) -> Iterator[tuple[str, bytes]]:
    package = os.path.relpath(_PACKAGE, path).replace(os.sep, "/") + "/"
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.removeprefix(package)
            if name != member and name.endswith(suffix) and all(map(_may_plan, name.split("/"))):
                yield name, archive.read(member)


def _may_plan(name: str) -> bool:
    """A hidden file is no module: macOS puts a `._x.py` beside each file that it archives."""
    return name not in _NEVER_PLAN and not name.startswith(".")


def _program() -> Iterator[tuple[str, bytes]]:
    """One that has qrt frozen into it."""
    with open(sys.executable, "rb") as file:
        yield from (("", chunk) for chunk in iter(lambda: file.read(_READ_BYTES), b""))
