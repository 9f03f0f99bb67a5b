"""From a Model to a file's bytes, by the same table of fields that reading uses."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

from qrt.format import c_array
from qrt.format.archive import Archive, write_zip
from qrt.format.flatbuffer import Record
from qrt.format.operator_table import CIRCLE_BUILTINS
from qrt.format.schema import CIRCLE, TFLITE, Dialect
from qrt.format.writer.flatbuffer import ALIGNMENT, write_flatbuffer
from qrt.format.writer.records import model_record
from qrt.graph import Model
from qrt.writing import writing

__all__ = ["model_record", "save_model", "write_flatbuffer", "write_model"]

# A flatbuffer's offsets end at 2 GiB. The rest is for the tables.
MAX_INLINE_BYTES = 2**31 - 2**27


def write_model(model: Model, *, files: Mapping[str, bytes] | None = None) -> bytes:
    """A .tflite file, or a .circle file if the model came from one or an operator needs one.

    `files` replaces the associated files, such as labels, that the model was loaded with.
    Constants go past the flatbuffer if they are too large for it.
    """
    dialect = _dialect(model)
    root = model_record(model, dialect)
    size = sum(len(record[field]) for record, field, _ in _payloads(root))
    file = io.BytesIO()
    if size > MAX_INLINE_BYTES:
        _write_with_trailing_buffers(file, root, dialect)
    else:
        file.write(write_flatbuffer(dialect.schema, "Model", root, dialect.identifier, size))
    if files := Archive(model.content) if files is None else files:
        write_zip(file, files)
    return file.getvalue()


def save_model(path: Path, content: bytes) -> None:
    """A C or C++ file gets the model's bytes as an array, and any other as they are."""
    with writing(path) as file:
        if c_array.names_c_source(path):
            file.writelines(f"{line}\n".encode() for line in c_array.source_lines(path, content))
        else:
            file.write(content)


def _dialect(model: Model) -> Dialect:
    names = {op.name for graph in model.graphs for op in graph.operators if not op.is_custom}
    needs_circle = not names.isdisjoint(CIRCLE_BUILTINS.values())
    return CIRCLE if needs_circle or model.content[4:8] == CIRCLE.identifier else TFLITE


def _payloads(root: Record) -> list[tuple[Record, str, str]]:
    """What can move past the flatbuffer: its table, its field, and its offset field's prefix."""
    operators = [record for graph in root["subgraphs"] for record in graph["operators"]]
    places = [(record, "data", "") for record in root["buffers"]]
    places += [(record, "custom_options", "large_custom_options_") for record in operators]
    return [(record, field, prefix) for record, field, prefix in places if record.get(field)]


def _write_with_trailing_buffers(file: io.BytesIO, root: Record, dialect: Dialect) -> None:
    moved = [(record, prefix, record.pop(field)) for record, field, prefix in _payloads(root)]
    for record, prefix, data in moved:
        record.update({f"{prefix}offset": 1, f"{prefix}size": len(data)})
    # The offsets have a fixed width, so filling them in does not change the flatbuffer's size.
    file.write(write_flatbuffer(dialect.schema, "Model", root, dialect.identifier))
    for record, prefix, data in moved:
        file.write(bytes(-file.tell() % ALIGNMENT))
        record[f"{prefix}offset"] = file.tell()
        file.write(data)
    file.seek(0)
    file.write(write_flatbuffer(dialect.schema, "Model", root, dialect.identifier))
    file.seek(0, io.SEEK_END)
