"""Assemble a Model from a file's tables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from qrt.errors import ModelError, naming
from qrt.format.custom_options import decode_map
from qrt.format.files import ModelFile, Source, find_model
from qrt.format.flatbuffer import Reader, Record, Tables
from qrt.format.schema import DIALECTS, OPTIONS_OF, default_options
from qrt.format.tensors import Buffers, read_tensors
from qrt.format.wiring import check_calls, wire
from qrt.graph import Graph, Model, Operator, Signature
from qrt.limits import limits, out_of_memory

# What a download often turns out to be, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "this is a Git LFS pointer: fetch the model with `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip: unpack it, as with `tar xzf` or `gunzip`",
}


def load(source: Source | ModelFile) -> Model:
    """Load a .tflite or .circle model, or a container with one, from a path or from bytes."""
    return load_with_file(source)[0]


def load_with_file(
    source: Source | ModelFile, *, or_largest: bool = False
) -> tuple[Model, ModelFile]:
    """And where the model lies, as `find_model` tells."""
    path = os.fspath(source) if isinstance(source, (str, os.PathLike)) else None
    try:
        with naming(path) if path else nullcontext():
            if not isinstance(source, ModelFile):
                source = find_model(source, or_largest=or_largest)
            return _File(source).model(), source
    except MemoryError as error:
        raise out_of_memory(error) from error


def _what_it_is(start: bytes) -> str:
    known = (message for magic, message in _LOOKALIKES.items() if start.startswith(magic))
    return next(known, f"not a .tflite or .circle model: it starts {start[:16]!r}")


class _File:
    def __init__(self, file: ModelFile) -> None:
        content, self._is_on_disk = file.content, file.is_on_disk
        identifier = bytes(content[4:8])
        if identifier not in DIALECTS:
            raise ModelError(_what_it_is(bytes(content[:32])))
        self._dialect = DIALECTS[identifier]
        self._reader = Reader(content, self._dialect.schema)
        self._root = self._reader.root("Model")
        self._buffers = Buffers(self._reader, self._root, file)
        self._names: dict[int, tuple[str, bool, int]] = {}
        self._counts = {"operators": 0, "tensors": 0}

    def model(self) -> Model:
        root = self._root
        if not root["subgraphs"]:
            raise ModelError("the model has no graph")
        limits.check("operators", len(root["subgraphs"]), "the number of graphs")
        graphs = tuple(self._graph(*numbered) for numbered in enumerate(root["subgraphs"]))
        check_calls(graphs)
        signatures = dict(_signatures(root["signature_defs"], graphs))
        metadata = {record["name"]: self._buffers[record["buffer"]] for record in root["metadata"]}
        content, weights = self._reader.content, self._buffers.weights
        description = root["description"]
        model = Model(graphs, signatures, description, metadata, content, weights, self._is_on_disk)
        object.__setattr__(model, "is_as_read", True)  # It is frozen.
        return model

    def _graph(self, index: int, record: Record) -> Graph:
        for part in self._counts:
            self._counts[part] += len(record[part])
            limits.check(part, self._counts[part], "the model")
        with naming(f"graph {index}") if index else nullcontext():
            tensors = read_tensors(record["tensors"], self._buffers)
            operators = tuple(map(self._operator, record["operators"]))
            ends = record["inputs"], record["outputs"]
            annotations = {"debug_metadata_index": record["debug_metadata_index"]}
            return wire(Graph(record["name"], tensors, operators, *ends, annotations))

    def _operator(self, record: Record) -> Operator:
        code = record["opcode_index"]
        if code not in self._names:
            self._names[code] = self._operator_name(code)
        name, is_custom, version = self._names[code]
        options = self._custom_options(record) if is_custom else self._options(name, record)
        return Operator(
            name,
            record["inputs"],
            record["outputs"],
            options,
            record["intermediates"],
            is_custom,
            version,
            self._operator_annotations(name, is_custom, record),
        )

    def _operator_annotations(self, name: str, is_custom: bool, record: Record) -> dict[str, Any]:
        annotations = {}
        if record["debug_metadata_index"] >= 0:
            annotations["debug_metadata_index"] = record["debug_metadata_index"]
        if record["mutating_variable_inputs"]:
            annotations["mutating_variable_inputs"] = record["mutating_variable_inputs"]
        if is_custom or name not in OPTIONS_OF:  # it may still name a table that has no fields
            for field in ("builtin_options", "builtin_options_2"):
                if record[field]:
                    annotations[field] = record[field][0], {}
        elif not record[field := OPTIONS_OF[name][0]] or record[field][0] != OPTIONS_OF[name][1]:
            annotations[field] = None  # the peers take zeros then, not the schema's defaults
        return annotations

    def _operator_name(self, index: int) -> tuple[str, bool, int]:
        codes = self._root["operator_codes"]
        if index >= len(codes):
            raise ModelError(f"an operator has code {index}, but the model lists {len(codes)}")
        record = codes[index]
        # Old files have only the byte. Newer ones cap it at 127; Circle's own codes are negative.
        old, new = record["deprecated_builtin_code"], record["builtin_code"]
        code = max(old, new) if min(old, new) >= 0 else min(old, new)
        name = self._dialect.operators.get(code, f"BUILTIN_{code}")
        if name != "CUSTOM":
            return name, False, record["version"]
        if not record["custom_code"]:
            raise ModelError("a custom operator has no name")
        return record["custom_code"], True, record["version"]

    def _options(self, name: str, record: Record) -> dict[str, Any]:
        if name not in OPTIONS_OF:
            return {}
        field, member, _ = OPTIONS_OF[name]
        found, options = record[field] or (None, {})
        if found != member:
            return default_options(name)
        return {
            key: self._copy(value) if isinstance(value, memoryview) else value
            for key, value in options.items()
        }

    def _custom_options(self, record: Record) -> dict[str, Any]:
        offset, size = record["large_custom_options_offset"], record["large_custom_options_size"]
        raw = self._copy(
            self._reader.span(offset, size) if offset > 1 else record["custom_options"]
        )
        return {**decode_map(raw), "custom_options": raw}

    def _copy(self, view: memoryview) -> bytes:
        self._reader.spend(len(view))
        return bytes(view)


def _signatures(records: Tables, graphs: Sequence[Graph]) -> Iterator[tuple[str, Signature]]:
    """Tools that edit a graph's ends can leave its signature stale. The graph still runs."""
    ends = [(set(graph.inputs), set(graph.outputs)) for graph in graphs]
    for record in records:
        graph = record["subgraph_index"]
        inputs, outputs = (
            {entry["name"]: entry["tensor_index"] for entry in record[side]}
            for side in ("inputs", "outputs")
        )
        if graph < len(graphs) and all(
            map(set.issuperset, ends[graph], (inputs.values(), outputs.values()))
        ):
            yield record["signature_key"], Signature(graph, inputs, outputs)


def has_trailing_buffers(model: Model) -> bool:
    """Whether any buffer lies past the flatbuffer, and is found by its offset in the file."""
    dialect = DIALECTS.get(bytes(model.content[4:8]))
    if dialect is None:  # the Model was made in memory
        return False
    buffers = Reader(model.content, dialect.schema).root("Model")["buffers"]
    return any(buffer["offset"] > 1 and buffer["size"] for buffer in buffers)
