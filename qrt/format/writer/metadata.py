"""Change what a model says about its inputs and its classes: keep what holds, and drop the rest."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qrt.errors import ModelError
from qrt.format.archive import Archive
from qrt.format.flatbuffer import Record, Tables
from qrt.format.metadata import (
    AUDIO,
    AXIS_LABELS,
    BUFFER_NAME,
    CALIBRATION,
    EXTRA_BUFFER_NAME,
    FEATURE,
    HUB_TOKENIZERS,
    IDENTIFIER,
    IMAGE,
    NORMALIZATION,
    SCHEMA,
    VALUE_LABELS,
    LearningTask,
    Preprocessing,
    extra_preprocessing,
    root_record,
)
from qrt.format.ultralytics import read_export
from qrt.format.writer.flatbuffer import write_flatbuffer
from qrt.graph import Model, Tensor
from qrt.graph.batches import without_batch_axis

Files = dict[str, bytes]  # those that are zipped onto the model
Editable = dict[str, Any]  # a table of the metadata

_RGB, _GRAYSCALE = 1, 2
_SCORE_CALIBRATION, _SCORE_THRESHOLD = 2, 3  # members of the union UnitOptions
_FIRST_VERSION, _AUDIO_VERSION = "1.0.0", "1.3.0"  # of the schema


def with_preprocessing(model: Model, inputs: Mapping[int, Preprocessing]) -> tuple[Model, Files]:
    """The model, saying how the inputs at these positions are made, and its files."""
    editor = MetadataEditor(model)
    editor.set_preprocessing(inputs)
    return editor.finished()


def without_tokenizer(files: Mapping[str, bytes]) -> Files:
    return {name: files[name] for name in files if name not in HUB_TOKENIZERS}


class MetadataEditor:
    """The metadata of a model's first graph, and its files, while they are edited."""

    def __init__(self, model: Model) -> None:
        self._model, self._graph = model, model.graphs[0]
        self._files = dict(Archive(model.content))
        try:
            self._root, self._extras = _editable(root_record(model)), extra_preprocessing(model)
        except ModelError:  # Every reader ignores metadata that is damaged.
            self._root, self._extras = {}, [Preprocessing()] * len(self._graph.inputs)
        self._subgraph = self._root.setdefault("subgraphs", [{}])[0]
        for side, indices in ("inputs", self._graph.inputs), ("outputs", self._graph.outputs):
            records = self._subgraph.setdefault(side, [])
            records += ({"name": self._graph.tensors[at].name} for at in indices[len(records) :])
        self._is_changed = False

    def set_preprocessing(self, inputs: Mapping[int, Preprocessing]) -> None:
        for position, used in inputs.items():
            record, extra = self._subgraph["inputs"][position], self._extras[position]
            tensor = self._graph.tensors[self._graph.inputs[position]]
            if used.mean:
                _set_normalization(record, tensor, used)
            if used.sample_rate:
                audio = {"sample_rate": used.sample_rate, "channels": _sound_channels(tensor)}
                record.setdefault("content", {})["properties"] = AUDIO, audio
                version = self._root.get("min_parser_version", _FIRST_VERSION)
                self._root["min_parser_version"] = max(version, _AUDIO_VERSION)
            fit = used.fit or extra.fit
            self._extras[position] = Preprocessing(
                fit=fit, window=used.window or extra.window, columns=used.columns or extra.columns
            )
            self._is_changed = True

    def set_tokenizer(self, name: str, content: bytes) -> None:
        """`name` is one of HUB_TOKENIZERS."""
        self._files = without_tokenizer(self._files) | {name: content}

    def drop_score_tuning(self) -> None:
        """Calibrations and thresholds were fitted to the scores of the old weights."""
        owners = [self._root, self._subgraph, *self._subgraph["outputs"]]
        self._drop_files({x["name"] for x in _files_in(owners) if x.get("type") == CALIBRATION})
        tuning = _SCORE_CALIBRATION, _SCORE_THRESHOLD
        self._is_changed |= _drop_units(self._subgraph, "output_process_units", *tuning)
        for record in self._subgraph["outputs"]:
            self._is_changed |= _drop_units(record, "process_units", *tuning)

    def replace_outputs(self) -> None:
        """The graph has one output in place of those it had: scores, of a new head."""
        root, subgraph = self._root, self._subgraph
        old_outputs = [*subgraph["outputs"], *subgraph.get("output_process_units", [])]
        about_classes = AXIS_LABELS, VALUE_LABELS, CALIBRATION
        stale = {x["name"] for x in _files_in(old_outputs)}
        stale |= {x["name"] for x in _files_in(root) if x.get("type") in about_classes}
        stale |= {name for name in self._files if "label" in name.lower()}
        stale |= {name for name, data in self._files.items() if _is_export(name, data)}
        for field in "name", "description", "version":  # The author and the licence still apply.
            root.pop(field, None)
        for field in "name", "description", "output_process_units", "output_groups", "custom":
            subgraph.pop(field, None)
        subgraph["outputs"] = [{"name": "probability", "content": {"properties": (FEATURE, {})}}]
        self._drop_files(stale)
        self._is_changed = True

    def set_task(self, task: LearningTask, output: int) -> None:
        """Without it, an output with labels is a classifier's."""
        self._subgraph["outputs"][output]["name"] = task
        self._is_changed = True

    def set_labels(self, labels: Sequence[str], output: int = 0) -> None:
        """For the output at that position, which has none."""
        name = "labels.txt"
        while name in self._files:
            name = f"output_{name}"
        self._files[name] = "".join(f"{label}\n" for label in labels).encode(errors="replace")
        # MediaPipe refuses two labels for a single score. qrt finds the file by its name.
        if self._graph.tensors[self._graph.outputs[output]].shape[-1:] not in ((), (1,)):
            record = self._subgraph["outputs"][output]
            record.setdefault("files", []).append({"name": name, "type": AXIS_LABELS})
            self._is_changed = True

    def finished(self) -> tuple[Model, Files]:
        if not self._is_changed:
            return self._model, self._files
        root = {"min_parser_version": _FIRST_VERSION, **self._root}
        buffers = {k: x for k, x in self._model.metadata.items() if k != EXTRA_BUFFER_NAME}
        buffers[BUFFER_NAME] = memoryview(write_flatbuffer(SCHEMA, "Model", root, IDENTIFIER))
        extras = [{name: x for name, x in vars(own).items() if x} for own in self._extras]
        if any(extras):
            buffers[EXTRA_BUFFER_NAME] = memoryview(json.dumps(extras).encode())
        return replace(self._model, metadata=buffers), self._files

    def _drop_files(self, names: set[str]) -> None:
        """With what refers to them. A file that an input needs stays."""
        subgraph = self._subgraph
        input_side = [*subgraph["inputs"], *subgraph.get("input_process_units", [])]
        names = names - {file["name"] for file in _files_in(input_side)}
        self._files = {name: data for name, data in self._files.items() if name not in names}
        for owner in self._root, subgraph, *subgraph["outputs"]:
            if "files" in owner:
                owner["files"] = [x for x in owner["files"] if x.get("name") not in names]
        self._is_changed |= bool(names)


def _set_normalization(record: Editable, tensor: Tensor, used: Preprocessing) -> None:
    content = record.setdefault("content", {})
    if content.get("properties", [FEATURE])[0] != IMAGE:
        is_rgb = 3 in tensor.shape[-3:]
        content["properties"] = IMAGE, {"color_space": _RGB if is_rgb else _GRAYSCALE}
    _drop_units(record, "process_units", NORMALIZATION)
    unit = {"options": (NORMALIZATION, {"mean": used.mean, "std": used.std})}
    record["process_units"] = [unit, *record.get("process_units", [])]


def _sound_channels(tensor: Tensor) -> int:
    """A waveform is [frames] or [frames, channels], among axes of size 1."""
    sizes = [size for size in without_batch_axis(tensor) if size != 1]
    return max(sizes[-1], 1) if len(sizes) > 1 else 1


def _is_export(name: str, data: bytes) -> bool:
    """Whether the file is Ultralytics', with the names of the classes and the task."""
    try:
        return read_export({name: data}) is not None
    except ModelError:
        return True


def _drop_units(record: Editable, field: str, *kinds: int) -> bool:
    """Whether it had any."""
    units = record.pop(field, [])
    if kept := [unit for unit in units if unit.get("options", [None])[0] not in kinds]:
        record[field] = kept
    return len(kept) < len(units)


def _files_in(value: object) -> Iterator[Editable]:
    """The File tables at any depth, as a tokenizer's vocabulary is."""
    if isinstance(value, dict):
        for field, member in value.items():
            if field in ("files", "vocabulary", "model"):
                yield from (file for file in member if "name" in file)
            else:
                yield from _files_in(member)
    elif isinstance(value, (list, tuple)):
        for member in value:
            yield from _files_in(member)


def _editable(record: Record) -> Editable:
    """As dicts and lists, without the fields that are empty."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tables):
            return list(map(_editable, value))
        if isinstance(value, tuple) and isinstance(value[-1], dict):  # a union's member
            return value[0], _editable(value[1])
        return _editable(value) if isinstance(value, dict) else value

    return {name: plain(value) for name, value in record.items() if value}
