"""Read a flatbuffer that nobody vouches for, by a table of fields.

A table is described by its fields in slot order, each as `name:type` or `name:type=default`,
with `_` for a slot that is not read. These types give these values:

    int, float, bool, ...   a number              string      a str
    [int]                   a tuple               bytes       a view of the file
    <int>                   an array              an enum     its member's name
    a table                 a dict, or None       [a table]   a sequence of dicts, read on demand
    [string]                a tuple of str        a union     (its member's number, a dict), or None
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import repeat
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

_uint, _int = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from


class Field(NamedTuple):
    name: str
    slot: int
    kind: str  # scalar, string, strings, bytes, tuple, array, table, tables or union
    type: str  # of the value, or of its elements
    format: str  # struct's letter for a number or an enum
    default: Any


class Schema:
    """The tables, enums and unions of one flatbuffer format."""

    def __init__(
        self,
        tables: Mapping[str, str],
        enums: Mapping[str, tuple[str, Mapping[int, str]]],  # each one's scalar and members
        unions: Mapping[str, Mapping[int, str]],  # members that are left out read as empty tables
    ) -> None:
        self.tables, self.enums, self.unions = tables, enums, unions
        self._parsed: dict[str, tuple[Field, ...]] = {}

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
            kind, default = "tuple" if format else "strings" if type == "string" else "tables", ()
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


class _Vtable(NamedTuple):
    """What one vtable says. A file has few vtables and many tables, so each is parsed once."""

    defaults: Record
    present: list[tuple[str, int, Callable[[int], Any]]]  # a name, an offset, and how to read there


class Reader:
    def __init__(self, content: memoryview, schema: Schema) -> None:
        self.content = content
        self.schema = schema
        self._allowance = _MAX_REREADING * len(content) + (1 << 16)
        self._vtables: dict[tuple[str, int], _Vtable] = {}

    def root(self, table: str) -> Record:
        return self.table(table, 0)

    def table(self, table: str, reference: int) -> Record:
        """The table that the offset at `reference` leads to."""
        self.spend(_TABLE_COST)
        try:
            position = reference + _uint(self.content, reference)[0]
            key = table, position - _int(self.content, position)[0]
            defaults, present = self._vtables.get(key) or self._parse_vtable(*key)
            record = defaults.copy()
            for name, offset, read in present:
                record[name] = read(position + offset)
        except (struct.error, OverflowError):  # the second where sizes have 32 bits
            raise self._outside() from None
        return record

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

    def _parse_vtable(self, table: str, vtable: int) -> _Vtable:
        if vtable < 0:  # struct would count from the end
            raise self._outside()
        fields = self.schema.fields(table)
        (size,) = struct.unpack_from("<H", self.content, vtable)
        slots = max(min(size // 2 - 2, fields[-1].slot + 1), 0)
        offsets = struct.unpack_from(f"<{slots}H", self.content, vtable + 4)
        parsed = _Vtable(self.schema.defaults(table), [])
        for field in fields:
            if field.slot >= slots or not (offset := offsets[field.slot]):
                continue
            if field.kind != "union":
                parsed.present.append((field.name, offset, self._reader_of(field)))
            elif member := offsets[field.slot - 1]:
                read = partial(self._union, field.type, member - offset)
                parsed.present.append((field.name, offset, read))
        self._vtables[table, vtable] = parsed
        return parsed

    def _reader_of(self, field: Field) -> Callable[[int], Any]:
        """A function from the field's position to its value."""
        _, _, kind, type, format, _ = field
        content, vector, member = self.content, self._vector, self.schema.member
        item = struct.Struct("<" + (format or "B"))
        size, unpack = item.size, item.unpack_from

        def numbers(position: int) -> tuple[Any, ...]:
            raw = vector(position, size)
            return struct.unpack(f"<{len(raw) // size}{format}", raw)

        def text(position: int) -> str:
            return str(vector(position, size), "utf-8", "replace")

        def texts(position: int) -> tuple[str, ...]:
            offsets = self._offsets(position)
            self.spend(4 * len(offsets))
            return tuple(map(text, offsets))

        if kind == "scalar" and type in SCALARS:
            return lambda position: unpack(content, position)[0]
        if kind == "scalar":
            return lambda position: member(type, unpack(content, position)[0])
        if kind == "tuple" and type in SCALARS:
            return numbers
        if kind == "tuple":
            return lambda position: tuple(member(type, number) for number in numbers(position))
        if kind == "string":
            return text
        if kind == "strings":
            return texts
        if kind == "array":
            return lambda position: np.frombuffer(vector(position, size), item.format)
        if kind == "bytes":
            return lambda position: self.span(*self._extent(position))
        return partial(self.table if kind == "table" else self._tables, type)

    def _extent(self, reference: int) -> tuple[int, int]:
        """Where the items of a vector that is not read yet start, and how many there are."""
        position = reference + _uint(self.content, reference)[0]
        return position + 4, _uint(self.content, position)[0]

    def _vector(self, reference: int, item_size: int) -> memoryview:
        """The items' bytes. Most of a file's fields come this way, so it makes few calls."""
        content = self.content
        position = reference + _uint(content, reference)[0]
        size = _uint(content, position)[0] * item_size
        raw = content[position + 4 : position + 4 + size]
        if len(raw) < size:
            raise self._outside()
        self.spend(size)
        return raw

    def _tables(self, table: str, reference: int) -> Tables:
        return Tables(self, table, self._offsets(reference))

    def _offsets(self, reference: int) -> range:
        """The positions in a vector of offsets."""
        start, count = self._extent(reference)
        self.span(start, 4 * count)
        return range(start, start + 4 * count, 4)

    def _union(self, union: str, member_offset: int, reference: int) -> tuple[int, Record]:
        (member,) = struct.unpack_from("B", self.content, reference + member_offset)
        known = self.schema.unions[union].get(member)
        return member, self.table(known, reference) if known else {}

    def _outside(self) -> ModelError:
        return ModelError(
            f"the file is cut short or damaged: it points outside its {len(self.content):,} bytes"
        )


class Tables:
    """A vector of tables, whose length can be judged before any is read."""

    def __init__(self, reader: Reader, table: str, positions: range) -> None:
        self.reader, self.table, self.positions = reader, table, positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Record:
        return self.reader.table(self.table, self.positions[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self.reader.table, repeat(self.table), self.positions)
