"""Layers that differ only in Loaded numbers share a kernel, and each still gets its own result."""

import pytest

from qrt.bundle import table
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.targets import INSTRUCTION_SETS
from tests.compiler.harness import assert_native
from tests.compiler.networks import Network
from tests.kit.planning import compiled

pytest.importorskip("llvmlite")


def distinct_kernels(model, isa):
    image = compiled(model, INSTRUCTION_SETS[isa])
    return len(set(image.rows[image.rows["action"] == table.CALL]["kernel"]))


def test_arithmetic_stays_loaded():
    results = [3 + Loaded(7) * 2, (Loaded(7) - 1) // 4]
    assert results == [17, 1] and {type(x) for x in results} == {Loaded}


@pytest.mark.parametrize("name", ["avx2", "avx512vnni", "neondot"])
@pytest.mark.parametrize("function", ["ADD", "MUL"])
def test_layers_on_other_scales_share_a_kernel(function, name):
    net = Network("int8")
    results = [net.elementwise(function, net.input(2048), net.input(2048)) for _ in range(6)]
    assert distinct_kernels(net.model(*results), name) <= 3


def depthwise_layers(sizes):
    net = Network("int8")
    layers = [net.depthwise(net.input(1, 12, width, channels)) for width, channels in sizes]
    return net.model(*layers)


SIZES = [(23, 40), (19, 56), (29, 72), (17, 88)]


def test_depthwise_layers_of_other_sizes_share_a_kernel():
    copies_into_frames = len(SIZES)
    assert distinct_kernels(depthwise_layers(SIZES), "avx512vnni") <= copies_into_frames + 2


@pytest.mark.usefixtures("isa")
def test_each_layer_runs_with_its_own_numbers():
    assert_native(depthwise_layers(SIZES))
