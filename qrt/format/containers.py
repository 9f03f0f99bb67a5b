"""Files that hold models: a .litertlm, a MediaPipe .task, an nnpackage or another zip, C source."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from qrt.errors import InputError, ModelError, UnsupportedError
from qrt.format import c_array, litertlm
from qrt.format.archive import Archive, write_zip
from qrt.graph import Model
from qrt.limits import limits

MANIFEST = PurePosixPath("metadata/MANIFEST")
MODEL_SUFFIXES = (".tflite", ".circle", ".task", ".litertlm")

_ZIP_MAGIC = b"PK\3\4"
_MAX_PADDING = 64  # MediaPipe puts zeros before a zip, to align its first member


class Container(NamedTuple):
    parts: Mapping[str, memoryview]
    models: Sequence[str]  # the parts that are models, or containers themselves

    def choose(self, wanted: str, path: str, or_largest: bool) -> str:
        """The model that `wanted` names or leads into. Without one, the only or the main model."""
        if not self.models:
            raise ModelError(f"it holds no .tflite or .circle model, and no {MANIFEST}")
        if wanted:
            for name in self.models:
                if f"{wanted}/".lower().startswith(f"{name}/".lower()):
                    return name
        elif len(self.models) == 1:
            return self.models[0]
        elif litertlm.DECODER in self.models:
            return litertlm.DECODER
        elif or_largest:
            return max(self.models, key=lambda name: len(self.parts[name]))
        problem = f"it has no {wanted}, but holds" if wanted else "it holds several models:"
        raise InputError(
            f"{problem} {', '.join(self.models)}. "
            f"Choose one as a file in a folder: {path}/{self.models[0]}"
        )


def is_container(head: memoryview) -> bool:
    return is_litertlm(head) or is_zip(head) or c_array.is_c_source(head)


def is_litertlm(head: memoryview) -> bool:
    return head[: len(litertlm.MAGIC)] == litertlm.MAGIC


def is_zip(head: memoryview) -> bool:
    return bytes(head[:_MAX_PADDING]).lstrip(b"\0").startswith(_ZIP_MAGIC)


def open_container(content: memoryview) -> Container | None:
    if is_litertlm(content):
        return Container(*litertlm.read_sections(content))
    if is_zip(content):
        return _from_zip(_Members(Archive(content)))
    if c_array.is_c_source(content):
        arrays = c_array.read_arrays(content)
        if not arrays:
            raise ModelError(
                "it is C source, but none of its arrays of bytes is a .tflite model. "
                "If it only declares one, name the file that has the values"
            )
        return Container(arrays, list(arrays))
    return None


def zipped_with_weights(model: Model) -> bytes:
    file = io.BytesIO()
    write_zip(file, {litertlm.DECODER: model.content, **model.weights})
    return file.getvalue()


def with_parts(content: memoryview, changes: Mapping[str, bytes | None]) -> bytes:
    """A .litertlm or a zip, with other content for some parts. None removes one."""
    if is_litertlm(content):
        return litertlm.with_sections(content, changes)
    members = {**_Members(Archive(content)), **changes}
    file = io.BytesIO()
    write_zip(file, {name: x for name, x in members.items() if x is not None}, aligned=True)
    return file.getvalue()


def model_named_in(manifest: memoryview) -> PurePosixPath:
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


class _Members(Mapping[str, memoryview]):
    """A zip's files, under normalized names."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._names = {str(PurePosixPath(name)): name for name in archive if name[-1:] != "/"}

    def __getitem__(self, name: str) -> memoryview:
        return self._archive.view(self._names[str(PurePosixPath(name))])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _from_zip(members: _Members) -> Container:
    paths = [PurePosixPath(name) for name in members]
    manifests = [path for path in paths if path.parts[-2:] == MANIFEST.parts]
    models = [path.parents[1] / model_named_in(members[str(path)]) for path in manifests]
    for model in models:
        if model not in paths:
            raise ModelError(f"the nnpackage lacks its model {str(model)!r}")
    return Container(members, [str(path) for path in models or filter(_names_a_model, paths)])


def _names_a_model(path: PurePosixPath) -> bool:
    if path.name.startswith("._"):  # the attributes that macOS zips beside each file
        return False
    return path.suffix.lower() in MODEL_SUFFIXES or (
        path.name.startswith("TF_LITE_") and not path.suffix
    )
