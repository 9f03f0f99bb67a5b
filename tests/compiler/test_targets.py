import re
import subprocess
import sys
from unittest import mock

import pytest

import qrt
from qrt.compiler import llvm, targets
from qrt.compiler.targets import BEST_FIRST
from tests.compiler.networks import Network
from tests.kit import random_inputs


@pytest.mark.parametrize(
    ("has", "cap", "expected"),
    [
        ("avx512vnni avx2 generic", "", "avx512vnni"),
        ("avx512vnni avx2 generic", "avxvnni", "avx2"),
        ("avx512 avx2 generic", "", "avx512"),
        ("avx512 avx2 generic", "avxvnni", "avx2"),
        ("avx2 generic", "avx512vnni", "avx2"),
        ("avx2 generic", "neon", "generic"),
        ("neondot neon generic", "neon", "neon"),
        ("neondot neon generic", "generic", "generic"),
    ],
)
def test_qrt_isa_is_a_cap(has, cap, expected, monkeypatch):
    monkeypatch.setattr(
        targets, "available", lambda: [x for x in BEST_FIRST if x.name in has.split()]
    )
    monkeypatch.setenv("QRT_ISA", cap)
    assert targets.selected().name == expected


def test_an_unknown_cap_lists_the_known(monkeypatch):
    monkeypatch.setenv("QRT_ISA", "sse9")
    with pytest.raises(qrt.InputError, match=r"sse9.*avx2.*neon"):
        targets.selected()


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
    avx2 = next((x for x in targets.available() if x.name == "avx2"), None) or pytest.skip(
        "no AVX2"
    )
    monkeypatch.setenv("QRT_ISA", "avx2")
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)
    net = Network(type)
    model = net.model(net.dense(net.input(rows, 240), channels))
    with mock.patch.object(llvm, "compile", side_effect=llvm.compile) as compile:
        qrt.Executor(model).run(*random_inputs(model))
    binding = pytest.importorskip("llvmlite.binding")
    machine = llvm.machine(*llvm.target(avx2))
    assembly = machine.emit_assembly(binding.parse_assembly(compile.call_args_list[0].args[0][0]))
    blocks = re.split(r"^\.LBB\w+:|^\tj\w+\t.*", assembly, flags=re.MULTILINE)
    dot = "vfmadd" if type == "float32" else "vpmaddwd"
    inner_loop = max(blocks, key=lambda block: block.count(dot))
    assert inner_loop.count(dot) >= 12
    assert not re.findall(r"%ymm\d+, \S*\(%rsp\)", inner_loop)
