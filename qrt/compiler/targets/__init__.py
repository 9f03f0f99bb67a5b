"""Instruction sets, and which of them this processor runs."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys

from qrt.bundle.keys import cpu_features
from qrt.compiler.targets.arm import Neon, NeonDot
from qrt.compiler.targets.portable import Portable
from qrt.compiler.targets.x86 import Avx2, Avx512, Avx512Vbmi, Avx512Vnni, AvxVnni
from qrt.errors import InputError
from qrt.executable import warn_of_fallback

Isa = Portable

LLVMLITE_RELEASE = "0.50"
"""The one that pyproject.toml asks for. With another, an unknown intrinsic may end the process."""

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
    if sys.maxsize < 2**32 or sys.byteorder != "little" or not _llvmlite_serves():
        return ()
    from llvmlite import binding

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


def _llvmlite_serves() -> bool:
    """Warns of one that is installed, but is another release or does not load."""
    if not importlib.util.find_spec("llvmlite"):
        return False
    way_out = f'pip install --force-reinstall "llvmlite=={LLVMLITE_RELEASE}.*"'
    try:
        version = importlib.import_module("llvmlite").__version__
        if not version.startswith(f"{LLVMLITE_RELEASE}."):
            warn_of_fallback(f"llvmlite {version} is installed. For the JIT: {way_out}")
            return False
        importlib.import_module("llvmlite.binding")
    except Exception as error:  # Loading a native library fails in many ways.
        warn_of_fallback(f"llvmlite does not load ({error}). For the JIT: {way_out}")
        return False
    return True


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
