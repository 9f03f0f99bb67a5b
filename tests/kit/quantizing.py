"""Small float networks to quantize, and what a peer makes of the results."""

from itertools import pairwise

import numpy as np

import qrt
from qrt.format import load
from qrt.optimize.quantizing.api import quantize_loaded
from qrt.optimize.quantizing.recipe import Recipe
from qrt.predict.loaded import LoadedModel, ModelOptions
from qrt.runtime.values import as_input, to_real
from tests.kit.builder import GraphBuilder, constant, tensor
from tests.kit.oracle import random_array, run_peer


def quantized(model, inputs=None, numerics="default", **recipe):
    """As `qrt.quantize`, but on the NumPy kernels, which spares the tests the compiling."""
    loaded = LoadedModel(model, ModelOptions(numerics=numerics, jit=False))
    return quantize_loaded(loaded, inputs, None, Recipe(**recipe))


def weights(*shape, seed=0):
    """They keep the size of their inputs."""
    return constant(random_array(shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5))


def dense(graph, x, matrix, bias=None, name="", activation="NONE"):
    y = tensor((1, matrix.shape[0]), name=name)
    return graph.operator(
        "FULLY_CONNECTED", [x, matrix, bias], [y], fused_activation_function=activation
    )


def mlp(*widths):
    graph = GraphBuilder()
    x = graph.input(tensor((1, widths[0]), name="x"))
    for n, (depth, units) in enumerate(pairwise(widths)):
        activation = "RELU" if n < len(widths) - 2 else "NONE"
        bias = constant(random_array((units,), seed=n) / 4)
        x = dense(graph, x, weights(units, depth, seed=n), bias, f"dense_{n}", activation)
    return graph.model(x)


def correlated(count, width, seed=0):
    """Like real features: of low rank but for a little noise, and with a mean."""
    mixed = random_array((count, 6), seed=seed) @ random_array((6, width), seed=99) / 3
    return mixed + random_array((count, width), seed=seed + 1) / 20 + 1


def snr(exact, found):
    return 10 * np.log10(np.sum(exact**2) / max(np.sum((exact - found) ** 2), 1e-30))


def snr_in_qrt(model, content, *inputs):
    exact, found = (qrt.Executor(m, jit=False).run(*inputs).real(0) for m in (model, content))
    return snr(exact, found)


def real_peer_outputs(content, inputs, reference=True):
    graph = load(content).graphs[0]
    stored = [as_input(x, graph.tensors[at]) for x, at in zip(inputs, graph.inputs)]
    outputs = run_peer(content, *stored, reference=reference)
    return [to_real(y, graph.tensors[at]) for y, at in zip(outputs, graph.outputs)]


def layers_of(content, graph=0):
    """Each operator, with the type of its output."""
    found = load(content).graphs[graph]
    return [f"{op.name}:{found.tensors[op.outputs[0]].type}" for op in found.operators]
