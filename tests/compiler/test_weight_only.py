"""Weights behind a DEQUANTIZE stay narrow, and give the results of float arithmetic."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.bundle.spaces import Space
from qrt.format import load
from qrt.graph.deferred import Deferred
from qrt.numerics import GENERATING
from qrt.planning import narrow_weights
from qrt.planning.support import unsupported_operators
from qrt.runtime.executor import plan_for
from tests.compiler.harness import assert_native, assert_native_on, kinds_of_steps
from tests.kit import GraphBuilder, assert_same, blockwise, constant, random_array, tensor
from tests.kit.firmware import Firmware
from tests.kit.oracle import assert_matches_peer
from tests.kit.platforms import needs_jit

LIMITS = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int2": (-2, 1),
}
RECIPES = [
    "float16",
    "int8 channel",
    "int8 tensor zero",
    "uint8 tensor zero",
    "int4 channel",
    "int4 channel zero",
    "int4 block",
    "uint4 block zero",
    "int2 channel zero",
    "int2 block",
]
IDS = tensor((3,), "int32")


@pytest.fixture(autouse=True)
def small_weights_stay_narrow_too(monkeypatch):
    monkeypatch.setattr(narrow_weights, "LEAST_IN_A_MODEL", 1)
    monkeypatch.setattr(narrow_weights, "LEAST_IN_A_TENSOR", 1)


def weights_of(recipe, shape, axis=0, block_size=32):
    """The stored tensor, and the floats that it stands for."""
    rng, (type, *words) = np.random.default_rng(shape), recipe.split()
    if type == "float16":
        halves = rng.normal(size=shape).astype(np.float16)
        return constant(halves), halves.astype(np.float32)
    (low, high), count = LIMITS[type], shape[axis] if "channel" in words else 1
    levels = rng.integers(low, high, shape, endpoint=True)
    if "block" in words:
        count = levels.size // block_size
    scales = np.float32(np.float16(rng.uniform(0.5, 1, count) / high))
    zero_points = rng.integers(low, high, count, endpoint=True) * ("zero" in words)
    if "block" in words:
        stored = blockwise(levels, scales, block_size, type)
        by_block = zero_points.reshape(stored.quantization.scales.shape)
        stored = replace(stored, quantization=replace(stored.quantization, zero_points=by_block))
        real = (levels.reshape(count, -1) - zero_points[:, None]) * scales[:, None]
    else:
        stored = constant(levels, scales, zero_points, axis, type=type)
        real = (np.moveaxis(levels, axis, -1) - zero_points) * scales
        real = np.moveaxis(real, -1, axis)
    return stored, np.float32(real.reshape(shape))


def dequantized(graph, stored):
    return graph.operator("DEQUANTIZE", [stored], tensor(stored.shape))


def dense(stored, *rows, bias=None, **options):
    """A FULLY_CONNECTED for each number of rows."""
    graph, (units, depth) = GraphBuilder(), stored.shape
    weights, bias = dequantized(graph, stored), None if bias is None else constant(bias)
    return graph.model(
        *(
            graph.operator(
                "FULLY_CONNECTED",
                [tensor((n, depth)), weights, bias],
                tensor((n, units)),
                **options,
            )
            for n in rows
        )
    )


def tied(stored):
    graph = GraphBuilder()
    table = dequantized(graph, stored)
    rows = graph.operator("EMBEDDING_LOOKUP", [IDS, table], tensor((3, stored.shape[1])))
    logits = graph.operator("FULLY_CONNECTED", [rows, table, None], tensor((3, stored.shape[0])))
    return graph.model(rows, logits)


@pytest.mark.parametrize("recipe", ["float16", "int8 channel", "int8 tensor zero"])
def test_against_a_peer(recipe):
    assert_matches_peer(dense(weights_of(recipe, (37, 64))[0], 5, bias=random_array((37,))))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_tied_embeddings_give_the_results_of_their_floats(recipe, jit):
    (stored, real), ids = weights_of(recipe, (37, 64)), np.int32([36, 0, 5])
    rows, logits = qrt.Executor(tied(stored), jit=jit).run(ids)
    np.testing.assert_array_equal(rows, real[ids])
    assert_same(logits, real[ids] @ real.T, 1e-5)


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("recipe", ["float16", "int4 channel zero", "uint4 block zero"])
def test_native(recipe):
    stored, _ = weights_of(recipe, (83, 96))
    model = dense(stored, 1, 5, 29, bias=random_array((83,)), fused_activation_function="RELU")
    assert_native(model)


@needs_jit
@pytest.mark.parametrize(
    ("recipe", "shape", "rows"),
    [
        ("int4 channel", (3, 7), 9),
        ("int2 channel zero", (17, 4), 4),
        ("int8 channel", (70, 4099), 30),
    ],
)
def test_odd_sizes_and_several_parts(recipe, shape, rows):
    assert_native(dense(weights_of(recipe, shape)[0], rows), tolerance=1e-4)


@pytest.mark.usefixtures("vector_width")
def test_every_float16():
    table = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(2, -1)
    graph = GraphBuilder()
    rows = graph.operator("GATHER", [dequantized(graph, constant(table)), IDS], tensor(()))
    (got,) = qrt.Executor(graph.model(rows)).run(np.int32([0, 1, 1]))
    with np.errstate(invalid="ignore"):  # Some NaNs signal.
        np.testing.assert_array_equal(got[:2], table.astype(np.float32))


@needs_jit
@pytest.mark.parametrize(
    ("recipe", "adj_y", "axis", "kind"),
    [
        ("int4 channel zero", False, 2, "WeightOnlyMatmul"),
        ("int8 channel", True, 1, "WeightOnlyMatmul"),
        ("float16", False, 2, "WeightOnlyMatmul"),
        ("int8 channel", False, 1, "Matmul"),  # Its scales run along the depth.
    ],
)
def test_batch_matmul(recipe, adj_y, axis, kind):
    stored, real = weights_of(recipe, (1, 19, 24) if adj_y else (1, 24, 19), axis)
    graph, x = GraphBuilder(), random_array((2, 24, 5))
    operands = [tensor(x.shape), dequantized(graph, stored)]
    model = graph.model(
        graph.operator("BATCH_MATMUL", operands, tensor(()), adj_x=True, adj_y=adj_y)
    )
    expected = x.swapaxes(1, 2) @ (real.swapaxes(1, 2) if adj_y else real)
    for jit in False, True:
        assert_same(qrt.Executor(model, jit=jit).run(x)[0], expected, 1e-5)
    assert kind in kinds_of_steps(model)


@needs_jit
def test_a_changing_number_of_tokens():
    graph = GraphBuilder()
    table = dequantized(graph, weights_of("int4 block", (21, 64))[0])
    ids = tensor((2, 3), "int32", signature=(2, -1))
    rows = graph.operator("GATHER", [table, ids], tensor((2, 3, 64)))
    logits = graph.operator("FULLY_CONNECTED", [rows, table, None], tensor(()), keep_num_dims=True)
    runs = [[np.arange(2 * n, dtype=np.int32).reshape(2, n) % 21] for n in (3, 4, 5, 1, 14, 7)]
    assert_native_on(graph.model(logits), runs)


def test_dequantized_weights_can_still_be_read():
    (stored, real), graph = weights_of("int4 channel zero", (5, 8)), GraphBuilder()
    weights = graph.operator("DEQUANTIZE", [stored], tensor(stored.shape, name="real"))
    model = graph.model(graph.operator("FULLY_CONNECTED", [tensor((1, 8)), weights], tensor(())))
    (got,) = qrt.Executor(model, outputs=["real"]).run(random_array((1, 8)))
    np.testing.assert_array_equal(got, real)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("recipe", ["int8 channel", "int4 channel zero", "int2 block"])
def test_generating_keeps_the_inputs_float(recipe, jit):
    (stored, real), x = weights_of(recipe, (37, 96)), random_array((5, 96))
    (got,) = qrt.Executor(dense(stored, 5), jit=jit, numerics=GENERATING.name).run(x)
    assert_same(got, x @ real.T, 1e-5)


def test_float16_weights_are_supported_where_float16_activations_are_widened():
    model = load(dense(weights_of("float16", (4, 8))[0], 1))
    assert unsupported_operators(model, widened=True) == []


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize("recipe", ["int4 channel zero", "uint4 block zero", "int2 block"])
def test_a_product_widens_each_weight_as_dequantize_does(recipe):
    stored, real = weights_of(recipe, (19, 64))
    (got,) = qrt.Executor(dense(stored, 64)).run(np.eye(64, dtype=np.float32))
    np.testing.assert_array_equal(got, real.T)


@needs_jit
@pytest.mark.parametrize("recipe", ["float16", "int4 channel zero", "int4 block"])
def test_prefill_and_decode_give_the_same_bits(recipe):
    model, x = dense(weights_of(recipe, (70, 128))[0], 1, 32), random_array((32, 128))
    one, many = qrt.Executor(model, numerics=GENERATING.name).run(x[11:12], x)
    np.testing.assert_array_equal(one[0], many[11])


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("recipe", "numerics"),
    [("float16", "default"), ("int4 block", "default"), ("int2 channel zero", GENERATING.name)],
)
def test_weights_are_never_widened(recipe, numerics, jit, monkeypatch):
    stored, _ = weights_of(recipe, (8192, 1024))
    model, ids = tied(stored), np.int32([0, 1, 2])
    qrt.Executor(tied(weights_of(recipe, (8, 64))[0]), jit=jit).run(ids)  # for its imports
    monkeypatch.delattr(Deferred, "values")
    tracemalloc.start()
    try:
        executor = qrt.Executor(model, jit=jit, numerics=numerics)
        executor.run(ids)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(model) + (8 << 20)
    regions = plan_for(executor, [ids])[0].manifest.regions
    assert sum(x.nbytes for x in regions if x.space is Space.CONSTANT) < 1.1 * len(model)


@pytest.mark.parametrize(
    ("target", "recipe", "rows"),
    [
        ("cortex-m4", "float16", 1),
        ("cortex-m4", "int4 block", 20),
        ("cortex-m55", "float16", 1),
        ("cortex-m0plus", "int8 channel", 1),
    ],
)
def test_small_weights_stay_narrow_in_flash(target, recipe, rows, monkeypatch):
    monkeypatch.undo()
    (stored, real), x = weights_of(recipe, (70, 128)), random_array((rows, 128))
    firmware = Firmware(dense(stored, rows), target)
    assert len(firmware.code.content) < 0.7 * real.nbytes
    assert_same(firmware.run([x])[0].outputs[0], x @ real.T, 1e-5)


def test_a_float_model_imports_none_of_this(tmp_path, monkeypatch):
    monkeypatch.setenv("QRT_CACHE_DIR", str(tmp_path / "cache"))
    graph, file = GraphBuilder(), tmp_path / "model.tflite"
    operands = [tensor((1, 2)), constant(random_array((3, 2))), None]
    file.write_bytes(graph.model(graph.operator("FULLY_CONNECTED", operands, tensor((1, 3)))))
    program = "import sys, qrt; qrt.Executor(sys.argv[1]).run([[1.0, 2.0]]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, file], text=True).split()
    assert "qrt.planning.configure" in modules
    assert [name for name in modules if "narrow" in name or "hybrid_" in name] == []
