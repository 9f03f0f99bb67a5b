"""A depthwise layer and its neighbours run as one step, by bands of rows."""

import numpy as np
import pytest

import qrt
from qrt.compiler.passes import chaining
from tests.compiler.harness import assert_native, kinds_of_steps
from tests.compiler.networks import ACTIVATIONS, Network
from tests.kit import GraphBuilder, constant, model_of, random_inputs, tensor
from tests.kit.platforms import needs_jit

pytestmark = needs_jit


@pytest.fixture
def bands_of(monkeypatch):
    """Chain small images too, in bands of about this height."""

    def set_height(rows):
        monkeypatch.setattr(chaining, "_pays", lambda *_: True)
        monkeypatch.setattr(chaining, "_best_height", lambda heights, *_: heights[:rows][-1])

    return set_height


def block(net, x, expanded=20, **window):
    y = net.depthwise(net.conv(x, expanded, activation="RELU"), activation="RELU6", **window)
    return net.conv(y, net.shape(x)[-1])


def products_of(model):
    return [kind for kind in kinds_of_steps(model) if kind in ("Bands", "Matmul", "Depthwise")]


@pytest.mark.parametrize(
    ("type", "height", "rows", "window"),
    [
        ("int8", 8, 3, {}),  # whole bands, which go on from each other
        ("uint8", 9, 3, {}),  # The last band steps back.
        ("int8", 21, 9, {}),  # tall enough for the loop down a column
        ("float32", 7, 1, {"stride": 2}),  # with a border above
        ("int8", 8, 2, {"stride": 2}),  # with none
        ("float32", 9, 1, {"size": 5}),  # Several rows of a band are border.
        ("int16", 11, 2, {"dilation": 2}),
        ("int8", 10, 2, {"padding": "VALID"}),  # with no frame
        ("uint8", 11, 2, {"size": 2, "stride": 3}),  # Some rows are in no window.
    ],
)
def test_the_edges_of_bands(bands_of, type, height, rows, window):
    bands_of(rows)
    net = Network(type)
    model = net.model(block(net, net.input(2, height, 7, 8), **window))
    assert products_of(model) == ["Bands"]
    assert_native(model)


def test_a_chain_adds_a_residual_and_writes_into_the_next_frame(bands_of):
    bands_of(2)
    net = Network("int8")
    x = net.input(2, 7, 6, 8)
    y = net.elementwise("ADD", x, block(net, x))
    model = net.model(net.depthwise(y, stride=2), net.conv(y, 4, size=3))
    assert products_of(model) == ["Bands", "Depthwise", "Matmul"]
    assert_native(model)


@pytest.mark.parametrize("kept", [0, 1], ids=["expanded", "filtered"])
def test_a_tensor_that_others_need_ends_the_chain(bands_of, kept):
    bands_of(2)
    net = Network("float32")
    expanded = net.conv(net.input(1, 9, 5, 3), 12, size=3)
    filtered = net.depthwise(expanded)
    model = net.model(net.conv(filtered, 4), (expanded, filtered)[kept])
    assert products_of(model) == [["Matmul", "Bands"], ["Bands", "Matmul"]][kept]
    assert_native(model)


def random_chains(seed):
    net = Network(("uint8", "int8", "float32")[seed % 3], seed)
    tensors = [net.input(net.choose(1, 2), *net.rng.integers((20, 1, 1), (40, 9, 20)))]
    for is_depthwise in (False, True, *net.rng.integers(0, 2, 3)):
        x, how = tensors[-1], {"activation": net.choose(*ACTIVATIONS)}
        if is_depthwise:
            strided, dilated = {"stride": net.choose(2, (2, 1), (1, 2))}, {"dilation": 2}
            y = net.depthwise(x, net.choose(2, 3, 3, 5), **how, **net.choose({}, strided, dilated))
        else:
            y = net.conv(x, net.choose(3, 16, 24), size=net.choose(1, 1, 3), **how)
        other = net.choose(*(x for x in [*tensors, y, y] if net.shape(x) == net.shape(y)))
        tensors.append(y if other == y else net.elementwise("ADD", y, other))
    return net.model(*{tensors[-1], net.choose(tensors[-1], *tensors[3:])})


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", range(6))
def test_random_chains(bands_of, seed):
    bands_of(1 + seed % 3 * 4)
    assert_native(random_chains(seed), tolerance=1e-4)


def test_only_tensors_that_outgrow_the_cache_are_chained():
    net = Network("float32")
    large, small = (block(net, net.input(1, n, n, 8), 64, stride=2) for n in (96, 12))
    narrow = block(net, net.input(1, 4000, 1, 8), 64, stride=2)
    model = net.model(large, small, narrow)
    assert products_of(model) == ["Bands", *["Matmul", "Depthwise", "Matmul"] * 2]
    inputs = random_inputs(model)
    alone, shared = (qrt.Executor(model, threads=n).run(*inputs)[0] for n in (1, 3))
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("type", ["int8", "float32"])
def test_a_chain_in_a_loop(bands_of, type):
    bands_of(2)
    net, main, condition = Network(type), GraphBuilder(), GraphBuilder()
    image, count = net.fresh((2, 7, 8, 8)), tensor((), "int32")
    x, turn = net.graph.input(image), net.graph.input(count)
    y = net.graph.operator("ADD", [x, block(net, x)], image)
    body = net.graph.build(y, net.graph.operator("ADD", [turn, constant(np.int32(1))], count))
    _, turn = condition.input(image), condition.input(count)
    goes_on = condition.operator("LESS", [turn, constant(np.int32(3))], tensor((), "bool"))
    operands = [main.input(image), constant(np.int32(0))]
    callees = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    result, _ = main.operator("WHILE", operands, [image, count], **callees)
    model = model_of(main.build(result), condition.build(goes_on), body)
    assert products_of(model) == ["Bands"]
    assert_native(model, tolerance=1e-4)
