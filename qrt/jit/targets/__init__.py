"""Instruction sets, and which of them this processor runs."""

from __future__ import annotations

import functools
import os
import sys

from qrt.errors import InputError
from qrt.image.keys import cpu_features
from qrt.jit.targets.arm import Neon, NeonDot
from qrt.jit.targets.portable import Portable
from qrt.jit.targets.x86 import Avx2, Avx512, Avx512Vbmi, Avx512Vnni, AvxVnni

Isa = Portable

BEST_FIRST = (
    Avx512Vbmi(),
    Avx512Vnni(),
    Avx512(),
    AvxVnni(),
    Avx2(),
    NeonDot(),
    Neon(),
    Portable(),
)


@functools.cache
def available() -> tuple[Isa, ...]:
    """Best first. Empty where the JIT cannot run: no llvmlite, or neither x86-64 nor 64-bit Arm."""
    try:
        from llvmlite import binding
    except ImportError:
        return ()
    if sys.maxsize < 2**32 or sys.byteorder != "little":
        return ()
    if host_architecture() == "aarch64":
        # LLVM does not list the dot product, but NumPy asks the system for it.
        has_dot_product = sys.platform == "darwin" or cpu_features().get("ASIMDDP")
        features = {"neon": True, "dotprod": has_dot_product}
    elif host_architecture() == "x86_64":
        features = binding.get_host_cpu_features()
        if not features.get("sse4.1"):  # Rounding would call the C library.
            return ()
    else:
        return ()
    present = {f"+{name}" for name, there in features.items() if there}
    return tuple(
        isa for isa in BEST_FIRST if not isa.features or present >= set(isa.features.split(","))
    )


def selected() -> Isa | None:
    """The best instruction set of this processor that QRT_ISA allows."""
    names = [isa.name for isa in BEST_FIRST]
    cap = os.environ.get("QRT_ISA") or names[0]
    if cap not in names:
        raise InputError(f"QRT_ISA={cap} is unknown: choose from {', '.join(names)}")
    return next((isa for isa in available() if isa.name in names[names.index(cap) :]), None)


def host_architecture() -> str:
    from llvmlite import binding

    return binding.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
