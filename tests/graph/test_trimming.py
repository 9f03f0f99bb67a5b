"""Attention is cut to the used slots of a cache only where that changes nothing."""

import numpy as np
import pytest

import qrt
from qrt.format import load
from qrt.graph.kv_cache import KeyAxis, masked_value
from qrt.graph.passes.trimming import trim_attention
from tests.kit.builder import GraphBuilder, constant, model_of, tensor

SLOTS, USED, ROWS, DEPTH = 24, 9, 2, 4
POSITIONS, KEYS = np.arange(USED - ROWS, USED, dtype=np.int32), np.arange(SLOTS, dtype=np.int32)
SCORES = ROWS, SLOTS


class Attention:
    """Each method gives the weights of the values in another way."""

    def __init__(self):
        self.graph = graph = GraphBuilder()
        self.mask = graph.input(tensor(SCORES))
        self.positions = graph.input(tensor((ROWS,), "int32"))
        queries, keys, self.values = (graph.input(tensor((n, DEPTH))) for n in (ROWS, SLOTS, SLOTS))
        self.scores = self.op("BATCH_MATMUL", queries, keys, adj_y=True)

    def op(self, name, *inputs, shape=SCORES, type="float32", **options):
        inputs = [x if isinstance(x, int) else constant(x) for x in inputs]
        return self.graph.operator(name, inputs, tensor(shape, type), **options)

    def softmax(self, x):
        return self.op("SOFTMAX", x, shape=self.graph.tensors[x].shape, beta=1.0)

    def masked(self, x):
        return self.op("ADD", x, self.mask)

    def capped(self, x):
        return self.op("MUL", self.op("TANH", x), [2.0])

    def ages(self):
        rows = self.op("RESHAPE", self.positions, [ROWS, 1], shape=(ROWS, 1), type="int32")
        return self.op("SUB", rows, KEYS, type="int32")

    def compare(self, name, *operands):
        return self.op(name, *operands, type="bool")

    def where(self, visible, fill=-1e4):
        return self.softmax(self.op("SELECT_V2", visible, self.scores, [fill]))

    def from_table(self, visible):
        table = np.where(visible, 0, -np.inf).astype(np.float32)
        return self.softmax(self.op("ADD", self.scores, self.op("GATHER", table, self.positions)))

    def plain(self):
        return self.softmax(self.masked(self.scores))

    def soft_capped(self):
        return self.softmax(self.masked(self.capped(self.scores)))

    def alibi(self):
        bias = self.op("MUL", self.op("CAST", self.ages()), [-0.25])
        return self.softmax(self.op("ADD", self.masked(self.scores), bias))

    def window_from_positions(self):
        ages = self.ages()
        ends = self.compare("GREATER_EQUAL", ages, [0]), self.compare("LESS", ages, [3])
        return self.where(self.compare("LOGICAL_AND", *ends))

    def causal_table(self):
        return self.from_table(KEYS[:, None] >= KEYS)

    def times_an_unmasked_softmax(self):
        return self.op("MUL", self.plain(), self.softmax(self.scores))

    def sink(self):
        wider, sinks = (ROWS, SLOTS + 1), np.ones((ROWS, 1), np.float32)
        logits = self.op("CONCATENATION", self.masked(self.scores), sinks, shape=wider, axis=1)
        return self.op("SLICE", self.softmax(logits), [0, 0], [*SCORES])

    def unmasked(self):
        return self.softmax(self.scores)

    def capped_after_the_mask(self):
        return self.softmax(self.capped(self.masked(self.scores)))

    def smoothed(self):
        return self.op("ADD", self.plain(), [0.125])

    def weak_fill(self):
        return self.where(self.compare("EQUAL", self.mask, [0.0]), fill=-2.0)

    def looks_ahead(self):
        return self.where(self.compare("GREATER_EQUAL", self.ages(), [-1]))

    def table_that_shows_the_last_slot(self):
        return self.from_table((KEYS[:, None] >= KEYS) | (KEYS == SLOTS - 1))


TRIMMED = [
    "plain",
    "soft_capped",
    "alibi",
    "window_from_positions",
    "causal_table",
    "times_an_unmasked_softmax",
]
DECLINED = [
    "sink",
    "unmasked",
    "capped_after_the_mask",
    "smoothed",
    "weak_fill",
    "looks_ahead",
    "table_that_shows_the_last_slot",
]


@pytest.mark.parametrize("name", TRIMMED + DECLINED)
def test_the_result_is_that_of_the_whole_cache(name):
    attention = Attention()
    weights = getattr(attention, name)()
    result = attention.op("BATCH_MATMUL", weights, attention.values, shape=(ROWS, DEPTH))
    whole = model_of(attention.graph.build(result))
    graph = load(whole).graphs[0]
    trimmed = trim_attention(graph, KeyAxis(SLOTS, SLOTS, (), graph.inputs[:1], graph.inputs[1]))

    random = np.random.default_rng(0)
    mask = np.where(POSITIONS[:, None] >= KEYS, np.float32(0), masked_value(np.dtype(np.float32)))
    queries, keys, values = (
        random.normal(size=(n, DEPTH)).astype("f") for n in (ROWS, SLOTS, SLOTS)
    )
    expected = qrt.Executor(whole, jit=False).run(mask, POSITIONS, queries, keys, values)
    if name in TRIMMED:
        values[USED:] = np.nan
    inputs = mask[:, :USED], POSITIONS, queries, keys, values, np.zeros(USED, bool)
    found = qrt.Executor(model_of(trimmed), jit=False).run(*inputs)
    np.testing.assert_allclose(found.real(), expected.real(), atol=1e-5)
