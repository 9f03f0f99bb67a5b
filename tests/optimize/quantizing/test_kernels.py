"""Every operator that has an integer trait, quantized alone and judged by a real peer."""

import numpy as np
import pytest

import qrt
from qrt.backend_cpu.registry import Trait, registrations
from tests.kit import PEER, GraphBuilder, constant, random_array, tensor, variable
from tests.kit.quantizing import layers_of, quantized, real_peer_outputs, snr, weights

X = tensor((1, 4, 4, 4))
WINDOW = {"padding": "SAME", "stride_h": 2, "stride_w": 2}
POOL = WINDOW | {"filter_height": 2, "filter_width": 2}
PADDING = constant([[0, 0], [1, 1], [1, 1], [0, 0]])
BIAS = constant(random_array((4,)))
HALVES = (1, 2, 2, 4)


def lstm():
    matrices = [weights(4, 4, seed=n) for n in range(8)]
    states = variable((1, 4)), variable((1, 4))
    return [tensor((1, 5, 4)), *matrices, *[None] * 3, *[BIAS] * 4, None, None, *states]


BINARY = "ADD MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB"
# The inputs, the shapes of the outputs, and the options. A function of one tensor needs no row.
CASES = {
    **dict.fromkeys(BINARY.split(), ([X, tensor((1, 1, 4, 4))], [X.shape], {})),
    **dict.fromkeys(
        ["MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"], ([X, constant([1, 2])], [(1, 4)], {})
    ),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], ([X], [HALVES], POOL)),
    **dict.fromkeys(
        ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], ([X, constant([8, 8])], [(1, 8, 8, 4)], {})
    ),
    **dict.fromkeys(["MIRROR_PAD", "PAD"], ([X, PADDING], [(1, 6, 6, 4)], {})),
    "BATCH_MATMUL": ([X, X], [X.shape], {"adj_x": True}),
    "BATCH_TO_SPACE_ND": (
        [tensor((4, 2, 2, 4)), constant([2, 2]), constant([[0, 0]] * 2)],
        [X.shape],
        {},
    ),
    "BROADCAST_TO": ([tensor((1, 4)), constant([3, 4])], [(3, 4)], {}),
    "CONCATENATION": ([X, X], [(1, 4, 4, 8)], {"axis": 3}),
    "CONV_2D": ([X, weights(4, 3, 3, 4), BIAS], [HALVES], WINDOW),
    "DEPTHWISE_CONV_2D": (
        [X, weights(1, 3, 3, 4), BIAS],
        [HALVES],
        WINDOW | {"depth_multiplier": 1},
    ),
    "DEPTH_TO_SPACE": ([X], [(1, 8, 8, 1)], {"block_size": 2}),
    "EMBEDDING_LOOKUP": ([tensor((3,), "int32"), weights(8, 4)], [(3, 4)], {}),
    "EXPAND_DIMS": ([tensor((1, 4)), constant([0])], [(1, 1, 4)], {}),
    "FULLY_CONNECTED": ([X, weights(4, 64), None], [(1, 4)], {}),
    "GATHER": ([weights(8, 4), tensor((3,), "int32")], [(3, 4)], {}),
    "GATHER_ND": ([X, constant([[0, 1]])], [(1, 4, 4)], {}),
    "LEAKY_RELU": ([X], [X.shape], {"alpha": 0.25}),
    "PACK": ([tensor((1, 4))] * 2, [(2, 1, 4)], {"values_count": 2}),
    "PADV2": ([X, PADDING, constant(7.0)], [(1, 6, 6, 4)], {}),
    "PRELU": ([X, BIAS], [X.shape], {}),
    "RESHAPE": ([X, constant([1, 64])], [(1, 64)], {}),
    "REVERSE_V2": ([X, constant([1])], [X.shape], {}),
    "SLICE": ([X, constant([0, 1, 1, 0]), constant(HALVES)], [HALVES], {}),
    "SOFTMAX": ([X], [X.shape], {"beta": 1.0}),
    "SPACE_TO_BATCH_ND": ([X, constant([2, 2]), constant([[0, 0]] * 2)], [(4, 2, 2, 4)], {}),
    "SPACE_TO_DEPTH": ([X], [(1, 2, 2, 16)], {"block_size": 2}),
    "SPLIT": ([constant(3), X], [(1, 4, 4, 2)] * 2, {"num_splits": 2}),
    "SPLIT_V": ([X, constant([2, 2]), constant(3)], [(1, 4, 4, 2)] * 2, {"num_splits": 2}),
    "SQUEEZE": ([X], [(4, 4, 4)], {"squeeze_dims": [0]}),
    "STRIDED_SLICE": ([X, *map(constant, ([0] * 4, X.shape, [1, 2, 2, 1]))], [HALVES], {}),
    "TILE": ([X, constant([1, 1, 1, 2])], [(1, 4, 4, 8)], {}),
    "TRANSPOSE": ([X, constant([0, 3, 1, 2])], [X.shape], {}),
    "TRANSPOSE_CONV": ([constant([1, 8, 8, 4]), weights(4, 3, 3, 4), X], [(1, 8, 8, 4)], WINDOW),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (lstm(), [(1, 5, 4)], {"fused_activation_function": "TANH"}),
    "UNPACK": ([X], [(4, 4, 4)], {"num": 1}),
}
# tflite-runtime 2.14 lacks these among its reference kernels, as docs/runtimes.md says.
NEWER = {
    "int8": {"DEPTH_TO_SPACE", "ELU", "REVERSE_V2", "TILE"},
    "int16": {"EMBEDDING_LOOKUP", "RSQRT"},
}
WRITTEN_AS = {"SUM": "MEAN"}
KERNELS = [
    (name, type)
    for name, known in registrations().items()
    for type, trait in (("int8", Trait.INT8), ("int16", Trait.INT16))
    if trait in known.traits and Trait.INDEXING not in known.traits
]


@pytest.mark.parametrize(("name", "type"), KERNELS)
def test_the_peer_gives_nearly_the_float_result(name, type):
    inputs, shapes, options = CASES.get(name, ([X], [X.shape], {}))
    graph = GraphBuilder()
    graph.operator(name, inputs, [tensor(shape) for shape in shapes], **options)
    model, rng = graph.model(*graph.operators[0].outputs), np.random.default_rng(0)

    def values(item):
        if item.type == "int32":
            return rng.integers(0, 8, item.shape, np.int32)
        return rng.uniform(0.5 if name == "RSQRT" else -2, 2, item.shape).astype(np.float32)

    samples = [tuple(values(graph.tensors[at]) for at in graph.inputs) for _ in range(5)]
    content = quantized(model, samples, activations=type).content
    assert f"{WRITTEN_AS.get(name, name)}:{type}" in layers_of(content)
    exact = qrt.Executor(model, jit=False).run(*samples[0])
    if PEER == "tflite" and name in NEWER[type]:
        with pytest.raises((RuntimeError, ValueError)):
            real_peer_outputs(content, samples[0], reference=True)
        return
    for reference in (True, False):
        for want, got in zip(exact, real_peer_outputs(content, samples[0], reference), strict=True):
            assert snr(want, got) > 28
