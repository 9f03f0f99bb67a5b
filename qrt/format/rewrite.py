"""A copy of a model's file with other outputs, so that any runtime shows its inner tensors."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from flatbuffers.table import Table

from qrt.errors import ModelError
from qrt.graph import Model

# Where a vtable has Model.subgraphs and SubGraph.outputs: each is its table's third field.
_THIRD_FIELD = 8


def with_outputs(model: Model, graph: int, outputs: Sequence[int]) -> bytes:
    """The new list goes at the file's end, so nothing else moves."""
    content = bytearray(model.content)
    content += bytes(-len(content) % 4)
    root = Table(content, struct.unpack_from("<I", content)[0])
    subgraph = Table(content, root.Indirect(root.Vector(root.Offset(_THIRD_FIELD)) + 4 * graph))
    if not subgraph.Offset(_THIRD_FIELD) or len(content) >= 2**31:
        raise ModelError("its inner tensors cannot be shown: it has no outputs, or is over 2 GB")
    field = subgraph.Pos + subgraph.Offset(_THIRD_FIELD)
    struct.pack_into("<I", content, field, len(content) - field)
    return bytes(content) + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)
