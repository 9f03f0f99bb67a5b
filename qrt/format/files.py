"""Find a model's bytes: in memory, in a file, in an nnpackage folder or in a container."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from qrt import on_demand
from qrt.errors import InputError, ModelError
from qrt.format import snapshots
from qrt.format.schema import DIALECTS
from qrt.graph import Model

if TYPE_CHECKING:
    import pathlib

    from qrt.format import containers
else:
    containers = on_demand.Module("qrt.format.containers")
    pathlib = on_demand.Module("pathlib")  # It would be a sixth of `import qrt`.

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

PRECOMPILED = b"\x89qrtcode"
"""How a file of `qrt compile` starts. It is machine code, and so never taken for a model."""

_MAX_NESTING = 4  # MediaPipe puts containers into containers, and a zip can hold itself
_TOO_DEEP = f"it has containers within containers, {_MAX_NESTING} deep: unpack it"
_HEAD_BYTES = 1 << 16  # enough to tell what a file is, even C source under a licence


class ModelFile(NamedTuple):
    """A model's flatbuffer, and what lies beside it."""

    content: memoryview
    folder: str | None = None  # of a file on its own
    name: str = ""  # within its container
    parts: Mapping[str, memoryview] = {}  # of its container
    is_on_disk: bool = False  # Otherwise it may be a secret, and none of it may go to a disk.
    container: ModelFile | None = None
    is_chosen: bool = False  # by a path that leads into its container

    def part(self, name: str) -> ModelFile:
        """Another model of its container."""
        return self._replace(content=self.parts[name], folder=None, name=name)

    @property
    def outermost(self) -> ModelFile:
        """The whole file that it is, or lies in."""
        return self.container.outermost if self.container else self

    @property
    def place(self) -> tuple[str, ...]:
        """The names that lead to it from the outermost container."""
        return (*self.container.place, self.name) if self.container else ()

    def weights(self, group: str) -> memoryview:
        """A group of external buffers: the model's weight section, or a file of that name."""
        for name in (f"{self.name}.weights", posixpath.join(posixpath.dirname(self.name), group)):
            if (part := self.parts.get(name)) is not None:
                return part
        if self.folder is None:
            raise ModelError(f"its values are in another file, {group!r}, which is not with it")
        path = _path_within(pathlib.Path(self.folder), group, "the model's folder", "weights")
        return _read(path).content


def find_model(source: Source, *, or_largest: bool = False) -> ModelFile:
    """A path may lead into a container, as into a folder: `hands.task/landmarks.tflite`.

    Of several models with no main one, it must name one, unless the largest will do.
    """
    if not isinstance(source, (str, os.PathLike)):
        return _unpack(ModelFile(_frozen(source)), "FILE", "", or_largest)
    path = os.fsdecode(source)
    if os.path.isdir(path):
        return _read(_in_nnpackage(pathlib.Path(path)))._replace(folder=path)
    file, wanted = path, ""
    if not os.path.isfile(path):
        on_disk = file_at(whole := pathlib.Path(path))
        file, wanted = str(on_disk), "/".join(whole.relative_to(on_disk).parts)
    found = _read(file, _may_hold_a_model)
    found = found._replace(folder=os.path.dirname(file), is_chosen=bool(wanted))
    return _unpack(found, file, wanted, or_largest)


def models_in(file: ModelFile) -> Iterator[ModelFile]:
    """The file itself, or else each model that it holds, at any depth."""
    container = None if _is_model(file.content) else containers.open_container(file.content)
    if container is None:
        yield file
    elif len(file.place) == _MAX_NESTING:
        raise ModelError(_TOO_DEEP)
    else:
        for name in container.models:
            yield from models_in(_member(file, container, name))


def file_at(path: pathlib.Path) -> pathlib.Path:
    """The file on disk that a path names, or leads into."""
    return next(filter(os.path.isfile, (path, *path.parents)), path)


def file_of(model: Model) -> bytes:
    """Bytes that `load` turns back into the model, external weights and all."""
    return containers.zipped_with_weights(model) if model.weights else bytes(model.content)


def _is_model(content: memoryview) -> bool:
    return bytes(content[4:8]) in DIALECTS


def _may_hold_a_model(head: memoryview) -> bool:
    return _is_model(head) or containers.is_container(head)


def _unpack(found: ModelFile, path: str, wanted: str, or_largest: bool) -> ModelFile:
    for _ in range(_MAX_NESTING):
        content = found.content
        if content[: len(PRECOMPILED)] == PRECOMPILED:
            raise ModelError(
                "it is a file of `qrt compile`, and no model: give the model that it was made "
                "from, and name this file with --compiled, compiled= or QRT_COMPILED"
            )
        container = None if _is_model(content) else containers.open_container(content)
        if container is None:
            if wanted:
                raise ModelError(f"{path} is no folder or container, so it cannot hold {wanted}")
            return found
        name = container.choose(wanted, path, or_largest)
        found = _member(found, container, name)
        path, wanted = f"{path}/{name}", wanted[len(name) + 1 :]
    raise ModelError(_TOO_DEEP)


def _member(file: ModelFile, container: containers.Container, name: str) -> ModelFile:
    return file._replace(parts=container.parts, container=file).part(name)


def _frozen(source: bytes | bytearray | memoryview) -> memoryview:
    try:
        view = memoryview(source)
    except TypeError:
        raise InputError(f"a model is a path or bytes, not {type(source).__name__}") from None
    # What has been checked must not change afterwards, as a read-only mmap or view still can.
    is_fixed = isinstance(view.obj, bytes) and view.c_contiguous
    return view.cast("B") if is_fixed else memoryview(view.tobytes())


def _read(
    path: str | pathlib.Path, is_wanted: Callable[[memoryview], bool] = lambda head: True
) -> ModelFile:
    """Only the head of a file that is not wanted, such as a video that was given for a model."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ModelError("it is a pipe or a device: give a file, or its bytes in Python")
            if not status.st_size:
                raise ModelError("the file is empty")
            if not is_wanted(head := memoryview(file.read(_HEAD_BYTES))):
                return ModelFile(head)
            return ModelFile(snapshots.snapshot(file), is_on_disk=snapshots.is_on_disk(status))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the file: {getattr(error, 'strerror', error)}") from error


def _path_within(folder: pathlib.Path, name: str, place: str, role: str) -> pathlib.Path:
    """A name from a stranger's file must not reach the user's other folders."""
    if "\0" in name or not os.path.isfile(folder / name):
        raise ModelError(f"{place} lacks its {role} {name!r}")
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"the path of its {role}, {name!r}, leads out of {place}")
    return path


def _in_nnpackage(folder: pathlib.Path) -> pathlib.Path:
    manifest = containers.MANIFEST
    if not os.path.isfile(folder / manifest):
        raise ModelError(f"a folder must be an nnpackage, but this one has no {manifest}")
    name = containers.model_named_in(_read(folder / manifest).content)
    return _path_within(folder, str(name), "the package", "model")
