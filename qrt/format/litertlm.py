"""The sections of a .litertlm file, LiteRT-LM's container for a language model."""

from __future__ import annotations

import struct

from qrt.errors import ModelError, UnsupportedError
from qrt.format.flatbuffer import Reader, Record, Schema, union_member

MAGIC = b"LITERTLM"
MAJOR_VERSION = 1
PREAMBLE = struct.Struct("<8s3I4xQ")  # the magic, the version's three numbers, the header's end
SCHEMA = Schema(
    tables={
        "Header": "_ sections:Sections",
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


def read_sections(content: memoryview) -> tuple[dict[str, memoryview], list[str]]:
    """Views of the sections by name, and the names of those that are models.

    A model is named after its role, as in a .task file, and its weights are NAME.weights.
    """
    reader = Reader(content, SCHEMA)
    _, major, _, _, header_end = PREAMBLE.unpack(reader.span(0, PREAMBLE.size))
    if major != MAJOR_VERSION:
        raise UnsupportedError(f"it has .litertlm version {major}, and qrt reads {MAJOR_VERSION}")
    header = Reader(reader.span(0, header_end)[PREAMBLE.size :], SCHEMA).root("Header")
    sections: dict[str, memoryview] = {}
    models = []
    for index, section in enumerate(header["sections"]["objects"] if header["sections"] else ()):
        name = _name(section)
        if name is None:
            continue
        if section["end"] < section["begin"]:
            raise ModelError(f"the file is damaged: section {index} ends before it begins")
        if name in sections:  # a variant for another back end
            name = f"{name}_{index}"
        sections[name] = reader.span(section["begin"], section["end"] - section["begin"])
        if section["type"] == MODEL_SECTION:
            models.append(name)
    return sections, models


def _name(section: Record) -> str | None:
    if section["type"] not in (MODEL_SECTION, WEIGHTS_SECTION):
        return OTHER_SECTIONS.get(section["type"])
    items = {item["key"].lower(): union_member(item, "value") for item in section["items"]}
    role = items.get("model_type", {}).get("value", DECODER).upper()
    return role + WEIGHTS_SUFFIX if section["type"] == WEIGHTS_SECTION else role
