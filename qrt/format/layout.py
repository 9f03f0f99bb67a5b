"""Where a file keeps its constants, which a loaded Model does not show."""

from __future__ import annotations

from qrt.format.flatbuffer import Reader
from qrt.format.schema import DIALECTS
from qrt.graph import Model


def has_trailing_buffers(model: Model) -> bool:
    """Whether any buffer lies past the flatbuffer, and is found by its offset in the file."""
    dialect = DIALECTS.get(bytes(model.content[4:8]))
    if dialect is None:  # the Model was made in memory
        return False
    buffers = Reader(model.content, dialect.schema).root("Model")["buffers"]
    return any(buffer["offset"] > 1 and buffer["size"] for buffer in buffers)
