"""Dynamic-range products with constant weights, which stay as narrow as the file has them."""

import re

import numpy as np
import pytest

import qrt
from qrt.bundle.spaces import Space
from qrt.graph.deferred import Deferred
from qrt.numerics import GENERATING
from qrt.runtime.executor import plan_for
from tests.compiler.harness import assert_native, assert_native_on, kinds_of_steps
from tests.compiler.test_targets import inner_loop
from tests.kit import GraphBuilder, blockwise, constant, one_operator, random_array, tensor
from tests.kit.platforms import needs_jit

LIMITS = {"int8": (-128, 127), "int4": (-8, 7), "int2": (-2, 1)}


def weights_of(type, units, depth, block_size=0):
    """The first two units have only the lowest and only the highest weight."""
    rng, (low, high) = np.random.default_rng(depth), LIMITS[type]
    values = rng.integers(low, high, (units, depth), np.int8, endpoint=True)
    values[:2] = np.array([[low], [high]])[:units]
    if block_size:
        scales = rng.uniform(0.5, 1, (units, depth // block_size)) / high
        return blockwise(values, scales, block_size, type)
    return constant(values, rng.uniform(0.5, 1, units) / high, type=type)


def products(cases, **options):
    """A FULLY_CONNECTED for each (rows, units, depth, type, block size), and its input."""
    graph, outputs, inputs = GraphBuilder(), [], []
    for number, (rows, units, depth, type, block_size) in enumerate(cases):
        bias = constant(random_array((units,))) if number % 2 else None
        operands = [tensor((rows, depth)), weights_of(type, units, depth, block_size), bias]
        outputs.append(graph.operator("FULLY_CONNECTED", operands, [tensor(())], **options))
        inputs.append(random_array((rows, depth), seed=number))
        inputs[-1][1:3] = np.array([[-1], [1]])[: rows - 1]  # the largest sums that there are
    return graph.model(*outputs), *inputs


def test_scales_for_each_channel(isa):
    cases = [(1, 17, 70, "int8", 0), (13, 53, 33, "int8", 0), (3, 5, 101, "int4", 0)]
    assert_native(*products(cases, fused_activation_function="RELU"))


def test_zero_points(isa):
    cases = [(5, 35, 96, "int8", 0), (7, 16, 65, "int4", 0), (1, 1, 1, "int2", 0)]
    assert_native(*products(cases, asymmetric_quantize_inputs=True))


def test_a_few_rows_and_a_last_panel_that_is_not_full(isa):
    """Arm takes several panels for so few rows, and smmla takes the rows in pairs."""
    cases = [(1, 23, 33, "int8", 0), (2, 18, 8, "int4", 0), (3, 35, 47, "int8", 0)]
    assert_native(*products(cases, asymmetric_quantize_inputs=True))


def test_the_largest_sums_that_need_no_conversion_and_the_next(isa):
    """With sdot, sums below 2^22 are kept in a float's bits."""
    cases = [(3, 4, depth, "int8", 0) for depth in (128, 160)]
    cases += [(3, 4, depth, "int4", 0) for depth in (2048, 2080)]
    assert_native(*products(cases, asymmetric_quantize_inputs=True))


@pytest.mark.parametrize("lowest_at", [[], [5], [4, 5], [5, 7]], ids=str)
def test_two_products_of_the_lowest_bytes_do_not_overflow(isa, lowest_at):
    """Without sdot, Arm adds two products in 16 bits, which cannot hold 2 * -128 * -128."""
    values = np.full((5, 16), -127, np.int8)
    values[3, lowest_at] = -128
    operands = [tensor((2, 16)), constant(values, 0.01), None]
    model = one_operator("FULLY_CONNECTED", operands, [tensor(())], asymmetric_quantize_inputs=True)
    assert_native(model, np.full((2, 16), -1, np.float32))


@pytest.mark.parametrize("numerics", ["tflite", "default"])
def test_inputs_round_with_ties_away_from_zero(isa, numerics):
    """The row's ends make its scale 1, and its zero point -28."""
    halves = np.float32([0.5, 1.5, 2.5, np.nextafter(np.float32(0.5), np.float32(0)), 30.5, 99.5])
    x = np.float32([[-100, 155, *halves, *-halves, 0, 1]])
    operands = [tensor(x.shape), constant(np.eye(16, dtype=np.int8), 1.0), None]
    model = one_operator("FULLY_CONNECTED", operands, [tensor(())], asymmetric_quantize_inputs=True)
    assert_native(model, x, tolerance=0, numerics=numerics)


@pytest.mark.parametrize(
    ("processor", "rows", "dot", "most_per_dot"),
    [
        ("cortex-a72", 100, "sadalp", 4.1),  # with its smull and its smlal2
        ("cortex-a76", 100, "sdot", 1.4),
        ("cortex-a76", 1, "sdot", 2.6),
        ("neoverse-v1", 100, "smmla", 1.9),
    ],
)
def test_arm_tiles_neither_spill_nor_load_inputs_apart(
    processor, rows, dot, most_per_dot, monkeypatch
):
    loop = inner_loop(processor, "hybrid", rows, 48, dot, monkeypatch)
    assert "[sp" not in loop and "ld1r" not in loop
    assert 16 <= len(re.findall(r"^\t\w", loop, re.MULTILINE)) <= most_per_dot * loop.count(dot)


@pytest.mark.parametrize("numerics", ["tflite", "default", GENERATING.name])
def test_blocks(isa, numerics):
    cases = [(1, 19, 96, "int4", 32), (13, 37, 256, "int4", 128), (3, 9, 48, "int8", 24)]
    assert_native(*products(cases), numerics=numerics)


def test_blocks_of_the_input_alone(isa):
    cases = [(1, 20, 128, "int8", 0), (9, 33, 96, "int8", 0), (4, 7, 128, "int4", 0)]
    assert_native(*products(cases), numerics=GENERATING.name)


@needs_jit
def test_rows_in_several_bands():
    assert_native(*products([(210, 20, 2048, "int4", 32)]))


@needs_jit
def test_a_changing_number_of_rows():
    x = tensor((2, 3, 64), signature=(2, -1, 64))
    operands = [x, weights_of("int4", 21, 64, 32), None]
    model = one_operator("FULLY_CONNECTED", operands, [tensor(())], keep_num_dims=True)
    assert_native_on(model, [[random_array((2, n, 64), seed=n)] for n in (3, 4, 5, 1, 14, 7)])


@needs_jit
def test_products_of_one_input_quantize_it_once():
    def steps(count):
        graph = GraphBuilder()
        x = graph.input(tensor((2, 64)))
        weights = [weights_of("int4", 8 + n, 64, 32) for n in range(count)]
        outputs = [graph.operator("FULLY_CONNECTED", [x, w, None], [tensor(())]) for w in weights]
        return kinds_of_steps(graph.model(*outputs))

    assert steps(3) == [*steps(1), "HybridMatmul", "HybridMatmul"]


@pytest.mark.parametrize("jit", [False, True])
def test_with_input_blocks_an_outlier_spoils_only_its_block(jit):
    weights, x = weights_of("int8", 32, 1024), random_array((4, 1024))
    x[:, 5] = 50
    model = one_operator("FULLY_CONNECTED", [tensor(x.shape), weights, None], [tensor(())])
    exact = x @ (weights.data * weights.quantization.scales[:, None].astype(np.float64)).T
    by_rows, by_blocks = (
        np.std(qrt.Executor(model, jit=jit, numerics=name).run(x)[0] - exact)
        for name in ("tflite", GENERATING.name)
    )
    assert by_blocks < by_rows / 3


def lookup(table):
    return one_operator("EMBEDDING_LOOKUP", [tensor((3,), "int32"), table], [tensor(())])


@needs_jit
@pytest.mark.parametrize("type", LIMITS)
@pytest.mark.parametrize(("depth", "block_size"), [(64, 32), (12, 0), (7, 0), (6, 3)])
def test_embeddings(type, depth, block_size):
    assert_native(lookup(weights_of(type, 9, depth, block_size)), np.int32([8, 0, 1]))


@needs_jit
def test_a_warm_start_unpacks_no_weights(monkeypatch):
    table, ids = weights_of("int4", 1024, 64, 32), np.int32([3, 1023, 0])
    graph = GraphBuilder()
    rows = graph.operator("EMBEDDING_LOOKUP", [tensor((3,), "int32"), table], tensor((3, 64)))
    model = graph.model(graph.operator("FULLY_CONNECTED", [rows, table], tensor((3, 1024))))
    expected = qrt.Executor(model).run(ids)[0]

    monkeypatch.delattr(Deferred, "values")
    executor = qrt.Executor(model)
    np.testing.assert_array_equal(executor.run(ids)[0], expected)
    regions = plan_for(executor, [ids])[0].manifest.regions
    assert sum(x.nbytes for x in regions if x.space is Space.CONSTANT) < table.size
