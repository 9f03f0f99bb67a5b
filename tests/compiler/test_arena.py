import gc
import itertools
import weakref

import numpy as np
import pytest

import qrt
from qrt.compiler.memory.arena import Lifetime, place
from qrt.limits import limits
from qrt.runtime.executor import plan_for
from tests.compiler.networks import Network
from tests.kit import random_inputs


@pytest.mark.parametrize("count", [0, 1, 40, 1100])
def test_live_buffers_never_share_bytes(count):
    rng = np.random.default_rng(count)
    lives = [
        Lifetime(int(rng.integers(0, 5000)), n // 2, n // 2 + int(rng.geometric(0.3)) - 1)
        for n in range(count)
    ]
    offsets, size = place(lives)
    for time in range(count):
        spans = sorted(
            (offsets[x], offsets[x] + x.nbytes)
            for x in lives
            if x.first <= time <= x.last and x.nbytes
        )
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*spans, (size, 0)]))


def test_a_chain_takes_no_more_than_its_largest_pair():
    sizes = [64 * n for n in (27, 28, 18, 9, 39, 18, 40, 3)]
    lives = [Lifetime(size, at, at + 1) for at, size in enumerate(sizes)]
    assert place(lives)[1] == max(map(sum, itertools.pairwise(sizes)))


def residual_model():
    net = Network("int8")
    x = net.conv(net.input(1, 32, 32, 3), 16, 3)
    return net.model(net.elementwise("ADD", x, net.conv(net.conv(x, 16, 3), 16, 3)))


@pytest.mark.parametrize("jit", [True, False])
def test_the_arena_is_near_the_peak_of_live_tensors(jit):
    model = residual_model()
    plan, _ = plan_for(qrt.Executor(model, jit=jit), random_inputs(model))
    assert plan.manifest.arena_bytes <= 1.2 * 3 * 32 * 32 * 16


def test_an_arena_past_the_limit_is_refused(monkeypatch):
    model = residual_model()
    monkeypatch.setattr(limits, "arena_bytes", 40_000)
    with pytest.raises(qrt.LimitError, match="arena"):
        qrt.Executor(model).run(*random_inputs(model))


def test_a_dropped_executor_frees_its_plan_and_its_code():
    model = residual_model()
    plan, _ = plan_for(qrt.Executor(model), random_inputs(model))
    held = [weakref.ref(x) for x in (plan, plan.linked, plan.linked.bundle)]
    del plan
    gc.collect()
    assert [reference() for reference in held] == [None] * 3
