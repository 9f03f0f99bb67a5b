"""From a Model to a file's bytes, by the same table of fields that reading uses."""

from __future__ import annotations

import io
from collections.abc import Mapping

from qrt.format.archive import Archive, write_zip
from qrt.format.flatbuffer import Record
from qrt.format.operator_table import CIRCLE_BUILTINS
from qrt.format.schema import CIRCLE, TFLITE, Dialect
from qrt.format.writer.flatbuffer import ALIGNMENT, write_flatbuffer
from qrt.format.writer.records import model_record
from qrt.graph import Model

__all__ = ["model_record", "write_flatbuffer", "write_model"]

# A flatbuffer's offsets end at 2 GiB. The rest is for the tables.
MAX_INLINE_BYTES = 2**31 - 2**27


def write_model(
    model: Model, *, files: Mapping[str, bytes] | None = None, dialect: Dialect | None = None
) -> bytes:
    """By default a .tflite file, or a .circle if the model came from one or an operator needs one.

    `files` replaces the associated files, such as labels, that the model was loaded with.
    Constants go past the flatbuffer if they are too large for it.
    """
    dialect = dialect or _dialect(model)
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


def circle_operators(model: Model) -> list[str]:
    """Those that TFLite lacks."""
    names = {op.name for graph in model.graphs for op in graph.operators if not op.is_custom}
    return sorted(names.intersection(CIRCLE_BUILTINS.values()))


def _dialect(model: Model) -> Dialect:
    return CIRCLE if circle_operators(model) or model.content[4:8] == CIRCLE.identifier else TFLITE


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
