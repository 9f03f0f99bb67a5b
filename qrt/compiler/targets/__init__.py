"""The instruction sets that Targets name: their primitives, and what those cost."""

from __future__ import annotations

from qrt import on_demand
from qrt.compiler.targets.portable import Portable

Isa = Portable

_CLASSES = {  # by name, each with its module
    "avx512bf16": "x86.Avx512Bf16",
    "avx512vbmi": "x86.Avx512Vbmi",
    "avx512vnni": "x86.Avx512Vnni",
    "avx512": "x86.Avx512",
    "avxvnni": "x86.AvxVnni",
    "avx2": "x86.Avx2",
    "neonbf16": "arm.NeonBf16",
    "neoni8mm": "arm.NeonI8mm",
    "neondot": "arm.NeonDot",
    "neon": "arm.Neon",
    "generic": "portable.Portable",
    "armv7": "armv7.Armv7",
    "scalar": "scalar.Scalar",
    "dsp": "dsp.Dsp",
    "helium": "helium.Helium",
    "simd128": "wasm.Simd128",
}


class _OnDemand(dict[str, Isa]):
    """A process that starts cold imports only the instruction set that it compiles for."""

    def __missing__(self, name: str) -> Isa:
        module, own = _CLASSES[name].split(".")
        return self.setdefault(name, getattr(on_demand.module(f"{__name__}.{module}"), own)())


INSTRUCTION_SETS = _OnDemand()
