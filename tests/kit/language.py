"""A one-layer language model with the signatures that litert-torch exports, and its tokenizers."""

import io
import json
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pytest

from qrt.graph import Signature
from qrt.tokenizing import protos
from qrt.tokenizing.tokenizer import _byte_characters
from tests.kit.builder import GraphBuilder, constant, model_of, tensor
from tests.kit.containers import litertlm_file

VOCABULARY, WIDTH = 320, 8
END, BEGIN, THINK = 256, 257, 258  # in `tokenizer_json`, whose first 256 tokens are the bytes
TEMPLATE = (
    "{% for m in messages %}<|begin|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|begin|>assistant\n{% endif %}"
)


@dataclass
class Network:
    """Token and position embeddings, one head of attention, and a table from token to token."""

    capacity: int = 40
    prefills: tuple = (4, 16)
    mask: str | None = "float32"  # None makes the mask inside the graph
    separate_embedder: bool = False
    recurrent: bool = False  # adds a running sum of the embeddings, which cannot be rewound
    script: tuple = ()  # distinct tokens, each of which is followed by the next

    def __post_init__(self):
        def normal(*shape):
            return random.normal(size=shape).astype(np.float32)

        random = np.random.default_rng(0)
        self.embeddings, self.places = normal(VOCABULARY, WIDTH), normal(self.capacity, WIDTH)
        self.query, self.key, self.value = normal(3, WIDTH, WIDTH) / 3
        self.head = normal(VOCABULARY, WIDTH)
        self.successors = np.zeros((VOCABULARY, VOCABULARY), np.float32)
        self.successors[self.script[:-1], self.script[1:]] = 1000

    def logits(self, ids):
        """From the whole sequence, with no cache."""
        x = self.embeddings[ids] + self.places[: len(ids)]
        scores = np.exp((x @ self.key.T).astype(float) @ (self.query @ x[-1]))
        y = scores / scores.sum() @ (x @ self.value.T) + x[-1]
        return self.head @ (y + self.recurrent * x.sum(axis=0)) + self.successors[ids[-1]]

    def greedy(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.logits(ids).argmax()))
        return ids[len(prompt) :]

    def tflite(self):
        lengths = {f"prefill_{length}": length for length in self.prefills} | {"decode": 1}
        graphs, signatures = [], {}
        for key, length in lengths.items():
            graph, outputs = self._step(length)
            inputs = {graph.tensors[at].name: at for at in graph.inputs}
            signatures[key] = Signature(len(graphs), inputs, outputs)
            graphs.append(graph.build(*outputs.values()))
        return model_of(*graphs, signatures=signatures)

    def models(self):
        """As the parts of a container."""
        if not self.separate_embedder:
            return {"TF_LITE_PREFILL_DECODE": self.tflite()}
        graphs = []
        for length in (1, self.prefills[0]):
            graph = GraphBuilder()
            operands = [constant(self.embeddings), tensor((1, length), "int32")]
            graphs.append(
                graph.build(graph.operator("GATHER", operands, tensor((1, length, WIDTH))))
            )
        embedder = model_of(*graphs, signatures={"decode_embedder": 0, "prefill_embedder": 1})
        return {"TF_LITE_EMBEDDER": embedder, "TF_LITE_PREFILL_DECODE": self.tflite()}

    def _step(self, length):
        graph, rows, scores = GraphBuilder(), (1, length, WIDTH), (1, length, self.capacity)

        def op(name, inputs, shape, type="float32", **options):
            inputs = [constant(x) if isinstance(x, (np.ndarray, list)) else x for x in inputs]
            return graph.operator(name, inputs, tensor(shape, type), **options)

        def given(name, shape, type="float32"):
            return graph.input(tensor(shape, type, name=name))

        def linear(x, weights):
            shape = (1, length, len(weights))
            return op("FULLY_CONNECTED", [x, weights, None], shape, keep_num_dims=True)

        positions = given("input_pos", (length,), "int32")
        if self.separate_embedder:
            x = given("embeddings", rows)
        else:
            tokens = given("tokens", (1, length), "int32")
            x = op("GATHER", [self.embeddings, tokens], rows)
        x = op("ADD", [x, op("GATHER", [self.places, positions], rows[1:])], rows)
        first = op("SLICE", [positions, [0], [1]], (1,), "int32")
        corner = op("CONCATENATION", [[0], first, [0]], (3,), "int32")
        outputs, cache = {}, (1, self.capacity, WIDTH)
        for name, weights in ("kv_cache_k_0", self.key), ("kv_cache_v_0", self.value):
            operands = [given(name, cache), linear(x, weights), corner]
            outputs[name] = op("DYNAMIC_UPDATE_SLICE", operands, cache)
        if self.recurrent:
            total = op("SUM", [x, [1]], (1, 1, WIDTH), keep_dims=True)
            outputs["sum"] = op("ADD", [given("sum", (1, 1, WIDTH)), total], (1, 1, WIDTH))
        if self.mask:
            mask = given("mask", scores, self.mask)
        else:
            column = op("RESHAPE", [positions, [1, length, 1]], (1, length, 1), "int32")
            mask = op("LESS_EQUAL", [[*range(self.capacity)], column], scores, "bool")
        if self.mask != "float32":
            mask = op("SELECT_V2", [mask, [0.0], [-np.inf]], scores)
        if length > 1:
            return graph, outputs
        y = op("BATCH_MATMUL", [linear(x, self.query), outputs["kv_cache_k_0"]], scores, adj_y=True)
        y = op("SOFTMAX", [op("ADD", [y, mask], scores)], scores, beta=1.0)
        y = op("ADD", [op("BATCH_MATMUL", [y, outputs["kv_cache_v_0"]], rows), x], rows)
        logits = linear(op("ADD", [y, outputs["sum"]], rows) if self.recurrent else y, self.head)
        if self.script:
            favoured = op("GATHER", [self.successors, tokens], (1, 1, VOCABULARY))
            logits = op("ADD", [logits, favoured], (1, 1, VOCABULARY))
        return graph, outputs | {"logits": logits}


def tokenizer_json():
    """Byte-level BPE with no merges. `<think>` is added, but is not special."""
    pytest.importorskip("tokenizers")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {END: "<|end|>", BEGIN: "<|begin|>", THINK: "<think>"}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocabulary = {character: id for id, character in enumerate(_byte_characters())}
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": text, "special": id != THINK, **flags}
            for id, text in added.items()
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    return json.dumps(description).encode()


def sentencepiece_model(text="the cat sat on the mat", **options):
    """As in Gemma's, the markers of a turn are user-defined pieces, which match in any text."""
    sentencepiece = pytest.importorskip("sentencepiece")
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]),
        model_writer=file,
        model_type="bpe",
        vocab_size=290,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=["<start_of_turn>", "<end_of_turn>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return file.getvalue()


def message(name, **fields):
    pytest.importorskip("google.protobuf")
    return protos.message_type(name)(**fields).SerializeToString()


def chat_model(answer=b"", **metadata):
    """A .litertlm whose answer to every chat is `answer`, which must repeat no token."""
    pytest.importorskip("jinja2")
    network = replace(Network(), capacity=96, script=(ord("\n"), *answer, END))
    stops = [{"text": ".<|end|>\n"}, {"ids": {"ids": [END]}}]
    tokenizer = tokenizer_json()
    return litertlm_file(
        {
            "LlmMetadataProto": message(
                "LlmMetadata", **{"template": TEMPLATE, "stop_tokens": stops, **metadata}
            ),
            "HF_Tokenizer_Zlib": len(tokenizer).to_bytes(8, "little") + zlib.compress(tokenizer),
            **network.models(),
        }
    )
