"""Find a model's bytes: in memory, in a file, in an nnpackage folder or in a container."""

from __future__ import annotations

import mmap
import os
import posixpath
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from qrt import on_demand
from qrt.errors import InputError, ModelError
from qrt.format.schema import DIALECTS
from qrt.graph import Model

if TYPE_CHECKING:
    import pathlib
else:
    pathlib = on_demand.Module("pathlib")  # It would be a sixth of `import qrt`.

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

_MAX_NESTING = 4  # MediaPipe puts bundles into bundles, and a zip can hold itself

# Windows lets nobody replace or delete a mapped file, so there only large models are mapped.
_LEAST_MAPPED_BYTES = 256 << 20 if os.name == "nt" else 0


class ModelFile(NamedTuple):
    """A model's flatbuffer, and what lies beside it."""

    content: memoryview
    folder: str | None = None  # of a file on its own
    name: str = ""  # within its container
    parts: Mapping[str, memoryview] = {}  # of its container

    def weights(self, group: str) -> memoryview:
        """A group of external buffers: the model's weight section, or a file of that name."""
        for name in (f"{self.name}.weights", posixpath.join(posixpath.dirname(self.name), group)):
            if (part := self.parts.get(name)) is not None:
                return part
        if self.folder is None:
            raise ModelError(f"its values are in another file, {group!r}, which is not with it")
        return _map_within(pathlib.Path(self.folder), group, "the model's folder", "weights")


def find_model(source: Source) -> ModelFile:
    """A path may lead into a container, as into a folder: `hands.task/landmarks.tflite`."""
    if not isinstance(source, (str, os.PathLike)):
        return _unpack(ModelFile(_frozen(source)), "FILE", "")
    path = os.fsdecode(source)
    if os.path.isdir(path):
        return ModelFile(_from_nnpackage(pathlib.Path(path)), path)
    file, wanted = path, ""
    if not os.path.isfile(path):
        on_disk = file_at(whole := pathlib.Path(path))
        file, wanted = str(on_disk), "/".join(whole.relative_to(on_disk).parts)
    return _unpack(ModelFile(_map(file), os.path.dirname(file)), file, wanted)


def file_at(path: pathlib.Path) -> pathlib.Path:
    """The file on disk that a path names, or leads into."""
    return next(filter(os.path.isfile, (path, *path.parents)), path)


def file_of(model: Model) -> bytes:
    """Bytes that `load` turns back into the model, external weights and all."""
    return _containers().zipped_with_weights(model) if model.weights else bytes(model.content)


def _containers() -> ModuleType:
    return on_demand.module("qrt.format.containers")


def _unpack(found: ModelFile, path: str, wanted: str) -> ModelFile:
    for _ in range(_MAX_NESTING):
        is_model = bytes(found.content[4:8]) in DIALECTS
        container = None if is_model else _containers().open_container(found.content)
        if container is None:
            if wanted:
                raise ModelError(f"{path} is no folder or bundle, so it cannot hold {wanted}")
            return found
        name = container.choose(wanted, path)
        found = ModelFile(container.parts[name], None, name, container.parts)
        path, wanted = f"{path}/{name}", wanted[len(name) + 1 :]
    raise ModelError(f"it has bundles within bundles, {_MAX_NESTING} deep: unpack it")


def _frozen(source: bytes | bytearray | memoryview) -> memoryview:
    try:
        view = memoryview(source)
    except TypeError:
        raise InputError(f"a model is a path or bytes, not {type(source).__name__}") from None
    # What has been checked must not change afterwards.
    return view.cast("B") if view.readonly and view.c_contiguous else memoryview(view.tobytes())


def _map(path: str | pathlib.Path) -> memoryview:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.seekable() and not size:
                raise ModelError("the file is empty")
            if size < _LEAST_MAPPED_BYTES:
                return memoryview(file.read())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the file: {getattr(error, 'strerror', error)}") from error


def _map_within(folder: pathlib.Path, name: str, place: str, role: str) -> memoryview:
    """A name from a stranger's file must not reach the user's other folders."""
    if "\0" in name or not os.path.isfile(folder / name):
        raise ModelError(f"{place} lacks its {role} {name!r}")
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"the path of its {role}, {name!r}, leads out of {place}")
    return _map(path)


def _from_nnpackage(folder: pathlib.Path) -> memoryview:
    manifest = _containers().MANIFEST
    if not os.path.isfile(folder / manifest):
        raise ModelError(f"a folder must be an nnpackage, but this one has no {manifest}")
    name = _containers().model_named_in(_map(folder / manifest))
    return _map_within(folder, str(name), "the package", "model")
