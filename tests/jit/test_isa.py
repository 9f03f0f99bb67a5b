import subprocess
import sys

import pytest

import qrt
from qrt.jit import isa
from qrt.jit.isa import BEST_FIRST


@pytest.mark.parametrize(
    ("has", "cap", "expected"),
    [
        ("avx512vnni avx2 generic", "", "avx512vnni"),
        ("avx512vnni avx2 generic", "avxvnni", "avx2"),
        ("avx2 generic", "avx512vnni", "avx2"),
        ("avx2 generic", "neon", "generic"),
        ("neondot neon generic", "neon", "neon"),
        ("neondot neon generic", "generic", "generic"),
    ],
)
def test_qrt_isa_is_a_cap(has, cap, expected, monkeypatch):
    monkeypatch.setattr(isa, "available", lambda: [x for x in BEST_FIRST if x.name in has.split()])
    monkeypatch.setenv("QRT_ISA", cap)
    assert isa.selected().name == expected


def test_an_unknown_cap_lists_the_known(monkeypatch):
    monkeypatch.setenv("QRT_ISA", "sse9")
    with pytest.raises(qrt.InputError, match=r"sse9.*avx2.*neon"):
        isa.selected()


def test_the_demo_runs_without_llvmlite():
    script = "import sys; sys.modules['llvmlite'] = None; import qrt.cli; qrt.cli.main(['run'])"
    without, ordinary = (
        subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout
        for words in (["-c", script], ["-m", "qrt", "run"])
    )
    assert without == ordinary != ""
