"""Matrix products on microcontrollers, run under qemu and held to the NumPy kernels."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

from qrt.bundle.target import EXPORTED, Target
from qrt.compiler import libllvm, llvm
from qrt.deploy.export import Choices, export
from tests.compiler.networks import Network
from tests.kit import GraphBuilder, constant, one_operator, tensor
from tests.kit.firmware import assert_exports

on_each_core = pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "cortex-m55"])


def exported(model, core):
    pytest.importorskip("llvmlite")
    return export(model, Target.named(core, EXPORTED), "net", Choices()).code


def pointwise(graph, x, weights, scales, bias, activation="NONE"):
    """A 1x1 convolution between tensors of scale 1, so that `scales` are its factors."""
    source, scales = graph.tensors[x], np.broadcast_to(np.float32(scales), len(weights))
    is_int16 = source.type == "int16"
    operands = [
        constant(np.int8(weights)[:, None, None, :], scales),
        constant(np.broadcast_to(bias, len(weights)).astype("i8" if is_int16 else "i4"), scales),
    ]
    output = tensor((*source.shape[:-1], len(weights)), source.type, 1.0, 0 if is_int16 else -3)
    options = {"stride_h": 1, "stride_w": 1, "fused_activation_function": activation}
    return graph.operator("CONV_2D", [x, *operands], [output], padding="VALID", **options)


@on_each_core
def test_every_remainder_of_rows_depth_and_channels(core):
    net = Network("int8")
    sizes = [(1, 1, 1), (2, 7, 3), (3, 12, 2), (4, 16, 5), (5, 21, 6), (7, 43, 7), (1, 600, 5)]
    outputs = [net.dense(net.input(rows, depth), units) for rows, depth, units in sizes]
    assert_exports(net.model(*outputs), core)


@on_each_core
@pytest.mark.parametrize("type", ["int8", "uint8", "int16"])
def test_padding_is_supplied_on_every_side(type, core):
    net = Network(type)
    padded = net.pad(net.input(1, 3, 2, 5), (0, 0), (4, 0), (1, 3), (0, 0))
    outputs = [
        net.conv(net.conv(net.input(2, 7, 5, 3), 6, 3, stride=2), 3, (1, 5), activation="RELU"),
        net.conv(net.input(1, 4, 6, 1), 4, (5, 3), dilation=(3, 2)),
        net.conv(padded, 2, 2, padding="VALID"),  # Some patches are all padding.
    ]
    assert_exports(net.model(*outputs), core)


@on_each_core
def test_groups_batches_of_matrices_and_residual_sums(core):
    net = Network("int8")
    x = net.input(1, 5, 4, 6)
    outputs = [
        net.elementwise("ADD", x, net.conv(x, 6, 3, groups=2)),
        net.matmul(net.input(2, 3, 9), net.constant(2, 9, 5)),
        net.matmul(net.input(2, 3, 9), net.input(2, 9, 5)),
        net.matmul(net.input(2, 7, 5), net.input(2, 5, 17)),  # rows shorter than a register
    ]
    assert_exports(net.model(*outputs), core)


@on_each_core
@pytest.mark.parametrize("type", ["float32", "hybrid"])
def test_products_in_floats(type, core):
    net = Network(type)
    images = net.conv(net.input(1, 4, 5, 3), 5, 3, activation="RELU")
    assert_exports(net.model(images, net.dense(net.input(2, 9), 3)), core)


def test_pruned_floats_stay_sparse_on_a_core_without_vectors():
    rng = np.random.default_rng(0)
    weights = np.float32(rng.standard_normal((128, 128)) * (rng.random((128, 128)) < 0.05))
    model = one_operator(
        "FULLY_CONNECTED", [tensor((1, 128)), constant(weights)], [tensor((1, 128))]
    )
    assert assert_exports(model, "cortex-m4").code.constant_bytes < weights.nbytes / 4


@pytest.mark.parametrize("units", [10, 37])
def test_float_channels_that_fill_no_register_repeat_few_weights(units):
    net = Network("float32")
    code = assert_exports(net.model(net.dense(net.input(1, 256), units)), "cortex-m55").code
    assert code.constant_bytes < 1.25 * units * 256 * 4


@on_each_core
@pytest.mark.parametrize("type", ["int8", "int16"])
def test_ties_round_as_the_reference_does_under_every_kind_of_factor(type, core):
    graph = GraphBuilder()
    x = graph.input(tensor((1, 1, 256, 1), type, 1.0, 0))
    below_a_half, any_size = [2**-2, 3 / 32, 2**-31, 1e-12], [2**-3, 0.5, 0.75, 1.5]
    outputs = [
        pointwise(graph, x, [[1], [-1], [3], [5]], below_a_half, 2),
        pointwise(graph, x, [[1], [-1], [3], [5]], below_a_half, 2, "RELU"),
        pointwise(graph, x, [[1], [-1], [1], [1]], any_size, 2),
        pointwise(graph, x, [[99], [-99]], 2**-25, [2**31 - 1, -(2**31)]),
    ]
    ramp = np.arange(-128, 128, dtype=type).reshape(1, 1, 256, 1)
    assert_exports(graph.model(*outputs), core, ramp)


@on_each_core
@pytest.mark.parametrize(("type", "scale"), [("int8", 2**-17), ("int16", 2**-18)])
def test_the_largest_sums_are_exact(type, scale, core):
    """They pass 24 bits from bytes, and 32 bits from int16."""
    graph, limits, depth = GraphBuilder(), np.iinfo(type), 600
    inputs = [graph.input(tensor((1, 1, pixels, depth), type, 1.0, 0)) for pixels in (1, 2, 3)]
    largest = np.repeat([[127], [-127]], depth, axis=1)
    lowest = np.pad([[-1] * 200, [-128] * 200], [(0, 0), (0, depth - 200)])
    outputs = [pointwise(graph, x, w, scale, 0) for x in inputs for w in (largest, lowest)]
    runs = [
        [np.full(graph.tensors[x].shape, value, type) for x in inputs]
        for value in (limits.min, limits.max)
    ]
    assert_exports(graph.model(*outputs), core, runs=runs)


@pytest.mark.parametrize("pixels", [1, 2, 3])
def test_sums_on_either_side_of_24_bits(pixels):
    graph = GraphBuilder()
    x = graph.input(tensor((1, 1, pixels, 1), "int8", 1.0, -128))
    biases = [sign * (end - 255 * 127) for end in (2**23 - 1, 2**23 + 1) for sign in (1, -1)]
    outputs = [pointwise(graph, x, [[127 * np.sign(b)]] * 2, 2**-17, b) for b in biases]
    assert_exports(graph.model(*outputs), "cortex-m4", np.full((1, 1, pixels, 1), 127, np.int8))


@on_each_core
def test_a_long_layer_with_an_odd_count_of_channels_repeats_no_weights(core):
    graph, weights = GraphBuilder(), np.random.default_rng(0).integers(-9, 10, (3, 2000))
    x = graph.input(tensor((1, 1, 1, 2000), "int8", 1.0, 0))
    code = assert_exports(graph.model(pointwise(graph, x, weights, 0.002, 0)), core).code
    assert code.constant_bytes < 1.05 * weights.size


def test_rounding_in_float64_for_litert_numerics():
    net = Network("int8")
    assert_exports(net.model(net.dense(net.input(3, 20), 6)), "cortex-m4", numerics="litert")


def chain_of_convolutions(widths):
    """Its model, with its counts of weights and of channels."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    x = graph.input(tensor((1, 6, 6, widths[0]), "int8", 1.0, -3))
    for depth, channels in itertools.pairwise(widths):
        weights = rng.integers(-127, 128, (channels, depth))
        x = pointwise(graph, x, weights, rng.uniform(1e-3, 2e-3, channels), 7)
    return graph.model(x), int(np.dot(widths[:-1], widths[1:])), sum(widths[1:])


@on_each_core
def test_like_layers_share_code_and_add_little_to_their_weights(core):
    (few, *before), (many, *after) = map(chain_of_convolutions, ([32, 48], [32, 48, 96, 64, 80]))
    small, large = exported(few, core), exported(many, core)
    weights, channels = np.subtract(after, before)
    assert large.constant_bytes - small.constant_bytes <= weights + 11 * channels
    assert len(set(re.findall(rb"Matmul\.\d+", large.content))) == 1


@on_each_core
def test_layers_of_any_odd_sizes_share_one_kernel(core):
    model, *_ = chain_of_convolutions([4, 7, 11, 19, 33, 27, 9, 45, 13])
    assert len(set(re.findall(rb"Matmul\.\d+", assert_exports(model, core).code.content))) == 1


@on_each_core
def test_padding_takes_no_copy_of_the_images(core):
    net = Network("int8")
    model = net.model(net.conv(net.input(1, 40, 40, 3), 2, 5, stride=4))
    assert exported(model, core).arena_bytes < 1.2 * 40 * 40 * 3


def test_a_small_map_with_long_patches_takes_scratch_for_only_two():
    net = Network("int8")
    code = assert_exports(net.model(net.conv(net.input(1, 5, 5, 64), 64, 3)), "cortex-m4").code
    assert code.arena_bytes <= 2 * 5 * 5 * 64 + 2 * 9 * 64 * np.dtype(np.int16).itemsize


@pytest.mark.parametrize(
    ("core", "rows", "dot", "most_per_dot"),
    [
        ("cortex-m4", 30, "smlad", 1.95),
        ("cortex-m4", 4, "smlad", 2.2),
        ("cortex-m4", 1, "smlad", 2.6),
        ("cortex-m55", 30, "vmlav", 2.5),
    ],
)
def test_the_inner_loop_is_short_and_spills_nothing(core, rows, dot, most_per_dot):
    net, target = Network("int8"), Target.named(core, EXPORTED)
    with mock.patch.object(libllvm, "generate", wraps=libllvm.generate) as generate:
        exported(net.model(net.dense(net.input(rows, 64), 32)), core)
    assembly = llvm.assembly(generate.call_args.args[0], target.architecture, target.features)
    blocks = re.split(r"^\.LBB\w+:|(?<=\n)\t(?:bne|le)\b.*", assembly, flags=re.MULTILINE)
    loop = max(blocks, key=lambda block: block.count(dot))
    assert len(re.findall(r"^\t[a-z]", loop, re.MULTILINE)) <= most_per_dot * loop.count(dot)
    assert "[sp" not in loop
