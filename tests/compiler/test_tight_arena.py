"""Exports for microcontrollers, whose results lie over their dead sources."""

import pytest

from tests.compiler.networks import Network
from tests.kit.firmware import assert_exports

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
