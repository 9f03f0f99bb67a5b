"""What code is compiled for. A Target's code runs under Linux, macOS and Windows alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from qrt import host
from qrt.errors import InputError

DEFAULT_MOST_THREADS = 4


class Architecture(NamedTuple):
    """What all its processors share. Code writes out what they lack, and calls no library.

    Only an object file may call the compiler's own helpers, such as those for soft floats.
    """

    triple: str
    index_bits: int = 64  # of addresses, and so of loop counters
    division_bits: int = 64  # of the widest integers that an instruction or a helper divides
    float_bits: int = 64  # of the widest floats that it has instructions for
    rounds_floats: bool = True  # whether it has instructions for floor, ceil and trunc
    flushes_denormals: bool = False  # whether its vectors take denormal floats for zeros
    has_helium_floats: bool = False  # some of which LLVM compiles wrongly
    useful_alignment: int = 1  # below which loads and stores take more instructions

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm")


def _microcontroller(processor: str, float_bits: int = 0) -> Architecture:
    # Under gnueabi, LLVM calls memcpy by that name, where it would otherwise call __aeabi_memcpy.
    system = "none-gnueabihf" if processor.startswith("thumb") else "none-elf"
    return Architecture(
        f"{processor}-unknown-{system}",
        index_bits=32,
        division_bits=32,
        float_bits=float_bits,
        rounds_floats=False,
        useful_alignment=4,
    )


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
    # These have no Python, and serve only for object files.
    "armv6-m": _microcontroller("thumbv6m"),
    "armv7-m": _microcontroller("thumbv7m"),
    "armv7e-m": _microcontroller("thumbv7em"),
    "armv7e-m+fp": _microcontroller("thumbv7em", 32),
    "armv8-m.main": _microcontroller("thumbv8m.main"),
    "armv8-m.main+fp": _microcontroller("thumbv8m.main", 32),
    "armv8.1-m.main": _microcontroller("thumbv8.1m.main"),
    "armv8.1-m.main+fp.dp": _microcontroller("thumbv8.1m.main", 64)._replace(
        flushes_denormals=True, has_helium_floats=True
    ),
    "rv32": _microcontroller("riscv32"),
    "rv32f": _microcontroller("riscv32", 32),
    "wasm32": Architecture("wasm32-unknown-unknown", index_bits=32),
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
_AVX512_VBMI = (*_AVX512, "avx512vnni", "avx512vbmi")
_NEON_DOT = ("neon", "rdm", "dotprod", "fullfp16")

BEST_FIRST = (
    Target("znver4", "x86_64", "avx512bf16", (*_AVX512_VBMI, "avx512bf16")),
    Target("icelake-server", "x86_64", "avx512vbmi", _AVX512_VBMI),
    Target("cascadelake", "x86_64", "avx512vnni", (*_AVX512, "avx512vnni")),
    Target("x86-64-v4", "x86_64", "avx512", _AVX512),
    Target("alderlake", "x86_64", "avxvnni", (*_AVX2, "avxvnni")),
    Target("x86-64-v3", "x86_64", "avx2", _AVX2),
    Target("neoverse-v1", "aarch64", "neonbf16", (*_NEON_DOT, "i8mm", "bf16")),
    Target("apple-m2", "aarch64", "neoni8mm", (*_NEON_DOT, "i8mm")),
    Target("cortex-a76", "aarch64", "neondot", _NEON_DOT),
    Target("cortex-a72", "aarch64", "neon", ("neon",)),
    Target("x86-64-v2", "x86_64", "generic", ("sse4.1",)),  # Without it, rounding calls libm.
    Target("aarch64-generic", "aarch64", "generic", ("neon",)),
    Target("armv7-a", "armv7", "armv7", ("neon",)),
)

WITH_BFLOAT16 = {"avx512bf16": "avx512vbmi", "neonbf16": "neoni8mm"}
"""Each of these instruction sets differs from the next best only under half precision."""

EXPORTED = (
    *BEST_FIRST,
    Target("cortex-m0plus", "armv6-m", "scalar", ("strict-align",)),
    Target("cortex-m3", "armv7-m", "scalar", ()),
    Target("cortex-m4", "armv7e-m+fp", "dsp", ("dsp", "vfp4d16sp")),
    Target("cortex-m4+nofp", "armv7e-m", "dsp", ("dsp",)),
    # Some have no double precision, which few kernels would use.
    Target("cortex-m7", "armv7e-m+fp", "dsp", ("dsp", "fp-armv8d16sp")),
    Target("cortex-m7+nofp", "armv7e-m", "dsp", ("dsp",)),
    Target("cortex-m33", "armv8-m.main+fp", "dsp", ("dsp", "fp-armv8d16sp")),
    Target("cortex-m33+nofp", "armv8-m.main", "dsp", ("dsp",)),
    Target("cortex-m33+nodsp", "armv8-m.main+fp", "scalar", ("fp-armv8d16sp",)),
    Target("cortex-m33+nodsp+nofp", "armv8-m.main", "scalar", ()),
    Target("cortex-m55", "armv8.1-m.main+fp.dp", "helium", ("mve.fp", "fp-armv8d16", "lob")),
    Target("cortex-m55+nofp", "armv8.1-m.main", "helium", ("mve", "lob")),
    Target("rv32imc", "rv32", "scalar", ("m", "c")),
    Target("rv32imafc", "rv32f", "scalar", ("m", "f", "c")),
    Target("wasm32", "wasm32", "simd128", ("simd128",)),
)
"""Those that an object file can be made for."""

_SAME_CODE: dict[str, tuple[str, ...]] = {
    "znver4": ("znver5",),
    "icelake-server": ("icelake-client", "tigerlake", "sapphirerapids"),
    "cascadelake": ("cooperlake",),
    "x86-64-v4": ("skylake-avx512",),
    "alderlake": ("raptorlake", "meteorlake", "arrowlake"),
    "x86-64-v3": ("haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"),
    "x86-64-v2": ("nehalem", "sandybridge", "goldmont", "tremont"),
    "neoverse-v1": ("neoverse-n2", "neoverse-v2", "cortex-a710"),
    "apple-m2": ("apple-m3", "apple-m4"),
    "cortex-a76": ("cortex-a55", "cortex-a78", "cortex-x1", "neoverse-n1", "apple-m1"),
    "cortex-a72": ("armv8-a", "cortex-a35", "cortex-a53", "cortex-a57", "cortex-a73"),
    "armv7-a": ("armv7", "cortex-a7", "cortex-a8", "cortex-a9", "cortex-a15", "cortex-a17"),
    "cortex-m0plus": ("cortex-m0", "cortex-m23"),
    "cortex-m7": ("cortex-m7+nofp.dp",),
    "cortex-m33": ("cortex-m55+nomve",),
    "cortex-m55": ("cortex-m85",),
    "rv32imc": ("rv32imac",),
}


def runnable() -> list[Target]:
    """Those that this processor runs, best first, from the instruction set of QRT_ISA down."""
    isas, named = [target.isa for target in BEST_FIRST], os.environ.get("QRT_ISA")
    if named and named not in isas:
        known = ", ".join(dict.fromkeys(isas))
        raise InputError(f"QRT_ISA={named} is unknown: choose from {known}")
    found = [
        target
        for target in BEST_FIRST[isas.index(named) if named else 0 :]
        if target.architecture == host.architecture() and host.features() >= set(target.features)
    ]
    if found and found[0].isa in WITH_BFLOAT16.keys() - {named} and host.has_slow_bfloat16():
        found[0], found[1] = found[1], found[0]
    return found
