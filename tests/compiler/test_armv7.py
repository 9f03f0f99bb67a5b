"""Files for armv7-a, run by a 32-bit Python under qemu. It needs what tools/platforms.sh needs."""

import os
import subprocess

import numpy as np
import pytest

import qrt
from qrt.cli import main
from tests.compiler.networks import Network
from tests.compiler.test_cross_compile import OPERATORS
from tests.compiler.test_expansions import CASES, Case
from tests.kit import random_inputs
from tests.kit.examples import examples
from tools import recorded

pytestmark = pytest.mark.skipif(
    not os.environ.get("QRT_TEST_ARMV7"), reason="QRT_TEST_ARMV7=1 unpacks a Python to emulate"
)


@pytest.fixture
def guest(pytestconfig):
    def run(*arguments, cpu="cortex-a8"):
        command = ["tools/platforms.sh", "armv7", "--", *map(str, arguments)]
        options = {"cwd": pytestconfig.rootpath, "env": os.environ | {"QEMU_CPU": cpu}}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def test_each_kind_of_kernel_gives_numpys_results(guest, tmp_path):
    models = {
        f"{name}.{type}": examples(type)[name]()
        for type, names in OPERATORS.items()
        for name in names.split()
        if name not in ("DIV", "FLOOR_MOD", "GATHER")  # which refuse random inputs
    }
    cases = CASES | {name: Case(x, random_inputs(x), 1e-5) for name, x in models.items()}
    for name, (model, inputs, tolerance) in cases.items():
        outputs = qrt.Executor(model, jit=False, numerics="tflite").run(*inputs)
        arrays = {f"in{at}": x for at, x in enumerate(inputs)}
        arrays |= {f"tflite_out{at}": x for at, x in enumerate(outputs)}
        (tmp_path / f"{name}.tflite").write_bytes(model)
        np.savez(tmp_path / f"{name}.npz", tolerance=tolerance, **arrays)
    arguments = [str(tmp_path), "--compiled", str(tmp_path)]
    assert recorded.main([*arguments, "--compile-for", "armv7"]) == 0
    guest("-m", "tools.recorded", *arguments, "--threads", 3)


@pytest.fixture
def model_and_file(tmp_path):
    net, model, file = Network("int8"), tmp_path / "model.tflite", tmp_path / "model.qrtc"
    model.write_bytes(net.model(net.dense(net.input(256, 128), 128)))
    assert main(["compile", str(model), "--target", "armv7-a", "-o", str(file)]) == 0
    return model, file


START = """
import sys, threading, numpy as np, qrt
x = np.linspace(-3, 3, 256 * 128).reshape(256, 128)
executor = qrt.Executor(sys.argv[1], compiled=sys.argv[2], threads=2)
(expected,) = qrt.Executor(sys.argv[1], jit=False).run(x)
def check():
    assert np.array_equal(executor.run(x)[0], expected)
"""

# The running thread takes back what no worker starts, so right results alone would show nothing.
UNTIL_A_WORKER_HELPS = """
from qrt.bundle.table import BOARD_LINE
from qrt.runtime import driver, linker
linker.usable_cores = lambda: 2
check()
(shared,) = driver._drivers.values()
def watch():
    while not shared._board[2 * BOARD_LINE] & 1:  # the first worker has taken its row
        pass
(watcher := threading.Thread(target=watch, daemon=True)).start()
for _ in range(500):
    check()
    if not watcher.is_alive():
        break
else:
    sys.exit("no worker took a part")
"""


def test_a_worker_thread_takes_a_part(guest, model_and_file):
    guest("-W", "error", "-c", START + UNTIL_A_WORKER_HELPS, *model_and_file)


def test_without_neon_there_is_one_warning(guest, model_and_file):
    script = START + "check(); check()"
    done = guest("-W", "always", "-c", script, *model_and_file, cpu="cortex-a15,neon=off")
    assert done.stderr.count("RuntimeWarning") == 1
    assert "no code for this processor" in done.stderr and "qrt compile" not in done.stderr
