"""Recurrent models with random weights, and a check that follows their state over several runs."""

import numpy as np

import qrt
from tests.kit.builder import constant, one_operator, tensor, variable
from tests.kit.oracle import PEER, TOLERANCE, assert_same, peer_interpreter, random_inputs


def assert_runs_match_peer(model, tolerance=TOLERANCE, runs=3):
    peer = peer_interpreter(model)
    peer.allocate_tensors()
    executors = [qrt.Executor(model, numerics=PEER, jit=jit) for jit in (False, True)]
    for run in range(runs):
        inputs = random_inputs(model, run)
        for detail, array in zip(peer.get_input_details(), inputs):
            peer.set_tensor(detail["index"], array)
        peer.invoke()
        expected = [peer.get_tensor(detail["index"]) for detail in peer.get_output_details()]
        for executor in executors:
            outputs = executor.run(*inputs)
            assert len(outputs) == len(expected)
            for index, want in enumerate(expected):
                assert_same(outputs[index], want, tolerance, f"run {run}, output {index}:")


class Weights:
    """Makes constants that stand for the same real values, whatever their type."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __call__(self, shape, type="float32", scale=None):
        real = self.rng.uniform(-0.7, 0.7, shape)
        if type == "float32":
            return constant(real.astype(type))
        signed = "int8" if type == "uint8" else type
        scale = scale or np.abs(real).max() / np.iinfo(signed).max
        return constant(np.round(real / scale).astype(signed).view(type), scale)

    def scale(self, about):
        return about * self.rng.uniform(0.7, 1.4)

    def zero_point(self):
        return int(self.rng.integers(-20, 20))


def scale_of(item):
    return item.quantization.scale if item.quantization else 1.0


def lstm_weights(make, source, hidden_scale, cells, outputs, matrix, features):
    """The 17 weights of one direction, and the four of its layer norm."""
    real, depth = source.type == "float32", source.shape[-1]
    bias = {"float32": "float32", "int8": "int32", "int16": "int64"}[source.type]
    used = [("cifg" not in features) or None, True, True, True]
    diagonal = [("diagonal" in features) or ("mixed" in features and k % 2) for k in range(4)]
    inputs = [u and make((cells, depth), matrix) for u in used]
    recurrent = [
        u and (make(cells) if d else make((cells, outputs), matrix)) for u, d in zip(used, diagonal)
    ]
    peephole, norms, projection = [None] * 3, [None] * 4, [None] * 2
    if "peephole" in features:
        peephole = [u and make(cells, matrix if real else "int16") for u in used[:3]]
    steps = [w and scale_of(w) * scale_of(source) for w in inputs]
    if "layer_norm" in features:
        norms = [u and make(cells, "float32" if real else "int16", 2**-12) for u in used]
        steps = [2**-22] * 4
    biases = [u and make(cells, bias, step) for u, step in zip(used, steps)]
    if "projection" in features:
        projection[0] = make((outputs, cells), matrix)
        if "no_projection_bias" not in features:
            projection[1] = make(outputs, bias, scale_of(projection[0]) * hidden_scale)
    return [*inputs, *recurrent, *peephole, *biases, *projection], norms


def lstm(kind, features="", shape=(4, 2, 5), cells=7, outputs=None, cell_bits=2, seed=0, **options):
    """LSTM for a `shape` of rank 2, else the sequence operator.

    `kind` is float32, hybrid, hybrid_uint8, int8, narrow (8x8_8) or int16.
    """
    make, features = Weights(seed), features.split()
    options = {"fused_activation_function": "TANH"} | options
    if len(shape) == 3:
        options.setdefault("time_major", True)
    batch, outputs = shape[-2 if options.get("time_major", True) else 0], outputs or cells
    matrix = {"float32": "float32", "hybrid_uint8": "uint8"}.get(kind, "int8")
    type = {"int8": "int8", "narrow": "int8", "int16": "int16"}.get(kind, "float32")

    def quantization(extent):
        if type == "float32":
            return ()
        return make.scale(extent / np.iinfo(type).max), make.zero_point() * (type == "int8")

    source, hidden = tensor(shape, type, *quantization(2)), quantization(1.2)
    gated = quantization(1) if "projection" in features else hidden
    weights, norms = lstm_weights(make, source, (*gated, 1)[0], cells, outputs, matrix, features)
    cell = ("int16", 2.0 ** (cell_bits - 15)) if hidden else ()
    state = [variable((batch, outputs), type, *hidden), variable((batch, cells), *cell)]
    if kind == "narrow":
        options["intermediates"] = [
            tensor((0,), "int8", make.scale(scale), make.zero_point())
            for scale in (2**-11, 0.03, 0.02) * 4
        ]
    elif hidden:
        totals = [tensor((0,), "int16", make.scale(2**-11)) for _ in range(4)]
        options["intermediates"] = [*totals, tensor((0,), type, *gated)]
    name = "LSTM" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_LSTM"
    output = tensor((*shape[:-1], outputs), type, *hidden)
    return one_operator(name, [source, *weights, *state, *norms], [output], **options)


def basic_lstm(type, batch=3, depth=6, cells=9, stateful=False, seed=0):
    make, real = Weights(seed), type == "float32"
    narrow = ("float32",) if real else ("uint8", 2**-7, 128)
    wide = ("float32",) if real else ("int16", 2**-11)
    matrix = make((4 * cells, depth + cells))
    if not real:
        values = make.rng.integers(0, 256, matrix.shape, np.uint8)
        matrix = constant(values, make.scale(0.01), 128 + make.zero_point())
    bias = make(4 * cells, type if real else "int32", scale_of(matrix) / 128)
    state = variable if stateful else tensor
    inputs = [tensor((batch, depth), *narrow), state((batch, cells), *narrow), matrix, bias]
    widths = zip((cells, cells, depth + cells, 4 * cells), (narrow, wide) * 2)
    outputs = [tensor((batch, width), *kind) for width, kind in widths]
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    return one_operator("LSTM", [*inputs, state((batch, cells), *wide)], outputs, **options)
