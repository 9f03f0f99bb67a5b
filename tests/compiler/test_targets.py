import re
import subprocess
import sys
from unittest import mock

import pytest

import qrt
from qrt.bundle.target import Target, runnable
from qrt.compiler import libllvm, llvm
from tests.compiler.networks import Network
from tests.kit import random_inputs


def test_the_demo_runs_without_llvmlite():
    script = "import sys; sys.modules['llvmlite'] = None; import qrt.cli; qrt.cli.main(['run'])"
    without, ordinary = (
        subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout
        for words in (["-c", script], ["-m", "qrt", "run"])
    )
    assert without == ordinary != ""


@pytest.mark.parametrize(
    ("type", "rows", "channels"), [("float32", 48, 24), ("float32", 196, 40), ("int8", 48, 16)]
)
def test_tiles_that_need_every_avx2_register_do_not_spill(type, rows, channels, monkeypatch):
    """One sum on the stack halves the speed."""
    avx2 = Target.named("x86-64-v3")
    if avx2 not in runnable():
        pytest.skip("no AVX2")
    monkeypatch.setenv("QRT_ISA", "avx2")
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)
    net = Network(type)
    model = net.model(net.dense(net.input(rows, 240), channels))
    with mock.patch.object(libllvm, "generate", wraps=libllvm.generate) as generate:
        qrt.Executor(model).run(*random_inputs(model))
    (module,) = (call.args[0] for call in generate.call_args_list if "@k0(" in call.args[0])
    assembly = llvm.assembly(module, avx2.architecture, avx2.features)
    blocks = re.split(r"^\.LBB\w+:|^\tj\w+\t.*", assembly, flags=re.MULTILINE)
    dot = "vfmadd" if type == "float32" else "vpmaddwd"
    inner_loop = max(blocks, key=lambda block: block.count(dot))
    assert inner_loop.count(dot) >= 12
    assert not re.findall(r"%ymm\d+, \S*\(%rsp\)", inner_loop)
