"""The sections of a .litertlm file, LiteRT-LM's container for a language model."""

from __future__ import annotations

import hashlib
import struct
import uuid
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from flatbuffers.table import Table

from qrt.errors import ModelError, UnsupportedError
from qrt.format.flatbuffer import Reader, Record, Schema, union_member

MAGIC = b"LITERTLM"
MAJOR_VERSION = 1
PREAMBLE = struct.Struct("<8s3I4xQ")  # the magic, the version's three numbers, the header's end
SCHEMA = Schema(
    tables={
        "Header": "system:System sections:Sections",
        "System": "items:[Item]",
        "Sections": "objects:[Section]",
        "Section": "items:[Item] begin:ulong end:ulong type:ubyte",
        "Item": "key:string value:Value",
        "String": "value:string",
    },
    enums={},
    unions={"Value": {9: "String"}},
)

DECODER = "TF_LITE_PREFILL_DECODE"
WEIGHTS_SUFFIX = ".weights"
MODEL_SECTION, WEIGHTS_SECTION = 3, 7
OTHER_SECTIONS = {
    4: "SP_Tokenizer",
    5: "LlmMetadataProto",
    6: "HF_Tokenizer_Zlib",
    9: "ExecutorMetadataProto",
}

_BLOCK_BYTES = 16384  # sections start at multiples of it, so that each can be mapped
# Where vtables have Header.sections, Sections.objects, Section.begin and Section.end.
_SECTIONS_FIELD, _OBJECTS_FIELD, _BEGIN_FIELD, _END_FIELD = 6, 4, 6, 8


class _Section(NamedTuple):
    name: str | None  # None for a type that qrt does not read
    type: int
    content: memoryview


def read_sections(content: memoryview) -> tuple[dict[str, memoryview], list[str]]:
    """Views of the sections by name, and the names of those that are models.

    A model is named after its role, as in a .task file, and its weights are NAME.weights.
    """
    named = {section.name: section for section in _sections(content) if section.name}
    models = [name for name, section in named.items() if section.type == MODEL_SECTION]
    return {name: section.content for name, section in named.items()}, models


def with_sections(content: memoryview, changes: Mapping[str, bytes | None]) -> bytes:
    """The file with other content for some sections. None removes one.

    The header is edited in place, so it keeps the fields that qrt does not know.
    """
    sections, header = _sections(content), bytearray(_header_bytes(content))
    root = Table(header, struct.unpack_from("<I", header)[0])
    listing = Table(header, root.Indirect(root.Pos + root.Offset(_SECTIONS_FIELD)))
    references = listing.Vector(listing.Offset(_OBJECTS_FIELD))
    records = [Table(header, listing.Indirect(references + 4 * n)) for n in range(len(sections))]
    body: list[bytes | memoryview] = []
    end, count = PREAMBLE.size + len(header), 0
    for section, record in zip(sections, records):
        data = changes.get(section.name or "", section.content)
        if data is None:
            continue
        padding = bytes(-end % _BLOCK_BYTES)
        body += padding, data
        begin = end + len(padding)
        end = begin + len(data)
        for field, offset in (_BEGIN_FIELD, begin), (_END_FIELD, end):
            if not record.Offset(field):
                raise ModelError(f"the file is damaged: section {count} has no place")
            struct.pack_into("<Q", header, record.Pos + record.Offset(field), offset)
        reference = references + 4 * count
        struct.pack_into("<I", header, reference, record.Pos - reference)
        count += 1
    struct.pack_into("<I", header, references - 4, count)
    return b"".join([content[: PREAMBLE.size], _with_new_uuid(header, changes), *body])


def _with_new_uuid(header: bytearray, changes: Mapping[str, bytes | None]) -> bytearray:
    """It tells one file from another. The same changes give the same one."""
    system = Reader(memoryview(header), SCHEMA).root("Header")["system"]
    old = _strings(system["items"] if system else ()).get("uuid", "")
    digest = hashlib.sha256(old.encode())
    for data in filter(None, changes.values()):
        digest.update(data)
    new = str(uuid.uuid5(uuid.NAMESPACE_OID, digest.hexdigest()))
    return header.replace(old.encode(), new.encode()) if len(old.encode()) == len(new) else header


def _header_bytes(content: memoryview) -> memoryview:
    reader = Reader(content, SCHEMA)
    _, major, _, _, header_end = PREAMBLE.unpack(reader.span(0, PREAMBLE.size))
    if major != MAJOR_VERSION:
        raise UnsupportedError(f"it has .litertlm version {major}, and qrt reads {MAJOR_VERSION}")
    return reader.span(0, header_end)[PREAMBLE.size :]


def _sections(content: memoryview) -> list[_Section]:
    reader, header = Reader(content, SCHEMA), Reader(_header_bytes(content), SCHEMA).root("Header")
    sections: list[_Section] = []
    names = set[str | None]()
    for index, record in enumerate(header["sections"]["objects"] if header["sections"] else ()):
        if record["end"] < record["begin"]:
            raise ModelError(f"the file is damaged: section {index} ends before it begins")
        name = _name(record)
        if name and name in names:  # a variant for another back end
            name = f"{name}_{index}"
        names.add(name)
        data = reader.span(record["begin"], record["end"] - record["begin"])
        sections.append(_Section(name, record["type"], data))
    return sections


def _strings(items: Iterable[Record]) -> dict[str, str]:
    values = {item["key"].lower(): union_member(item, "value") for item in items}
    return {key: member["value"] for key, member in values.items() if member}


def _name(section: Record) -> str | None:
    if section["type"] not in (MODEL_SECTION, WEIGHTS_SECTION):
        return OTHER_SECTIONS.get(section["type"])
    role = _strings(section["items"]).get("model_type", DECODER).upper()
    return role + WEIGHTS_SUFFIX if section["type"] == WEIGHTS_SECTION else role
