from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.graph import Model
from tests.compiler.harness import assert_native, guarded
from tests.compiler.networks import Network
from tests.kit import GraphBuilder, constant, tensor

pytestmark = pytest.mark.usefixtures("isa")
every_type = pytest.mark.parametrize("type", ["uint8", "int8", "int16", "float32"])


@every_type
def test_views(type):
    net = Network(type)
    x, image = net.input(2, 17, 19, 3), net.input(1, 33, 16)
    outputs = [net.transpose(x, *axes) for axes in [(0, 3, 1, 2), (3, 0, 2, 1), (2, 1, 0, 3)]]
    outputs += [net.transpose(image, 0, 2, 1), net.reshape(outputs[0], 6, 323)]
    outputs += [net.slice(x, np.s_[1:], np.s_[::-2], np.s_[3:9], np.s_[::-1])]
    assert_native(net.model(*outputs))


@every_type
def test_padding_and_concatenation(type):
    net = Network(type)
    x = net.input(2, 3, 5, 7)
    mirrored = net.pad(x, (0, 0), (2, 1), (0, 0), (0, 3), name="MIRROR_PAD", mode="REFLECT")
    padded = net.pad(x, (1, 0), (0, 2), (3, 1), (1, 1))
    assert_native(
        net.model(mirrored, padded, net.concatenate(3, x, x), net.concatenate(1, x, x, x))
    )


@every_type
@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_resize(name, type):
    net = Network(type)
    cases = [(1, {}), (21, {"align_corners": True}), (70, {"half_pixel_centers": True})]
    mixed = (net.resize(name, net.input(2, 5, 9, n), 11, 4, **how) for n, how in cases)
    enlarged = net.resize(name, net.input(1, 2, 3, 21), 3, 14, half_pixel_centers=True)
    assert_native(net.model(*mixed, enlarged))


@pytest.mark.parametrize("at_front", [True, False])
def test_gather_reads_nothing_beyond_a_mapped_table(at_front):
    table = guarded(5 * 7, 0, at_front)[0].reshape(5, 7)
    table[...] = np.arange(35).reshape(5, 7)
    graph = GraphBuilder()
    inputs = [replace(constant(table), data=table), tensor((2,), "int64")]
    executor = qrt.Executor(
        Model((graph.build(graph.operator("GATHER", inputs, [tensor((2, 7), "uint8")])),))
    )
    for wrong in (5, -1, 2**40):
        with pytest.raises(
            qrt.InputError, match=f"GATHER.*index {wrong} is outside an axis of size 5"
        ):
            executor.run(np.array([0, wrong]))
    np.testing.assert_array_equal(executor.run(np.array([4, 0]))[0], table[[4, 0]])
