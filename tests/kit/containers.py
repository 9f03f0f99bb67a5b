"""Pack models as LiteRT-LM and MediaPipe do."""

import io
import zipfile

from qrt.format import litertlm, load
from qrt.format.schema import TFLITE
from qrt.format.writer import write_flatbuffer
from qrt.format.writer.records import model_record

BLOCK = 16384
SECTION_TYPES = {name: number for number, name in litertlm.OTHER_SECTIONS.items()}


def litertlm_file(sections, major=1):
    """`sections` has the names that the reader gives them."""
    records, body = [], b""
    for name, content in sections.items():
        role, _, weights = name.lower().partition(".")
        record = {"begin": BLOCK + len(body), "end": BLOCK + len(body) + len(content)}
        record["type"] = SECTION_TYPES.get(name, 7 if weights else 3)
        if name not in SECTION_TYPES:
            record["items"] = [{"key": "model_type", "value": (9, {"value": role})}]
        records.append(record)
        body += content + bytes(-len(content) % BLOCK)
    header = write_flatbuffer(litertlm.SCHEMA, "Header", {"sections": {"objects": records}}, None)
    preamble = litertlm.PREAMBLE.pack(b"LITERTLM", major, 0, 0, 32 + len(header))
    return (preamble + header).ljust(BLOCK, b"\0") + body


def task_file(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return b"\0\0" + file.getvalue()


def externalized(content, group="tflite_weights", **overrides):
    """A model's file without its constants' values, and those values."""
    root, weights, external = model_record(load(content)), b"", []
    for graph in root["subgraphs"]:
        for tensor in graph["tensors"]:
            if tensor.get("buffer"):
                data = bytes(root["buffers"][tensor.pop("buffer")].pop("data"))
                tensor["external_buffer"] = id = 0x80000000 + len(external)
                external.append({"id": id, "offset": len(weights), "length": len(data)} | overrides)
                weights += data + bytes(-len(data) % 64)
    root |= {"external_buffers": external, "external_buffer_groups": [{"name": group}]}
    return write_flatbuffer(TFLITE.schema, "Model", root, TFLITE.identifier), weights
