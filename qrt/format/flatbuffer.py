"""Read a flatbuffer that nobody vouches for, by a table of fields.

A table is described by its fields in slot order, each as `name:type` or `name:type=default`,
with `_` for a slot that is not read. These types give these values:

    int, float, bool, ...   a number              string      a str
    [int]                   a tuple               bytes       a view of the file
    <int>                   an array              an enum     its member's name
    a table                 a dict, or None       [a table]   a sequence of dicts, read on demand
    a union                 (its member's number, a dict), or None
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qrt.errors import ModelError

Record = dict[str, Any]

SCALARS = {
    "bool": "?",
    "byte": "b",
    "ubyte": "B",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "long": "q",
    "ulong": "Q",
    "float": "f",
}

# Offsets may point at one object many times, so a small file can describe a huge tree.
# A reader stops when it has read this many times the file's size.
_MAX_REREADING = 8
_TABLE_COST = 32  # in bytes, about the size of a real one


class Field(NamedTuple):
    name: str
    slot: int
    kind: str  # scalar, string, bytes, tuple, array, table, tables or union
    type: str  # of the value, or of its elements
    format: str  # struct's letter for a number or an enum
    default: Any


@dataclass(frozen=True)
class Schema:
    tables: Mapping[str, str]
    enums: Mapping[str, tuple[str, Mapping[int, str]]]  # the scalar that stores it, and its members
    unions: Mapping[str, Mapping[int, str]]  # members that are left out read as empty tables
    _parsed: dict[str, tuple[Field, ...]] = dataclasses.field(default_factory=dict)

    def fields(self, table: str) -> tuple[Field, ...]:
        if table not in self._parsed:
            self._parsed[table] = tuple(self._parse(self.tables[table]))
        return self._parsed[table]

    def defaults(self, table: str) -> Record:
        return {field.name: field.default for field in self.fields(table)}

    def member(self, enum: str, number: int) -> str:
        members = self.enums[enum][1]
        if number not in members:
            raise ModelError(f"{number} is no {enum} that qrt knows: the file is damaged or newer")
        return members[number]

    def _parse(self, description: str) -> Iterator[Field]:
        slot = 0
        for word in description.split():
            if word != "_":
                name, _, declared = word.partition(":")
                declared, _, default = declared.partition("=")
                slot += declared in self.unions  # its member's number comes first
                yield self._field(name, slot, declared, int(default or 0))
            slot += 1

    def _field(self, name: str, slot: int, declared: str, number: int) -> Field:
        type = declared.strip("[]<>")
        format = SCALARS.get(self.enums[type][0] if type in self.enums else type, "")
        default: Any
        if declared[0] == "[":
            kind, default = "tuple" if format else "tables", ()
        elif declared[0] == "<":
            kind, default = "array", np.empty(0, format)
        elif type in self.enums:
            kind, default = "scalar", self.member(type, number)
        elif format:
            kind, default = "scalar", np.array(number, format).item()
        elif type in ("string", "bytes"):
            kind, default = type, "" if type == "string" else b""
        else:
            kind, default = "union" if type in self.unions else "table", None
        return Field(name, slot, kind, type, format, default)


def enum(members: str, stored_as: str = "byte", prefix: str = "") -> tuple[str, dict[int, str]]:
    return stored_as, dict(enumerate(prefix + member for member in members.split()))


def union_member(record: Record | None, union: str) -> Record:
    """The fields of whichever member a union has. Empty if it, or its table, is absent."""
    return record[union][1] if record and record[union] else {}


class Reader:
    def __init__(self, content: memoryview, schema: Schema) -> None:
        self.content = content
        self.schema = schema
        self._allowance = _MAX_REREADING * len(content) + (1 << 16)

    def root(self, table: str) -> Record:
        return self.table(self.follow(0), table)

    def table(self, position: int, table: str) -> Record:
        self.spend(_TABLE_COST)
        fields = self.schema.fields(table)
        vtable = position - self._unpack("<i", position)[0]
        slots = min(self._unpack("<H", vtable)[0] // 2 - 2, fields[-1].slot + 1)
        offsets = self._unpack(f"<{max(slots, 0)}H", vtable + 4)
        record = {}
        for field in fields:
            name, slot, kind, type, _, value = field
            if slot < slots and offsets[slot]:
                if kind != "union":
                    value = self._value(position + offsets[slot], field)
                elif offsets[slot - 1]:
                    (member,) = self._unpack("<B", position + offsets[slot - 1])
                    known = self.schema.unions[type].get(member)
                    target = self.follow(position + offsets[slot])
                    value = member, self.table(target, known) if known else {}
            record[name] = value
        return record

    def follow(self, position: int) -> int:
        return position + self._unpack("<I", position)[0]

    def span(self, start: int, size: int) -> memoryview:
        if start + size > len(self.content):
            raise self._outside()
        return self.content[start : start + size]

    def allow(self, size: int) -> None:
        """Count `size` more bytes, which lie in another file, as this one's."""
        self._allowance += _MAX_REREADING * size

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ModelError("the file is damaged: it refers to the same parts over and over")

    def _value(self, position: int, field: Field) -> Any:
        _, _, kind, type, format, _ = field
        if kind == "scalar":
            (number,) = self._unpack("<" + format, position)
            return number if type in SCALARS else self.schema.member(type, number)
        position = self.follow(position)
        if kind == "table":
            return self.table(position, type)
        (count,) = self._unpack("<I", position)
        if kind == "tables":
            self.span(position + 4, 4 * count)
            return Tables(self, type, range(position + 4, position + 4 + 4 * count, 4))
        raw = self.span(position + 4, count * struct.calcsize("<" + (format or "B")))
        if kind == "bytes":
            return raw
        self.spend(len(raw))
        if kind == "string":
            return str(raw, "utf-8", "replace")
        if kind == "array":
            return np.frombuffer(raw, "<" + format)
        numbers = struct.unpack(f"<{count}{format}", raw)
        return numbers if type in SCALARS else tuple(self.schema.member(type, n) for n in numbers)

    def _unpack(self, format: str, position: int) -> tuple[Any, ...]:
        if position < 0:  # struct would count from the end
            raise self._outside()
        try:
            return struct.unpack_from(format, self.content, position)
        except (struct.error, OverflowError):  # the second where sizes have 32 bits
            raise self._outside() from None

    def _outside(self) -> ModelError:
        return ModelError(
            f"the file is cut short or damaged: it points outside its {len(self.content):,} bytes"
        )


@dataclass(frozen=True)
class Tables:
    """A vector of tables, whose length can be judged before any is read."""

    reader: Reader
    table: str
    positions: range

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Record:
        return self.reader.table(self.reader.follow(self.positions[index]), self.table)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))
