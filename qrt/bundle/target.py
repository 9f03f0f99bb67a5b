"""What code is compiled for. A Target's code runs under Linux, macOS and Windows alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from qrt import host
from qrt.errors import InputError

DEFAULT_MOST_THREADS = 4


class Architecture(NamedTuple):
    """What all its processors share. Code writes out what they lack, and calls no library."""

    triple: str
    index_bits: int = 64  # of addresses, and so of loop counters
    division_bits: int = 64  # of the widest integers that an instruction divides
    rounds_floats: bool = True  # whether it has instructions for floor, ceil and trunc
    flushes_denormals: bool = False  # whether its vectors take denormal floats for zeros


# The code is ELF for Linux on every system, since qrt does the linking. For a Windows triple, LLVM
# would also probe the stack by a call to the C library.
ARCHITECTURES = {
    "x86_64": Architecture("x86_64-unknown-linux-gnu"),
    "aarch64": Architecture("aarch64-unknown-linux-gnu"),
    "armv7": Architecture(
        "armv7-unknown-linux-gnueabihf",
        index_bits=32,
        division_bits=0,
        rounds_floats=False,
        flushes_denormals=True,
    ),
    "armv7e-m": Architecture(
        "thumbv7em-unknown-none-eabihf", index_bits=32, division_bits=32, rounds_floats=False
    ),
    "armv8.1-m": Architecture(
        "thumbv8.1m.main-unknown-none-eabihf",
        index_bits=32,
        division_bits=32,
        flushes_denormals=True,
    ),
}


class Target(NamedTuple):
    name: str  # as C compilers have it
    architecture: str  # a key of ARCHITECTURES
    isa: str  # the instruction set, whose primitives and costs the kernels use
    features: tuple[str, ...]  # that the code needs of a processor, by LLVM's names
    threads: int = DEFAULT_MOST_THREADS  # among which its work divides best. Any number can run it.

    @staticmethod
    def host() -> Target | None:
        """The best that this processor runs and QRT_ISA allows. None if there is none."""
        return next(iter(runnable()), None)

    @staticmethod
    def named(name: str, among: Sequence[Target] | None = None) -> Target:
        """By default, among those that run under Python."""
        by_name = {own: x for x in among or BEST_FIRST for own in (x.name, *x.aliases)}
        if name not in by_name:
            raise InputError(f"there is no target {name!r}: choose from {', '.join(by_name)}")
        return by_name[name]

    @property
    def aliases(self) -> tuple[str, ...]:
        """Other processors that take the same code."""
        return _SAME_CODE.get(self.name, ())


_AVX2 = ("avx2", "fma", "bmi2", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NEON_DOT = ("neon", "rdm", "dotprod")

BEST_FIRST = (
    Target("icelake-server", "x86_64", "avx512vbmi", (*_AVX512, "avx512vnni", "avx512vbmi")),
    Target("cascadelake", "x86_64", "avx512vnni", (*_AVX512, "avx512vnni")),
    Target("x86-64-v4", "x86_64", "avx512", _AVX512),
    Target("alderlake", "x86_64", "avxvnni", (*_AVX2, "avxvnni")),
    Target("x86-64-v3", "x86_64", "avx2", _AVX2),
    Target("neoverse-v1", "aarch64", "neoni8mm", (*_NEON_DOT, "i8mm")),
    Target("cortex-a76", "aarch64", "neondot", _NEON_DOT),
    Target("cortex-a72", "aarch64", "neon", ("neon",)),
    Target("x86-64-v2", "x86_64", "generic", ("sse4.1",)),  # Without it, rounding calls libm.
    Target("aarch64-generic", "aarch64", "generic", ("neon",)),
    Target("armv7-a", "armv7", "armv7", ("neon",)),
)

EXPORTED = (
    *BEST_FIRST,
    Target("cortex-m4", "armv7e-m", "dsp", ("dsp", "vfp4d16sp")),
    Target("cortex-m55", "armv8.1-m", "helium", ("dsp", "mve.fp", "fp-armv8d16", "fp64", "lob")),
)
"""Those that an object file can be made for."""

_SAME_CODE: dict[str, tuple[str, ...]] = {
    "icelake-server": ("icelake-client", "tigerlake", "sapphirerapids", "znver4", "znver5"),
    "cascadelake": ("cooperlake",),
    "x86-64-v4": ("skylake-avx512",),
    "alderlake": ("raptorlake", "meteorlake", "arrowlake"),
    "x86-64-v3": ("haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"),
    "x86-64-v2": ("nehalem", "sandybridge", "goldmont", "tremont"),
    "neoverse-v1": (
        "neoverse-n2",
        "neoverse-v2",
        "cortex-a710",
        "apple-m2",
        "apple-m3",
        "apple-m4",
    ),
    "cortex-a76": ("cortex-a55", "cortex-a78", "cortex-x1", "neoverse-n1", "apple-m1"),
    "cortex-a72": ("armv8-a", "cortex-a35", "cortex-a53", "cortex-a57", "cortex-a73"),
    "armv7-a": ("armv7", "cortex-a7", "cortex-a8", "cortex-a9", "cortex-a15", "cortex-a17"),
}


def runnable() -> list[Target]:
    """Those that this processor runs, best first, from the instruction set of QRT_ISA down."""
    isas = [target.isa for target in BEST_FIRST]
    cap = os.environ.get("QRT_ISA") or isas[0]
    if cap not in isas:
        raise InputError(f"QRT_ISA={cap} is unknown: choose from {', '.join(dict.fromkeys(isas))}")
    return [
        target
        for target in BEST_FIRST[isas.index(cap) :]
        if target.architecture == host.architecture() and host.features() >= set(target.features)
    ]
