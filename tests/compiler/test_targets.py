import re
import subprocess
import sys
from unittest import mock

import pytest

import qrt
from qrt.bundle.target import Target
from qrt.compiler import libllvm, llvm
from qrt.compiler.targets import INSTRUCTION_SETS
from tests.compiler.networks import Network
from tests.kit.planning import compiled


def test_the_demo_runs_without_llvmlite():
    script = "import sys; sys.modules['llvmlite'] = None; import qrt.cli; qrt.cli.main(['run'])"
    without, ordinary = (
        subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout
        for words in (["-c", script], ["-m", "qrt", "run"])
    )
    assert without == ordinary != ""


def inner_loop(processor, type, rows, channels, dot, monkeypatch):
    """Of a matrix product: the block of its assembly that has the most of this instruction."""
    pytest.importorskip("llvmlite")
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)
    target, net = Target.named(processor), Network(type)
    with mock.patch.object(libllvm, "generate", wraps=libllvm.generate) as generate:
        compiled(net.model(net.dense(net.input(rows, 240), channels)), INSTRUCTION_SETS[target.isa])
    modules = [call.args[0] for call in generate.call_args_list if "void @k" in call.args[0]]
    assembly = "".join(llvm.assembly(x, target.architecture, target.features) for x in modules)
    blocks = re.split(r"^\.LBB\w+:|^\t(?:j|b\.)\w+\t.*", assembly, flags=re.MULTILINE)
    return max(blocks, key=lambda block: block.count(dot))


@pytest.mark.parametrize(
    ("type", "rows", "channels"), [("float32", 48, 24), ("float32", 196, 40), ("int8", 48, 16)]
)
def test_tiles_that_need_every_avx2_register_do_not_spill(type, rows, channels, monkeypatch):
    """One sum on the stack halves the speed."""
    dot = "vfmadd" if type == "float32" else "vpmaddwd"
    loop = inner_loop("x86-64-v3", type, rows, channels, dot, monkeypatch)
    assert loop.count(dot) >= 12
    assert not re.findall(r"%ymm\d+, \S*\(%rsp\)", loop)


@pytest.mark.parametrize(
    ("processor", "type", "dot", "most_per_dot"),
    [
        ("cortex-a72", "float32", "fmla", 1.5),
        ("cortex-a72", "int16", "smlal", 1.6),
        ("cortex-a72", "int8", "sadalp", 4.2),  # with its smull and its smlal2
        ("cortex-a76", "int8", "sdot", 1.5),
        ("neoverse-v1", "int8", "smmla", 1.9),
    ],
)
def test_arm_tiles_neither_spill_nor_load_inputs_apart(
    processor, type, dot, most_per_dot, monkeypatch
):
    loop = inner_loop(processor, type, 100, 48, dot, monkeypatch)
    assert not re.findall(r"\[sp|ld1r|tbl|ext", loop)
    assert len(re.findall(r"^\t\w", loop, re.MULTILINE)) <= most_per_dot * loop.count(dot)
    assert loop.count(dot) >= 16
