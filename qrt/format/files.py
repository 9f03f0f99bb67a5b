"""Find a model's bytes: in memory, in a file, or in an nnpackage folder or zip."""

from __future__ import annotations

import json
import mmap
import os
from pathlib import Path, PurePosixPath

from qrt.errors import InputError, ModelError, UnsupportedError
from qrt.format.schema import DIALECTS
from qrt.limits import limits

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_MANIFEST = PurePosixPath("metadata/MANIFEST")


def model_bytes(source: Source) -> memoryview:
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        content = _from_folder(path) if os.path.isdir(path) else _map(path)
    else:
        content = _frozen(source)
    if content[:4] == b"PK\3\4" and bytes(content[4:8]) not in DIALECTS:
        return _from_zip(content)
    return content


def _frozen(source: bytes | bytearray | memoryview) -> memoryview:
    try:
        view = memoryview(source)
    except TypeError:
        raise InputError(f"a model is a path or bytes, not {type(source).__name__}") from None
    # What has been checked must not change afterwards.
    return view.cast("B") if view.readonly and view.c_contiguous else memoryview(view.tobytes())


def _map(path: Path) -> memoryview:
    try:
        with open(path, "rb") as file:
            if file.seekable() and not os.fstat(file.fileno()).st_size:
                raise ModelError("the file is empty")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the file: {getattr(error, 'strerror', error)}") from error


def _from_folder(folder: Path) -> memoryview:
    if not os.path.isfile(folder / _MANIFEST):
        raise ModelError(f"a folder must be an nnpackage, but this one has no {_MANIFEST}")
    name = _model_named_in(_map(folder / _MANIFEST))
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"the nnpackage's model {str(name)!r} is a link out of the package")
    if not os.path.isfile(path):
        raise ModelError(f"the nnpackage lacks its model {str(name)!r}")
    return _map(path)


def _from_zip(content: memoryview) -> memoryview:
    from qrt.format.archive import Archive

    archive = Archive(content)
    names = {PurePosixPath(name): name for name in archive}
    manifests = [path for path in names if path.parts[-2:] == _MANIFEST.parts]
    if len(manifests) != 1:
        raise ModelError(
            f"a zip must be one nnpackage, with one {_MANIFEST}; unpack it and name the model file"
        )
    path = manifests[0].parents[1] / _model_named_in(archive[names[manifests[0]]])
    if path not in names:
        raise ModelError(f"the nnpackage lacks its model {str(path)!r}")
    return memoryview(archive[names[path]])


def _model_named_in(manifest: bytes | memoryview) -> PurePosixPath:
    limits.check("archive_bytes", len(manifest), "the nnpackage's MANIFEST")
    try:
        names = [PurePosixPath(name) for name in json.loads(bytes(manifest))["models"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError('the nnpackage\'s MANIFEST must be JSON that lists "models"') from error
    if len(names) != 1:
        raise UnsupportedError(
            f"the nnpackage has {len(names)} models, and qrt runs one: name the model file itself"
        )
    if names[0].is_absolute() or ".." in names[0].parts or "\0" in str(names[0]):
        raise ModelError(f"the nnpackage's model {str(names[0])!r} is outside the package")
    return names[0]
