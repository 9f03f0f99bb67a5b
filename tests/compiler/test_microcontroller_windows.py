"""Depthwise convolutions, pools, reductions and softmax, as microcontrollers run them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.networks import Network
from tests.kit import constant, one_operator, random_array, tensor
from tests.kit.builder import variable
from tests.kit.firmware import Firmware, assert_exports
from tests.kit.recurrent import Weights

CORES = ["cortex-m4", "cortex-m55", "cortex-m0plus"]
every_core = pytest.mark.parametrize("core", CORES)
each_other_type = pytest.mark.parametrize(
    ("core", "type"),
    [
        *((core, type) for core in CORES[:2] for type in ("uint8", "int16", "float32")),
        ("cortex-m0plus", "int16"),
        ("rv32imc", "uint8"),
    ],
)


def depthwise_layers(type, cases):
    net = Network(type)
    return net.model(*(net.depthwise(net.input(*shape), **how) for shape, how in cases))


@every_core
def test_depthwise_at_the_edges_of_tiles_blocks_and_bands(core):
    cases = [
        ((1, 1, 1, 3), {}),
        ((2, 3, 7, 9), {"activation": "RELU6"}),
        ((1, 13, 2, 8), {"stride": 2}),  # which runs transposed
        ((1, 47, 45, 2), {}),  # in several bands, of which the last is short
        ((1, 44, 41, 3), {"stride": 2, "padding": "VALID"}),
    ]
    assert_exports(depthwise_layers("int8", cases), core)


@every_core
def test_depthwise_windows(core):
    cases = [
        ((1, 6, 8, 5), {"size": 5}),
        ((1, 30, 1, 4), {"size": (9, 1)}),
        ((1, 4, 9, 2), {"size": (2, 1), "multiplier": 3}),
        ((1, 7, 9, 2), {"size": (2, 4), "dilation": (3, 2)}),
        ((1, 8, 11, 3), {"size": 2, "stride": (4, 3)}),
    ]
    assert_exports(depthwise_layers("int8", cases), core)


@every_core
def test_depthwise_with_few_results_reads_its_source_where_it_is(core):
    cases = [
        ((2, 5, 1, 10), {"size": (5, 1), "padding": "VALID"}),
        ((1, 5, 11, 3), {"stride": 2, "padding": "VALID"}),
        ((1, 25, 6, 2), {"size": (25, 6), "padding": "VALID"}),
    ]
    assert_exports(depthwise_layers("int8", cases), core)


def test_depthwise_reads_a_broadcast_source_where_it_is():
    net, shape = Network("int8"), (1, 5, 4, 3)
    x = net.moved("BROADCAST_TO", [net.input(1, 5, 1, 3), constant(list(shape))], shape)
    assert_exports(net.model(net.depthwise(x, padding="VALID")), "cortex-m4")


@every_core
@pytest.mark.parametrize(
    ("shape", "how"),
    [((1, 1, 4000, 1), {"size": (1, 4)}), ((2, 1997, 1, 2), {"size": (5, 1), "stride": 2})],
)
def test_a_long_line_of_few_channels_is_cut_into_pieces(core, shape, how):
    exported = assert_exports(depthwise_layers("int8", [(shape, how)]), core)
    assert exported.code.arena_bytes < 1.5 * np.prod(shape)


@pytest.mark.parametrize(("core", "type"), [*zip(CORES, ("int8", "int16", "uint8"))])
def test_windows_over_images_whose_size_a_run_settles(core, type):
    net, shape = Network(type), (1, 9, 11, 5)
    x, ends = net.input(*shape), net.graph.input(tensor((4,), "int32"))
    bounds = constant([0] * 4), ends, constant([1] * 4)
    x = net.moved("STRIDED_SLICE", [x, *bounds], shape, end_mask=0b1001)
    model = net.model(net.pool("MAX_POOL_2D", net.depthwise(x, stride=2), 2))
    runs = [[random_array(shape, type), np.int32([1, *size, 5])] for size in ((9, 11), (4, 1))]
    assert_exports(model, core, runs=runs)


@each_other_type
def test_depthwise_of_other_types(core, type):
    net = Network(type)
    x = net.depthwise(net.input(1, 5, 7, 9), activation="RELU")
    assert_exports(net.model(net.depthwise(x, size=(1, 2), stride=2)), core)


@every_core
def test_depthwise_is_exact_for_the_extremes(core):
    net = Network("int8")
    y = net.depthwise(net.input(1, 4, 4, 8))
    at = net.graph.operators[-1].inputs[1]
    weights = net.graph.tensors[at]
    net.graph.tensors[at] = replace(weights, data=np.full_like(weights.data, -128))
    runs = [[np.full((1, 4, 4, 8), value, np.int8)] for value in (-128, 127)]
    assert_exports(net.model(y), core, runs=runs)


@every_core
def test_depthwise_between_a_pad_and_fused_operators(core):
    net = Network("int8")
    x, other = net.input(1, 6, 5, 6), net.input(1, 8, 5, 6)
    y = net.depthwise(net.pad(x, (0, 0), (4, 0), (0, 2), (0, 0)), padding="VALID")
    y = net.elementwise("ADD", net.elementwise("HARD_SWISH", y), other)
    assert_exports(net.model(net.concatenate(3, y, y)), core)


@every_core
@pytest.mark.parametrize("name", ["depthwise", "pool"])
def test_an_epilogue_may_change_the_type(core, name):
    net = Network("int8")

    def layer():
        x = net.input(1, 3, 4, 19)
        return net.depthwise(x) if name == "depthwise" else net.pool("MAX_POOL_2D", x, 2)

    shape = (1, 3, 4, 19)
    real = net.graph.operator("DEQUANTIZE", [layer()], [tensor(shape)])
    is_above = net.graph.operator("GREATER", [layer(), net.constant()], [tensor(shape, "bool")])
    assert_exports(net.model(real, is_above), core)


@every_core
def test_like_depthwise_layers_share_their_code_and_their_memory(core):
    def code_of(*channels):
        net = Network("int8")
        net.choose = lambda lowest, *others: lowest  # as every zero point
        inputs = [net.input(1, side, side, count) for side, count in zip((48, 24, 12), channels)]
        return Firmware(net.model(*map(net.depthwise, inputs)), core).code

    one, three = code_of(20), code_of(20, 7, 33)
    assert three.code_bytes < one.code_bytes + 200
    assert one.arena_bytes < 1.2 * 48 * 48 * 20


def pools(type, cases):
    net = Network(type)
    names = "MAX_POOL_2D", "AVERAGE_POOL_2D"
    return net.model(
        *(net.pool(x, net.input(*shape), *how) for x in names for shape, *how in cases)
    )


@every_core
def test_pools(core):
    cases = [
        ((2, 7, 9, 5), 3, 2, "SAME"),
        ((1, 4, 6, 19), 2, 2, "VALID"),
        ((1, 5, 3, 3), 2, 1, "SAME"),
        ((1, 90, 1, 1), (40, 1), 20, "VALID"),
        ((1, 7, 7, 6), 7, 1, "VALID"),
    ]
    assert_exports(pools("int8", cases), core)


@each_other_type
def test_pools_of_other_types(core, type):
    assert_exports(pools(type, [((1, 5, 4, 17), (3, 2), 2, "SAME"), ((1, 2, 3, 5), 4, 4)]), core)


@every_core
def test_reductions(core):
    net = Network("int8")
    cases = [("MEAN", (2, 9, 8, 3), (1, 2)), ("SUM", (5, 13), (1,)), ("REDUCE_MAX", (6, 7), (0,))]
    outputs = [net.reduce(name, net.input(*shape), *axes) for name, shape, axes in cases]
    assert_exports(net.model(*outputs), core)


@every_core
@pytest.mark.parametrize(("state", "units", "length"), [("int16", 6, 16), ("int8", 3, 8)])
def test_sums_of_products_along_rows(core, state, units, length):
    """As in the time filter of SVDF."""
    make, memory = Weights(), variable((2, units * length), state, 8 / np.iinfo(state).max)
    time = make((units, length), state)
    bias = make(units, "int32", time.quantization.scale * memory.quantization.scale)
    inputs = [tensor((2, 9), "int8", 0.01, 7), make((units, 9), "int8"), time, bias, memory]
    output = tensor((), "int8", 0.03, -9)
    model = one_operator("SVDF", inputs, [output], rank=1, fused_activation_function="RELU")
    rng = np.random.default_rng(0)
    assert_exports(model, core, runs=[[random_array((2, 9), "int8", rng)] for _ in range(length)])


@every_core
@pytest.mark.parametrize("type", ["uint8", "int8"])
def test_softmax(core, type):
    """A large beta cuts the table short, and the total of the longest row passes 32 bits."""
    net = Network(type)
    cases = [((3, 1), 1.0), ((40, 12), 9.0), ((1, 9000), 1e-3)]
    outputs = [net.softmax(net.input(*shape), beta=beta) for shape, beta in cases]
    assert_exports(net.model(*outputs), core, numerics="tflite")


@every_core
def test_int16_softmax(core):
    net = Network("int16")
    x = net.input(9, 7)
    y = net.graph.operator("SOFTMAX", [x], [tensor((9, 7), "int16", 2**-15)], beta=2.0)
    assert_exports(net.model(y), core)
