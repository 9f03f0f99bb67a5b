"""Matrix products on microcontrollers, run under qemu and held to the NumPy kernels."""

import pytest

from qrt.bundle.target import EXPORTED, Target
from qrt.deploy.export import Choices, export
from tests.compiler.networks import ACTIVATIONS, Network
from tests.kit.firmware import assert_exports

CORES = "cortex-m0plus", "cortex-m4", "cortex-m55"
on_each_core = pytest.mark.parametrize("core", CORES)


def exported(model, core):
    pytest.importorskip("llvmlite")
    return export(model, Target.named(core, EXPORTED), "net", Choices()).code


@on_each_core
def test_every_remainder_of_rows_depth_and_channels(core):
    net = Network("int8")
    sizes = [(1, 1, 1), (2, 7, 3), (3, 12, 2), (4, 16, 5), (5, 21, 6), (7, 41, 7), (1, 600, 5)]
    outputs = [
        net.dense(net.input(rows, depth), units, fused_activation_function=ACTIVATIONS[at % 4])
        for at, (rows, depth, units) in enumerate(sizes)
    ]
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
