"""A model that takes text as BERT does, and its tokenizer."""

from dataclasses import replace

import numpy as np
import pytest

from qrt.format import load
from qrt.format.metadata import BUFFER_NAME, IDENTIFIER, SCHEMA
from qrt.format.writer import write_flatbuffer, write_model
from tests.kit.builder import GraphBuilder, constant, tensor
from tests.kit.oracle import random_array

TOKENS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "film", "##s", "the", "a", "is"]
TOKENS += [",", ".", "cafe", "very"]
UNK, CLS, SEP, PAD, GOOD, BAD = range(6)
VOCABULARY = "".join(f"{token}\n" for token in TOKENS).encode()
NAMES = "input_ids", "attention_mask", "token_type_ids"
POSITIONS = 20


def library_tokenizer():
    """With settings of its own that suit no model here."""
    tokenizers = pytest.importorskip("tokenizers")
    if not hasattr(tokenizers, "BertWordPieceTokenizer"):
        pytest.skip("needs tokenizers before 1.0")
    made = tokenizers.BertWordPieceTokenizer({token: id for id, token in enumerate(TOKENS)})
    made.enable_truncation(3)
    made.enable_padding(direction="left", length=50, pad_id=PAD)
    return made


def echo(length=8, names=NAMES, type="int32"):
    """Its outputs are its inputs, beside the lookups that tell those apart. Its ids come last."""
    graph, (ids, mask, segments), _ = _embedded(length, names, type)
    copies = [graph.operator("CAST", [x], [tensor((1, 1), "int32")]) for x in (ids, mask, segments)]
    return graph.model(*copies)


def sentiment(length=8, names=NAMES):
    """Class 0 is for texts that say "bad", and class 1 for those that say "good"."""
    graph, (_, mask, _), x = _embedded(length, names, "int32")
    mask = graph.operator("CAST", [mask], [tensor((1, length or 1))])
    column = graph.operator("EXPAND_DIMS", [mask, constant(np.int32(2))], [tensor((1, 1, 1))])
    x = graph.operator("MUL", [x, column], [tensor((1, length or 1, 32))])
    x = graph.operator("SUM", [x, constant(np.int32([1]))], [tensor((1, 32))])
    for units in 64, 2:
        matrix = np.eye(units, graph.tensors[x].shape[-1], dtype=np.float32)
        x = graph.operator("FULLY_CONNECTED", [x, constant(matrix), None], [tensor((1, units))])
    return graph.model(graph.operator("SOFTMAX", [x], [tensor((1, 2))], beta=1.0))


def _embedded(length, names, type):
    graph, size = GraphBuilder(), length or 1
    row = {"shape": (1, size), "type": type, "signature": None if length else (1, -1)}
    segments, mask, ids = (graph.input(tensor(**row, name=name)) for name in reversed(names))
    words = random_array((len(TOKENS) + 20, 32)) / 50
    words[BAD, 0] = words[GOOD, 1] = 4

    def lookup(table, indices):
        return graph.operator("GATHER", [constant(table), indices], [tensor((1, size, 32))])

    x = graph.operator(
        "ADD", [lookup(words, ids), lookup(words[8:10], segments)], [tensor((1, size, 32))]
    )
    if not length:
        shape = graph.operator("SHAPE", [ids], [tensor((2,), "int32")], out_type="INT32")
        sizes = graph.operator(
            "CONCATENATION", [shape, constant(np.int32([32]))], [tensor((3,), "int32")]
        )
        table, start = constant(words[None, -POSITIONS:]), constant(np.int32([0, 0, 0]))
        places = graph.operator("SLICE", [table, start, sizes], [tensor((1, 1, 32))])
        x = graph.operator("ADD", [x, places], [tensor((1, 1, 32))])
    return graph, (ids, mask, segments), x


def with_metadata(content, files, **subgraph):
    described = write_flatbuffer(SCHEMA, "Model", {"subgraphs": [subgraph]}, IDENTIFIER)
    return write_model(replace(load(content), metadata={BUFFER_NAME: described}), files=files)


def with_own_vocabulary(content):
    """As MediaPipe describes its BERT models."""
    return with_metadata(
        content,
        {"words.txt": VOCABULARY},
        inputs=[{"name": name} for name in ("segment_ids", "mask", "ids")],
        input_process_units=[{"options": (4, {"vocabulary": [{"name": "words.txt"}]})}],
    )
