"""Exports for microcontrollers, whose results lie over their dead sources."""

from dataclasses import replace

import numpy as np
import pytest

from qrt.compiler.ir.expression import apply
from qrt.compiler.kernels.elementwise import Map
from qrt.compiler.memory.tight_arena import TightArena
from qrt.compiler.memory.views import View
from qrt.compiler.targets import INSTRUCTION_SETS
from tests.compiler.networks import Network
from tests.compiler.test_random_programs import KINDS, WIDTH, RandomProgram
from tests.kit import constant, model_of, random_array, tensor
from tests.kit.firmware import assert_exports
from tests.runtime.models import counted_loop

TARGETS = ["cortex-m4", "cortex-m55"]
ROOM = 400  # for slack, scratch and the distance between a result and its source


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_lies_over_one_of_its_operands(target):
    net = Network("int8")
    model = net.model(net.elementwise("ADD", net.input(1, 4001), net.input(1, 4001)))
    assert assert_exports(model, target).code.arena_bytes < 2 * 4001 + ROOM


@pytest.mark.parametrize("target", TARGETS)
def test_a_source_that_is_read_again_stays_whole(target):
    net = Network("int8")
    x, y = net.input(1, 30, 50), net.input(1, 30, 50)
    total = net.elementwise("ADD", x, y)
    backwards = net.slice(x, slice(None), slice(None, None, -1), slice(None))
    assert_exports(net.model(total, net.elementwise("MUL", backwards, y)), target)


def test_a_chain_that_drifts_down_is_moved_up_again():
    """Each layer takes its rows in reverse within blocks, so it starts a block below its source."""
    net, whole = Network("int8"), slice(None)
    x = net.input(4, 50, 40)
    for _ in range(8):
        x = net.elementwise("ADD", x, net.slice(x, whole, slice(None, None, -1), whole))
    assert assert_exports(net.model(x), "cortex-m4").code.arena_bytes < 1.6 * 8000


def test_results_are_moved_up_inside_a_loop():
    like = tensor((4, 50, 10))

    def step(body, x):
        for name in ("SUB", "MAXIMUM") * 4:
            x = body.operator(
                name, [x, body.operator("REVERSE_V2", [x, constant([1])], like)], like
            )
        return x

    runs = [[np.array(turns, np.int32), random_array(like.shape)] for turns in (2, 0)]
    code = assert_exports(counted_loop(step, shape=like.shape), "cortex-m55", runs=runs).code
    assert code.arena_bytes < 2.5 * 8000


@pytest.mark.parametrize("target", ["cortex-m4", "wasm32"])
def test_a_long_chain_takes_the_memory_of_one_layer(target):
    net = Network("int8")
    x = net.input(1, 8)
    for _ in range(130):
        x = net.dense(x, 8)
    assert assert_exports(net.model(x), target).code.arena_bytes < 2 * ROOM


def test_a_window_over_reversed_rows_reaches_below_its_first_cell():
    net, whole = Network("int8"), slice(None)
    x = net.slice(net.input(1, 20, 20, 8), whole, slice(None, None, -1), whole, whole)
    assert_exports(net.model(net.pool("MAX_POOL_2D", x, 5, padding="VALID")), "cortex-m4")


def test_padding_lies_over_its_source():
    net = Network("int8")
    model = net.model(net.pad(net.input(1, 40, 40, 4), (0, 0), (1, 2), (3, 0), (0, 0)))
    assert assert_exports(model, "cortex-m55").code.arena_bytes < 43 * 43 * 4 + ROOM


def test_a_concatenation_is_not_begun_while_larger_tensors_are_live():
    net = Network("int8")
    skip = net.conv(net.input(1, 16, 16, 4), 8)
    late = net.conv(net.conv(net.conv(skip, 64), 64), 24)
    late = net.graph.operator(
        "QUANTIZE", [late], [replace(net.graph.tensors[skip], shape=(1, 16, 16, 24), name="")]
    )
    code = assert_exports(net.model(net.concatenate(3, skip, late)), "cortex-m4").code
    assert code.arena_bytes < 16 * 16 * (8 + 64 + 8)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("type", ["int8", "float32"])
def test_residual_blocks(target, type):
    net = Network(type)
    x = net.conv(net.input(2, 9, 11, 3), 6, 3)
    for size in 3, (1, 5):
        x = net.elementwise("ADD", x, net.conv(net.conv(x, 13, size), 6, 3, dilation=2))
    assert_exports(net.model(net.conv(x, 5, 3, stride=2)), target, tolerance=1e-4)


@pytest.mark.parametrize(("size", "most_bytes"), [((40, 60), 40 * 60 * 5), ((30, 7), 3000)])
def test_upsampling(size, most_bytes):
    net = Network("int8")
    model = net.model(net.resize("RESIZE_NEAREST_NEIGHBOR", net.input(1, 20, 20, 5), *size))
    assert assert_exports(model, "cortex-m4").code.arena_bytes < most_bytes + ROOM


@pytest.mark.parametrize(("target", "seed"), [("cortex-m4", 2), ("cortex-m55", 1)])
def test_loops_and_branches(target, seed):
    data = [random_array(kind.shape, seed=at) for at, kind in enumerate(KINDS[1:-1])]
    runs = [[np.array(at, np.int32), *data, random_array((0, WIDTH))] for at in range(2)]
    model = model_of(*RandomProgram(seed).graphs)
    assert_exports(model, target, runs=runs, tolerance=1e-4, capacity_scale=4)


def test_no_result_is_moved_over_one_that_has_yet_to_move():
    """Each step has two results, and takes its rows in reverse within blocks."""
    byte, steps = np.dtype(np.int8), []
    expression = View.of(np.zeros((2, 50, 40), byte))
    for _ in range(9):
        results = [View.new(byte, (2, 50, width)).narrow(2, 0, 40) for width in (40, 41)]
        steps.append(Map(expression=expression, destinations=results))
        expression = apply(None, byte, *(x.narrow(1, 49, 50, -1) for x in results))
    arena = TightArena(steps, steps[-1].writes(), {}, INSTRUCTION_SETS["dsp"], {})
    pairs = [moves.items() for moves in arena.detours.values() if len(moves) == 2]
    assert pairs
    for (first, _), (_, waiting) in pairs:
        assert not -first.nbytes < arena.offsets[first] - arena.offsets[waiting] < waiting.nbytes
