"""Random small networks: native code, with its fusions and threads, equals NumPy."""

import numpy as np
import pytest

from qrt.compiler.kernels import matmul_emitter, prefetch
from tests.compiler.harness import assert_native
from tests.compiler.networks import ACTIVATIONS, Network


def _window(net, x):
    size, stride = net.choose(1, 2, 3, 3, (1, 3), 5), net.choose(1, 1, 2)
    padding = net.choose("SAME", "VALID") if min(net.shape(x)[1:3]) >= 5 else "SAME"
    return {"size": size, "stride": stride, "padding": padding}


def _other(net, x, earlier):
    """Something that broadcasts with x."""
    alike = [y for y in earlier if net.shape(y) == net.shape(x)]
    if net.choose(True, True, False):
        return net.choose(*alike)
    return net.choose(net.constant, net.input)(*(net.choose(1, size) for size in net.shape(x)))


def grow(net, x, earlier):
    shape, activation, axis = net.shape(x), net.choose(*ACTIVATIONS), net.choose(1, 2, 3, 3)
    channels = net.choose(1, 3, 8, 16, 20, 33, 64)
    widths = [(0, 0), *net.rng.integers(0, 3, (2, 2)).tolist(), (0, net.choose(0, 0, 3))]
    cut = [net.choose(np.s_[:], np.s_[:], np.s_[n // 2 :], np.s_[::2], np.s_[::-1]) for n in shape]

    def convolve():
        return net.conv(x, channels, activation=activation, **_window(net, x))

    def combine():
        return net.elementwise(net.choose("ADD", "SUB", "MUL"), x, _other(net, x, earlier))

    def join():
        return net.concatenate(axis, x, x if net.type == "int16" else net.elementwise("ABS", x))

    return net.choose(
        *[convolve, combine] * 3,
        *[lambda: net.depthwise(x, activation=activation, **_window(net, x))] * 2,
        *[lambda: net.elementwise(net.choose("TANH", "HARD_SWISH", "RELU", "LOGISTIC"), x)] * 2,
        join,
        lambda: net.dense(x, channels),
        lambda: net.transpose_conv(x, channels, net.choose(2, 3), 2),
        lambda: net.pool(net.choose("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, **_window(net, x)),
        lambda: net.reduce(net.choose("MEAN", "REDUCE_MAX"), x, *net.choose((1, 2), (axis,))),
        lambda: net.pad(x, *widths),
        lambda: net.slice(x, *cut),
        lambda: net.transpose(x, 0, *net.rng.permutation([1, 2, 3]).tolist()),
        lambda: net.reshape(x, shape[0], *net.rng.permutation(shape[1:]).tolist()),
        lambda: net.resize(net.choose("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), x, 6, 7),
        lambda: net.matmul(x, x, adj_y=True) if net.type in ("int8", "float32") else join(),
        lambda: net.softmax(x, beta=1.0) if net.type != "int16" else join(),
    )()


def random_network(seed):
    net = Network(("uint8", "int8", "float32", "int8", "int16")[seed % 5], seed)
    tensors = [
        net.input(net.choose(1, 1, 2), *net.rng.integers(1, 13, 2), net.choose(1, 3, 16, 24))
    ]
    for _ in range(net.rng.integers(3, 9)):
        small = [x for x in tensors if np.prod(net.shape(x)) < 20_000]
        tensors.append(grow(net, net.choose(*small[-1:] * 3, *small), tensors))
    return net.model(*{tensors[-1], net.choose(*tensors)})


def winograd_network(seed):
    """The images above are too small for that kernel."""
    net = Network("float32", seed)
    tensors = [net.input(net.choose(1, 2), *net.rng.integers((9, 14, 8), (22, 30, 40)))]
    for _ in range(2):
        how = {"size": (3, net.choose(1, 2, 3, 3, 5)), "padding": net.choose("SAME", "VALID")}
        tensors.append(net.conv(tensors[-1], int(net.rng.integers(16, 80)), **how))
    return net.model(grow(net, tensors[-1], tensors))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", range(30))
def test_random_network(seed):
    assert_native(random_network(seed), tolerance=1e-4)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", range(8))
def test_random_winograd_network(seed):
    assert_native(winograd_network(seed), tolerance=1e-4)


@pytest.mark.parametrize("seed", range(30, 35))
def test_random_network_whose_tensors_all_count_as_large(seed, monkeypatch):
    monkeypatch.setattr(prefetch, "_UNCACHED_FROM", 0)
    monkeypatch.setattr(matmul_emitter, "_CYCLES_PER_MISS", 0)
    assert_native(random_network(seed), tolerance=1e-4)
