import contextlib
from unittest import mock

import numpy as np
import pytest

import qrt
from qrt.compiler.kernels.winograd import FilterBounds, Winograd
from qrt.compiler.kernels.winograd_transforms import transform
from qrt.compiler.lowering import convolution, winograd
from tests.compiler.harness import assert_native, assert_native_on
from tests.compiler.networks import Network
from tests.kit import constant, random_array, tensor


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    """A cached image would hide the patches."""
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)


@contextlib.contextmanager
def emitted():
    """The tile sizes of the Winograd kernels that are compiled inside, by output shape."""
    sizes = {}
    with mock.patch.object(Winograd, "emit", autospec=True, side_effect=Winograd.emit) as emit:
        yield sizes
    ops = (call.args[0] for call in emit.call_args_list)
    sizes.update({op.shape: (op.down.size, op.across.size) for op in ops})


def tiles_of(down, across):
    """Whatever the cost model would say."""

    def choose(isa, window, filters, images, output, half):
        axes = zip((down, across), window.size, window.stride)
        return tuple(transform(*axis, images.dtype != np.float32) for axis in axes)

    return mock.patch.object(convolution, "choose_transforms", choose)


def winograd_network(type="float32"):
    net = Network(type)
    x = net.input(2, 14, 13, 17)
    first = net.conv(x, 33, size=3, activation="RELU")  # into the frame of the next
    residual = net.computed("ADD", [net.conv(first, 17, size=3), x], net.shape(x))
    return net.model(net.depthwise(residual, stride=2))


@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_every_transform_gives_the_convolution(stride, is_integer):
    rng = np.random.default_rng(0)
    found = [transform(n, taps, stride, is_integer) for n in range(1, 5) for taps in range(1, 8)]
    assert sum(map(bool, found)) >= 19
    for own in filter(None, found):
        x, taps = rng.integers(-9, 9, own.span), rng.integers(-9, 9, own.taps)
        result = own.outputs @ ((own.inputs @ x) * (own.filters @ taps))
        assert np.allclose(result, own.scale * np.correlate(x, taps)[::stride])
        if is_integer:
            assert all((m == np.round(m)).all() for m in (own.inputs, own.filters, own.outputs))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("type", ["float32", "int8", "hybrid"])
def test_tiles_that_step_back_on_every_axis(type):
    with tiles_of(4, 4):
        assert_native(winograd_network(type))


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize(
    ("type", "tile", "shape", "how"),
    [
        ("uint8", (2, 4), (1, 5, 9, 3), {"size": 3}),
        ("int8", (3, 2), (3, 11, 8, 40), {"size": 3, "stride": 2}),
        ("int8", (4, 1), (1, 129, 1, 24), {"size": (3, 1)}),
        ("float32", (4, 3), (1, 17, 16, 9), {"size": 3, "stride": 2, "padding": "VALID"}),
        ("float32", (2, 2), (1, 7, 6, 20), {"size": 5}),
        ("float32", (3, 1), (1, 4, 5, 150), {"size": (2, 7)}),
    ],
)
def test_other_tiles_and_windows(type, tile, shape, how):
    net = Network(type)
    with tiles_of(*tile):
        assert_native(net.model(net.conv(net.input(*shape), 49, **how)))


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize(("type", "stride"), [("int8", 1), ("uint8", 2), ("float32", 2)])
def test_nothing_beyond_a_live_extent_reaches_the_outputs(type, stride):
    net = Network(type)
    x = net.conv(net.input(1, 30, 30, 3), 16, size=1)  # It leaves garbage past the live edge.
    model = net.model(net.conv(x, 16, size=3, stride=stride))
    sizes = (30, 30), (31, 29), (32, 32), (1, 1), (9, 17), (22, 6), (31, 31)
    with tiles_of(*[4 // stride] * 2):
        assert_native_on(model, [[random_array((1, *size, 3), type)] for size in sizes], 1e-4)


@pytest.mark.usefixtures("vector_width")
def test_weights_that_outgrow_the_cache_and_the_documented_error():
    net = Network("float32")
    with tiles_of(4, 4):
        assert_native(net.model(net.conv(net.input(1, 33, 30, 128), 40, size=3)))


@pytest.mark.usefixtures("vector_width")
def test_a_pixel_rounds_alike_however_many_follow_it():
    """Or the threads that share an overlap would race for its last bits."""
    x, results = random_array((1, 13, 13, 16)), []
    for size in (10, 11, 13):
        net = Network("float32")
        model = net.model(net.conv(net.input(1, size, size, 16), 16, size=3, padding="VALID"))
        with tiles_of(4, 4):
            results.append(qrt.Executor(model).run(x[:, :size, :size])[0][:, :8, :8])
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("depth", "is_largest_tile"), [(114, True), (115, False)])
def test_extreme_integers_on_each_side_of_the_overflow_bound(depth, is_largest_tile):
    """256 * 127 * 9 * depth passes 2^25 between the two depths."""
    net = Network("int8")
    x = net.graph.input(tensor((3, 6, 6, depth), "int8", 1.0, 0))
    weights = np.full((16, 3, 3, depth), 127, np.int8)
    weights[1::2] = -127
    weights[2:4, 1] *= -1
    operands = [
        x,
        constant(weights, np.float32([1])),
        constant(np.zeros(16, "i4"), np.float32([1])),
    ]
    output = tensor((3, 4, 4, 16), "int8", 2.0**18, 0)
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    model = net.model(net.graph.operator("CONV_2D", operands, [output], **options))
    images = np.full((3, 6, 6, depth), 127, np.int8)
    images[1], images[2, ::2, ::2] = -128, -128

    def larger_is_quicker(isa, dot, weights, output, down, across):
        return -down.size * across.size

    with mock.patch.object(winograd, "_winograd_cycles", larger_is_quicker), emitted() as sizes:
        assert_native(model, images)
    assert (sizes[3, 4, 4, 16] == (4, 4)) == is_largest_tile


def test_filters_that_would_leave_int16_are_refused():
    largest = transform(4, 3, 1, True)
    weights = np.full((1, 3, 3, 1), 255, np.uint8)
    assert FilterBounds.of(weights, 128).allow(largest, largest)
    assert not FilterBounds.of(weights, 0).allow(largest, largest)


@pytest.mark.usefixtures("vector_width")
def test_the_cost_model_takes_deep_layers_and_leaves_shallow_ones():
    net = Network("float32")
    stem = net.conv(net.input(1, 32, 32, 3), 32, size=3, stride=2)
    with emitted() as sizes:
        assert_native(net.model(net.conv(net.conv(stem, 48, size=3), 64, size=(3, 1))))
    assert sizes == {(1, 16, 16, 48): (4, 4), (1, 16, 16, 64): (4, 1)}
