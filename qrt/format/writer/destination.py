"""Where a changed model is saved, and in which form: the file's name decides."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from qrt.errors import InputError
from qrt.format import c_array, containers, litertlm
from qrt.format.archive import Archive
from qrt.format.files import ModelFile
from qrt.format.schema import CIRCLE, TFLITE
from qrt.format.writer import circle_operators, write_model
from qrt.format.writer.metadata import without_tokenizer
from qrt.graph import Model
from qrt.writing import writing

Place = tuple[str, ...]  # see `ModelFile.place`

_DIALECTS = {".tflite": TFLITE, ".lite": TFLITE, ".tfl": TFLITE, ".circle": CIRCLE}
_CONTAINERS = {
    ".litertlm": containers.is_litertlm,
    ".task": containers.is_zip,
    ".zip": containers.is_zip,
}
_FOREIGN_SUFFIXES = (
    *(".gguf", ".h5", ".keras", ".mlmodel", ".onnx", ".pb", ".pt", ".pte", ".pth", ".safetensors"),
    *(".gz", ".json", ".npy", ".npz", ".o", ".tar"),
)


def names_a_container(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in _CONTAINERS


class Destination:
    """A bare model, a C array, or the container that the model came from with all else in it.

    A name that implies no form, or no name, gives the form that was asked for on loading.
    """

    def __init__(self, path: Path | None, model: Model, source: ModelFile) -> None:
        """Refuses a name that promises what cannot be made from that model and its source."""
        self.path, self._source = path, source
        suffix = path.suffix.lower() if path else ""
        self._dialect = _DIALECTS.get(suffix)
        self._own_suffix = next(
            (x for x, has_form in _CONTAINERS.items() if has_form(source.outermost.content)), None
        )
        names = f".tflite or {self._own_suffix}" if self._own_suffix else ".tflite"
        if suffix in _FOREIGN_SUFFIXES:
            raise InputError(f"cannot write {path}: qrt makes no {suffix}, so name it {names}")
        if suffix in _CONTAINERS and not _CONTAINERS[suffix](source.outermost.content):
            raise InputError(
                f"cannot write {path}: a {suffix} holds more than the model, and is made only "
                f"from another {suffix}. Name it {names}"
            )
        if self._dialect is TFLITE and (foreign := circle_operators(model)):
            raise InputError(f"cannot write {path}: TFLite has no {foreign[0]}, so name it .circle")
        is_bare = self._dialect or suffix in c_array.SUFFIXES or source.is_chosen
        self.is_container = suffix in _CONTAINERS or bool(self._own_suffix and not is_bare)

    @property
    def notes(self) -> list[str]:
        """About a container's other parts, if the user may have meant to keep them."""
        source = self._source
        if self.is_container or source.is_chosen or not self._own_suffix or len(source.parts) < 2:
            return []
        return [f"{self.path} has the model alone: a {self._own_suffix} keeps its whole container"]

    def model_bytes(self, model: Model, files: Mapping[str, bytes] | None = None) -> bytes:
        """As `write_model`, in the dialect that the name asks for."""
        if self.path and c_array.names_c_source(self.path):  # Firmware has no use for a tokenizer.
            files = without_tokenizer(Archive(model.content) if files is None else files)
        return write_model(model, files=files, dialect=self._dialect)

    def content(self, model: bytes, others: Mapping[Place, bytes] | None = None) -> bytes:
        """The file, with `model` in the place of the source's, and `others` in their places."""
        if not self.is_container:
            return model
        models = {**(others or {}), self._source.place: model}
        return _with_models(self._source.outermost.content, models)

    def save(self, content: bytes) -> None:
        assert self.path
        with writing(self.path) as file:
            if c_array.names_c_source(self.path):
                lines = c_array.source_lines(self.path, content)
                file.writelines(f"{line}\n".encode() for line in lines)
            else:
                file.write(content)


def _with_models(content: memoryview, models: Mapping[Place, bytes]) -> bytes:
    if () in models:
        return models[()]
    container = containers.open_container(content)
    assert container
    changes: dict[str, bytes | None] = {}
    for name in container.models:
        if inner := {place[1:]: x for place, x in models.items() if place[0] == name}:
            changes[name] = _with_models(container.parts[name], inner)
            changes[name + litertlm.WEIGHTS_SUFFIX] = None  # A written model holds its own.
    return containers.with_parts(content, changes)
