"""Write a flatbuffer from the values that `qrt.format.flatbuffer.Reader` gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from qrt.format.flatbuffer import Field, Record, Schema

ALIGNMENT = 16  # of every vector of bytes, as the schema asks for buffers
_TABLE_BYTES = 1 << 12


def write_flatbuffer(
    schema: Schema, table: str, record: Record, identifier: bytes, size_hint: int = 0
) -> bytes:
    """A field that is absent or None is left out. A dict that occurs twice is written once."""
    writer = _Writer(schema, size_hint + size_hint // 32 + _TABLE_BYTES)
    writer.builder.Finish(writer.table(table, record), identifier)
    return bytes(memoryview(writer.builder.Bytes)[writer.builder.Head() :])


def number_of(name: str, members: Mapping[int, str]) -> int:
    return {member: number for number, member in members.items()}[name]


class _Writer:
    def __init__(self, schema: Schema, size: int) -> None:
        self.builder = flatbuffers.Builder(size)
        self._schema = schema
        self._written: dict[tuple[str, int], int] = {}
        self._zeros: dict[tuple[str, int], int] = {}

    def table(self, table: str, record: Record) -> int:
        key = table, id(record)
        if key not in self._written:
            self._written[key] = self._new_table(table, record)
        return self._written[key]

    def _new_table(self, table: str, record: Record) -> int:
        builder = self.builder
        fields = self._schema.fields(table) if table else ()
        if unknown := set(record) - {field.name for field in fields}:
            raise TypeError(f"{table} has no field {', '.join(sorted(unknown))}")
        given = [(f, record[f.name]) for f in fields if record.get(f.name) is not None]
        # A table cannot be open while the objects that it points to are written.
        objects = {f.name: self._object(f, value) for f, value in given if f.kind != "scalar"}
        builder.StartObject(fields[-1].slot + 1 if fields else 0)
        for field, value in given:
            if field.kind == "scalar":
                type = np.dtype("<" + field.format).name.title()
                numbers = self._number(field, value), self._number(field, field.default)
                getattr(builder, f"Prepend{type}Slot")(field.slot, *numbers)
                continue
            builder.PrependUOffsetTRelativeSlot(field.slot, objects[field.name], 0)
            if field.kind == "union":
                builder.PrependUint8Slot(field.slot - 1, value[0], 0)
        return builder.EndObject()

    def _object(self, field: Field, value: Any) -> int:
        builder = self.builder
        if field.kind == "string":
            return builder.CreateString(value)
        if field.kind == "bytes":
            builder.Prep(ALIGNMENT, len(value))
            return builder.CreateByteVector(bytes(value))
        if field.kind == "table":
            return self.table(field.type, value)
        if field.kind == "union":
            member, record = value
            return self.table(self._schema.unions[field.type].get(member, ""), record)
        if field.kind in ("tables", "strings"):
            one = field._replace(kind="table" if field.kind == "tables" else "string")
            offsets = [self._object(one, item) for item in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        if field.type in self._schema.enums:
            value = [self._number(field, item) for item in value]
        numbers = np.array(value, "<" + field.format)
        if field.kind != "array" or numbers.any():
            return builder.CreateNumpyVector(numbers)
        # Zero points take 8 bytes a channel and are mostly 0, so tensors share such vectors.
        key = field.format, len(numbers)
        if key not in self._zeros:
            self._zeros[key] = builder.CreateNumpyVector(numbers)
        return self._zeros[key]

    def _number(self, field: Field, value: Any) -> Any:
        if isinstance(value, str):
            return number_of(value, self._schema.enums[field.type][1])
        return value
