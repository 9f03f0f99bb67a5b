"""Change what a model says about its pictures and its classes, and keep the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qrt.errors import ModelError
from qrt.format.archive import Archive
from qrt.format.flatbuffer import Record, Tables
from qrt.format.metadata import BUFFER_NAME, IDENTIFIER, IMAGE, NORMALIZATION, SCHEMA, root_record
from qrt.format.writer.flatbuffer import write_flatbuffer
from qrt.graph import Model

Normalizations = Mapping[int, tuple[Sequence[float], Sequence[float]]]
"""The mean and the std of the pixels for some of the first graph's inputs, by position."""

LABEL_FILE = "labels.txt"
_FEATURE = 1  # the member of the properties union for plain numbers
_AXIS_LABELS = 2  # a file's type
_RGB, _GRAYSCALE = 1, 2


def described(
    model: Model, normalizations: Normalizations, labels: Sequence[str] = ()
) -> tuple[Model, dict[str, bytes]]:
    """The model with new metadata, and its files. With labels, its one output is their scores."""
    graph, files = model.graphs[0], dict(Archive(model.content))
    try:
        root = _editable(root_record(model))
    except ModelError:  # Every reader ignores metadata that is damaged.
        root = {}
    subgraph, *others = root.get("subgraphs") or [{}]
    for side, indices in ("inputs", graph.inputs), ("outputs", graph.outputs):
        records = subgraph.setdefault(side, [])
        records += ({"name": graph.tensors[at].name} for at in indices[len(records) :])
    for position, (mean, std) in normalizations.items():
        is_rgb = 3 in graph.tensors[graph.inputs[position]].shape[1:]
        record = subgraph["inputs"][position]
        image = IMAGE, {"color_space": _RGB if is_rgb else _GRAYSCALE}
        record.setdefault("content", {}).setdefault("properties", image)
        units = record.get("process_units", [])
        kept = [unit for unit in units if unit.get("options", [0])[0] != NORMALIZATION]
        record["process_units"] = [{"options": (NORMALIZATION, {"mean": mean, "std": std})}, *kept]
    if labels:
        for stale in (file for old in subgraph["outputs"] for file in old.get("files", [])):
            files.pop(stale.get("name"), None)
        files[LABEL_FILE] = "".join(f"{name}\n" for name in labels).encode(errors="replace")
        scores = {"name": "probability", "content": {"properties": (_FEATURE, {})}}
        subgraph["outputs"] = [scores | {"files": [{"name": LABEL_FILE, "type": _AXIS_LABELS}]}]
        for about_old_outputs in "output_process_units", "output_groups":
            subgraph.pop(about_old_outputs, None)
    root = {"min_parser_version": "1.0.0", **root, "subgraphs": [subgraph, *others]}
    content = memoryview(write_flatbuffer(SCHEMA, "Model", root, IDENTIFIER))
    return replace(model, metadata={**model.metadata, BUFFER_NAME: content}), files


def _editable(record: Record) -> dict[str, Any]:
    """As dicts and lists, without the fields that are empty."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tables):
            return [_editable(value[at]) for at in range(len(value))]
        if isinstance(value, tuple) and isinstance(value[-1], dict):  # a union's member
            return value[0], _editable(value[1])
        return _editable(value) if isinstance(value, dict) else value

    return {name: plain(value) for name, value in record.items() if value}
