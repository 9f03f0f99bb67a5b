"""The cache's keys. Each hashes what is known before planning, and all that could change a plan."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import zipimport
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt import on_demand
from qrt.graph import Model
from qrt.limits import limits
from qrt.mapping import release_pages

if TYPE_CHECKING:
    import hashlib
    import zipfile

    import blake3
else:
    blake3, hashlib = on_demand.Module("blake3"), on_demand.Module("hashlib")
    zipfile = on_demand.Module("zipfile")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NEVER_PLAN = (
    "__pycache__",
    "__pyinstaller",
    "cli",
    "diagnose",
    "interpreter",
    "io",
    "language",
    "optimize",
    "predict",
)
_CODE_SUFFIXES = (".py", ".pyc")
_CHUNK_BYTES = 4 << 20
_READ_BYTES = 64 << 10
_KEY_DIGITS = 40


def hasher(start: bytes = b"") -> Any:
    return _hash_function()(start)


@functools.cache
def _hash_function() -> Callable[[bytes], Any]:
    """BLAKE3 is as hard to forge as SHA-256, and keeps up with memory. It only saves time."""
    try:
        return blake3.blake3
    except ImportError:  # Its library needs more of Windows than wine 8 has.
        return hashlib.sha256


def key_of(*parts: object) -> str:
    """Of bytes, of arrays, and of values whose repr says all about them."""
    digest = hasher()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr((part.dtype.str, part.shape)).encode())
            part = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        content = part if isinstance(part, (bytes, memoryview)) else repr(part).encode()
        digest.update(len(content).to_bytes(8, "little"))
        digest.update(content)
    return digest.hexdigest()[:_KEY_DIGITS]


def model_key(model: Model) -> str:
    """Of its content, since a file can change and keep its name, size and time."""
    digest = hasher()
    for name, content in [("", model.content), *model.weights.items()]:
        digest.update(repr((name, len(content))).encode())
        for start in range(0, len(content), _CHUNK_BYTES):
            digest.update(content[start : start + _CHUNK_BYTES])
            release_pages(content)
    return digest.hexdigest()[:_KEY_DIGITS]


def planner_key() -> str:
    """Of whatever turns a model into an Image: qrt, the processor and the user's settings."""
    return key_of(code_key(), _processor(), os.environ.get("QRT_ISA"), limits.on_models())


@functools.cache
def code_key() -> str:
    """Of the source that plans, and of the Python and NumPy that compute its tables."""
    digest = hasher(repr((sys.version, np.__version__)).encode())
    for piece in _code():
        digest.update(piece)
    return digest.hexdigest()[:_KEY_DIGITS]


def _code() -> Iterator[bytes]:
    """The package is a folder, or part of a zip, or frozen into the program."""
    if os.path.isfile(__file__):
        for path in _sources(_PACKAGE):
            yield path.removeprefix(_PACKAGE).encode()
            yield from _chunks(path)
    elif isinstance(loader := __spec__.loader, zipimport.zipimporter):
        folder = os.path.relpath(_PACKAGE, loader.archive).replace(os.sep, "/")
        with zipfile.ZipFile(loader.archive) as archive:
            for name in sorted(archive.namelist()):
                if name.startswith(f"{folder}/") and name.endswith(_CODE_SUFFIXES):
                    yield name.encode()
                    yield archive.read(name)
    else:
        yield from _chunks(sys.executable)


def _chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(_READ_BYTES), b"")


def _sources(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(_CODE_SUFFIXES):
            yield entry.path
        elif entry.name not in _NEVER_PLAN and entry.is_dir():
            yield from _sources(entry.path)


@functools.cache
def _processor() -> tuple[object, ...]:
    """Machines may share a home folder. Asking LLVM would take longer than the rest of a start.

    NumPy asks the processor itself, so it also sees through emulators, but it lists fewer features.
    """
    described = [os.environ.get("PROCESSOR_IDENTIFIER")]  # on Windows
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as file:
        for line in iter(file.readline, b"\n"):
            if not line:
                break
            if line.startswith((b"model", b"flags", b"Features", b"CPU part")):
                described.append(line.decode("latin-1"))
    return sys.platform, described, cpu_features()


def cpu_features() -> dict[str, bool]:
    """As NumPy found them. The list is not public, and qrt does without it if it moves."""
    for package in ("numpy._core", "numpy.core"):
        if module := sys.modules.get(f"{package}._multiarray_umath"):
            return getattr(module, "__cpu_features__", {})
    return {}
