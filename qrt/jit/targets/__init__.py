"""Instruction sets, and which of them this processor runs."""

from __future__ import annotations

import functools
import importlib
import os
import sys

from qrt.errors import InputError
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
    """Best first. Empty where the JIT cannot run: no llvmlite, or not 64-bit little-endian."""
    try:
        from llvmlite import binding
    except ImportError:
        return ()
    if sys.maxsize < 2**32 or sys.byteorder != "little":
        return ()
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        features = {"neon": True, "dotprod": _has_arm_dot_product()}
    elif binding.get_process_triple().startswith("x86_64"):
        features = binding.get_host_cpu_features()
        if not features.get("sse4.1"):  # Rounding would call the C library.
            return ()
    else:
        features = {}
    present = {f"+{name}" for name, there in features.items() if there}
    return tuple(
        isa for isa in BEST_FIRST if not isa.features or present >= set(isa.features.split(","))
    )


def selected() -> Isa | None:
    """The best instruction set of this processor that QRT_ISA allows."""
    names = [isa.name for isa in BEST_FIRST]
    cap = os.environ.get("QRT_ISA") or names[0]
    if cap not in names:
        raise InputError(f"QRT_ISA={cap} is unknown: choose from {', '.join(dict.fromkeys(names))}")
    return next((isa for isa in available() if isa.name in names[names.index(cap) :]), None)


def _has_arm_dot_product() -> bool:
    """LLVM does not list this feature, but NumPy asks the system for it."""
    if sys.platform == "darwin":
        return True
    try:
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    except (ImportError, AttributeError):  # It is not public, and NEON alone gives the same bytes.
        return False
    return bool(features.get("ASIMDDP"))
