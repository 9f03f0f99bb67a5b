"""A one-layer model in the form of litert-torch's exports with GPU composites."""

from dataclasses import dataclass, replace

import numpy as np

from qrt.graph import Signature
from tests.kit.builder import GraphBuilder, constant, model_of, tensor

VOCABULARY, HEADS, DEPTH = 64, 2, 16  # The heads share their keys and values.
PAD = 7
INT8_SCALE = 1 / 32


@dataclass
class LongCache:
    capacity: int = 32003
    prefills: tuple = (16,)
    cache_type: str = "float32"
    window: int = 0  # With one, attention takes a local mask as long as the cache.
    local_mask: str = "local_mask"
    # A running sum of the embeddings. It leaves out padding, which it tells by "id", by "position"
    # or by "span". With "blind" it does not.
    recurrent: str | None = None
    prefill_error: float = 0  # stands for a prefill that rounds otherwise than decode
    counts_keys: bool = False  # adds the mask's total to the logits
    is_fusable: bool = True  # If not, an operator follows the softmax.

    def __post_init__(self):
        random = np.random.default_rng(0)
        self.keys, self.values = random.normal(size=(2, VOCABULARY, DEPTH)).astype(np.float32)
        self.queries = random.normal(size=(VOCABULARY, HEADS, DEPTH)).astype(np.float32) / 4
        self.head = random.normal(size=(VOCABULARY, HEADS * DEPTH)).astype(np.float16).astype("f")

    def logits(self, ids):
        """From the whole sequence, with no cache."""
        seen = ids[-self.window :]
        scores = np.exp(self.queries[ids[-1]].astype(float) @ self._stored(self.keys[seen]).T)
        y = scores / scores.sum(axis=1, keepdims=True) @ self._stored(self.values[seen])
        if self.recurrent:
            y += self.values[[x for x in ids if x != PAD or self.recurrent != "id"]].sum(axis=0)
        return self.head @ y.ravel() + self.counts_keys * len(ids)

    def _stored(self, x):
        if self.cache_type == "int8":
            return np.round(x / INT8_SCALE).clip(-128, 127) * INT8_SCALE
        return x  # Float16 is widened.

    def tflite(self):
        lengths = {f"prefill_{length}": length for length in self.prefills} | {"decode": 1}
        graphs, signatures = [], {}
        for key, length in lengths.items():
            graph, outputs = _Forward(self, length, len(graphs) + 1).build()
            inputs = {graph.tensors[at].name: at for at in graph.inputs}
            signatures[key] = Signature(len(graphs), inputs, outputs)
            graphs += [graph.build(*outputs.values()), self._cache_update(length)]
        return model_of(*graphs, signatures=signatures)

    def cached(self, *shape, name=""):
        scale = INT8_SCALE if self.cache_type == "int8" else None
        return tensor((1, 1, *shape), self.cache_type, scale, name=name)

    def _cache_update(self, length):
        """The values come as the keys do, and are stored transposed."""
        graph = GraphBuilder()
        key, value = (graph.input(self.cached(length, DEPTH)) for _ in "kv")
        caches = self.cached(self.capacity, DEPTH), self.cached(DEPTH, self.capacity)
        olds = [*map(graph.input, caches)]
        corners = [graph.input(tensor((4,), "int32")) for _ in "kv"]
        order = constant([0, 1, 3, 2])
        value = graph.operator("TRANSPOSE", [value, order], self.cached(DEPTH, length))
        updates = zip(zip(olds, (key, value), corners), caches)
        return graph.build(*(graph.operator("DYNAMIC_UPDATE_SLICE", *x) for x in updates))


class _Forward:
    def __init__(self, model, length, update_graph):
        self.model, self.length, self.update_graph = model, length, update_graph
        self.graph = GraphBuilder()

    def op(self, name, inputs, shape, type="float32", **options):
        inputs = [constant(x) if isinstance(x, (np.ndarray, list)) else x for x in inputs]
        result = tensor(shape, type) if isinstance(shape, tuple) else shape
        return self.graph.operator(name, inputs, result, **options)

    def given(self, name, shape, type="float32"):
        return self.graph.input(tensor(shape, type, name=name))

    def reshaped(self, x, *shape):
        return self.op("RESHAPE", [x, [*shape]], replace(self.graph.tensors[x], shape=shape))

    def build(self):
        model, length = self.model, self.length
        self.tokens = self.given("tokens", (1, length), "int32")
        self.positions = self.given("input_pos", (length,), "int32")
        self.span = self.given("param_tensor", (1, 1, 1, 7), "int32")
        names = ["mask", *[model.local_mask] * bool(model.window)]
        masks = [self.given(name, (1, 1, length, model.capacity), "bool") for name in names]
        error = np.float32(model.prefill_error * (length > 1))
        key, value = (
            self.reshaped(
                self.op("GATHER", [table + error, self.tokens], (1, length, DEPTH)),
                1,
                1,
                length,
                DEPTH,
            )
            for table in (model.keys, model.values)
        )
        keys, values = self.updated(key, value)
        outputs = {"kv_cache_k_0": keys, "kv_cache_v_0": values}
        if model.recurrent:
            outputs["sum"] = self.summed(value)
        if length > 1:
            return self.graph, outputs
        y = self.attention(keys, values, masks[-1])
        if model.recurrent:
            y = self.op("ADD", [y, outputs["sum"]], (1, 1, HEADS, DEPTH))
        head = model.head
        if model.cache_type == "float16":
            head = self.op("DEQUANTIZE", [head.astype(np.float16)], head.shape)
        logits = self.op("FULLY_CONNECTED", [y, head, None], (1, VOCABULARY))
        if model.counts_keys:
            visible = self.op("CAST", [masks[0]], (1, 1, 1, model.capacity))
            count = self.op("SUM", [visible, [0, 1, 2, 3]], ())
            logits = self.op("ADD", [logits, count], (1, VOCABULARY))
        return self.graph, outputs | {"logits": logits}

    def updated(self, *updates):
        model = self.model
        if model.cache_type != "float32":
            name = "QUANTIZE" if model.cache_type == "int8" else "CAST"
            updates = [self.op(name, [x], model.cached(self.length, DEPTH)) for x in updates]
        first = self.op("SLICE", [self.positions, [0], [1]], (1,), "int32")
        corners = [
            self.op("CONCATENATION", parts, (4,), "int32")
            for parts in ([[0, 0], first, [0]], [[0, 0, 0], first])
        ]
        caches = [
            model.cached(model.capacity, DEPTH, name="kv_cache_k_0"),
            model.cached(DEPTH, model.capacity, name="kv_cache_v_0"),
        ]
        return self.graph.operator(
            "STABLEHLO_COMPOSITE",
            [*updates, *caches, *corners],
            [replace(cache, name="") for cache in caches],
            name="odml.cache_update",
            composite_attributes=b"\0",
            decomposition_subgraph_index=self.update_graph,
        )

    def attention(self, keys, values, mask):
        model, op = self.model, self.op
        if model.cache_type == "int8":
            keys, values = (
                op("DEQUANTIZE", [x], self.graph.tensors[x].shape) for x in (keys, values)
            )
        elif model.cache_type == "float16":
            keys = op("CAST", [keys], self.graph.tensors[keys].shape)
        by_head, scores = (1, HEADS, 1, model.capacity), (1, 1, HEADS, model.capacity)
        floats = op("CAST", [mask], (1, 1, 1, model.capacity))
        floats = op("CONCATENATION", [floats] * HEADS, by_head, axis=1)
        mask = self.reshaped(op("NOT_EQUAL", [floats, [0.0]], by_head, "bool"), *scores)
        queries = op("GATHER", [model.queries, self.tokens], (1, 1, HEADS, DEPTH))
        y = op("BATCH_MATMUL", [queries, keys], scores, adj_y=True)
        y = op("SOFTMAX", [op("SELECT_V2", [mask, y, [-10000.0]], scores)], scores, beta=1.0)
        if not model.is_fusable:
            y = op("DIV", [op("MUL", [y, [2.0]], scores), [2.0]], scores)
        result = 1, 1, HEADS, DEPTH
        if model.cache_type != "float16":
            return op("BATCH_MATMUL", [y, values], result, adj_y=True)
        y = op("CAST", [y], scores, "float16")
        y = op("BATCH_MATMUL", [y, values], result, "float16", adj_y=True)
        return op("CAST", [op("MUL", [y, np.ones(DEPTH, np.float16)], result, "float16")], result)

    def summed(self, value):
        if self.model.recurrent != "blind":
            real = self.op("CAST", [self.real_tokens()], (self.length,))
            real = self.reshaped(real, self.length, 1)
            value = self.op("MUL", [value, real], (1, 1, self.length, DEPTH))
        total = self.op("SUM", [value, [0, 1, 2]], (DEPTH,))
        return self.op("ADD", [self.given("sum", (DEPTH,)), total], (DEPTH,))

    def real_tokens(self):
        op, length = self.op, self.length
        if self.model.recurrent == "id":
            return op("NOT_EQUAL", [self.reshaped(self.tokens, length), [PAD]], (length,), "bool")
        if self.model.recurrent == "span":
            end = op("SLICE", [self.reshaped(self.span, 7), [1], [1]], (1,), "int32")
            return op("LESS", [self.positions, end], (length,), "bool")
        if length == 1:
            return self.graph.add(constant([True]))
        later, earlier = (
            op("SLICE", [self.positions, [start], [length - 1]], (length - 1,), "int32")
            for start in (1, 0)
        )
        rises = op("GREATER", [later, earlier], (length - 1,), "bool")
        return op("CONCATENATION", [[True], rises], (length,), "bool")
