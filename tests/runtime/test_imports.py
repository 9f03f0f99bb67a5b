"""Rare operator families are imported on demand, so each case needs a process of its own."""

import subprocess
import sys

import pytest

from tests.backend_cpu.test_recurrent import svdf
from tests.jit.networks import Network
from tests.kit.recurrent import lstm

SCRIPT = """if True:
    import sys, numpy as np, qrt
    from qrt.runtime.executor import plan_for
    executor = qrt.Executor(sys.stdin.buffer.read())
    plan, arrays = plan_for(executor, [np.zeros(x.shape, x.dtype) for x in executor.inputs])
    assert all(step.native for step in plan.time_steps(arrays))
    print(*sys.modules)
"""


def convolution():
    net = Network("int8")
    return net.model(net.conv(net.input(1, 4, 4, 3), 8))


@pytest.mark.parametrize(
    ("make", "is_recurrent"),
    [(convolution, False), (lambda: lstm("int8", ""), True), (lambda: svdf("float32", 2), True)],
)
def test_recurrent_families_are_imported_by_the_models_that_need_them(make, is_recurrent):
    child = subprocess.run([sys.executable, "-c", SCRIPT], input=make(), capture_output=True)
    assert child.returncode == 0, child.stderr
    assert (b"qrt.cker.integer_lstm" in child.stdout.split()) == is_recurrent
