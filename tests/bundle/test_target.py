"""Targets and the processor's features, held against LLVM's knowledge of both."""

import re
from types import SimpleNamespace

import pytest

import qrt
from qrt import host
from qrt.bundle.target import BEST_FIRST, Target, runnable

NEEDED = {feature for target in BEST_FIRST for feature in target.features}


@pytest.mark.parametrize(
    ("processor", "cap", "expected"),
    [
        ("cascadelake", "", "avx512vnni"),
        ("cascadelake", "avxvnni", "avx2"),
        ("x86-64-v4", "avxvnni", "avx2"),
        ("haswell", "avx512vnni", "avx2"),
        ("haswell", "neon", "generic"),
        ("apple-m2", "", "neoni8mm"),
        ("neoverse-v1", "neondot", "neondot"),
        ("cortex-a76", "", "neondot"),
        ("cortex-a76", "neon", "neon"),
        ("cortex-a76", "generic", "generic"),
    ],
)
def test_qrt_isa_is_a_cap(processor, cap, expected, monkeypatch):
    own = Target.named(processor)
    monkeypatch.setattr(host, "architecture", lambda: own.architecture)
    monkeypatch.setattr(host, "features", lambda: {*own.features, "sse4.1"})
    monkeypatch.setenv("QRT_ISA", cap)
    assert (Target.host().isa, Target.host().architecture) == (expected, own.architecture)


@pytest.mark.parametrize(
    ("own", "next_best"), [("znver4", "icelake-server"), ("neoverse-v1", "apple-m2")]
)
def test_slow_bfloat16_runs_but_is_chosen_only_by_name(own, next_best, monkeypatch):
    target = Target.named(own)
    monkeypatch.setattr(host, "architecture", lambda: target.architecture)
    monkeypatch.setattr(host, "features", lambda: set(target.features))
    for is_slow, cap, expected in [
        (False, "", [own, next_best]),
        (True, "", [next_best, own]),
        (True, target.isa, [own, next_best]),
    ]:
        monkeypatch.setattr(host, "has_slow_bfloat16", lambda is_slow=is_slow: is_slow)
        monkeypatch.setenv("QRT_ISA", cap)
        assert [x.name for x in runnable()[:2]] == expected


@pytest.mark.parametrize(("midr", "is_slow"), [(0x611F_0380, True), (0x411F_D401, False)])
def test_apple_is_known_under_linux(midr, is_slow, tmp_path, monkeypatch):
    (tmp_path / "midr").write_text(f"{midr:#018x}\n")
    monkeypatch.setattr(host, "_MIDR", tmp_path / "midr")
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    assert host.has_slow_bfloat16.__wrapped__() == is_slow


def test_an_unknown_cap_lists_the_known(monkeypatch):
    monkeypatch.setenv("QRT_ISA", "sse9")
    with pytest.raises(qrt.InputError, match=r"sse9.*avx2.*neon"):
        Target.host()


@pytest.mark.skipif(host.architecture() != "x86_64", reason="LLVM lists too few of Arm's")
def test_features_are_those_that_llvm_finds():
    found = pytest.importorskip("llvmlite.binding").get_host_cpu_features()
    assert host.features() == {name for name in NEEDED if found.get(name)}


def test_the_manual_lists_every_name(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/cli/compile.md").read_text("utf-8")
    names = {name for x in BEST_FIRST for name in (x.name, *x.aliases)}
    assert names - set(re.findall(r"`([\w-]+)`", manual)) == {"aarch64-generic"}


@pytest.mark.parametrize(
    ("machine", "hardware_capabilities", "expected"),
    [
        ("armv7l", 0x3F_B0D6, "armv7-a"),
        ("armv8l", 0x37_B0D6, "armv7-a"),
        ("aarch64", 0x37_B0D6, "armv7-a"),
        ("armv7l", 0x00_E8D6, None),  # with VFP alone
        ("armv6l", 0x00_81D6, None),
        ("x86_64", 0xFFFF_FFFF, None),
    ],
)
def test_a_32_bit_python_on_each_kernel(machine, hardware_capabilities, expected, monkeypatch):
    monkeypatch.delenv("QRT_ISA", raising=False)
    library = SimpleNamespace(getauxval=lambda _: hardware_capabilities)
    for name, value in {
        "sys": SimpleNamespace(maxsize=2**31 - 1, platform="linux"),
        "os": SimpleNamespace(uname=lambda: SimpleNamespace(machine=machine)),
        "ctypes": SimpleNamespace(CDLL=lambda _: library, c_ulong=int),
        "architecture": host.architecture.__wrapped__,
        "features": host.features.__wrapped__,
    }.items():
        monkeypatch.setattr(host, name, value)
    assert Target.host() == (expected and Target.named(expected))
