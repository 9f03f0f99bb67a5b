"""The instruction sets that Targets name: their primitives, and what those cost."""

from __future__ import annotations

from qrt.compiler.targets.arm import Neon, NeonDot, NeonI8mm
from qrt.compiler.targets.armv7 import Armv7
from qrt.compiler.targets.dsp import Dsp
from qrt.compiler.targets.helium import Helium
from qrt.compiler.targets.portable import Portable
from qrt.compiler.targets.scalar import Scalar
from qrt.compiler.targets.x86 import Avx2, Avx512, Avx512Vbmi, Avx512Vnni, AvxVnni

Isa = Portable

INSTRUCTION_SETS = {
    isa.name: isa()
    for isa in (
        Avx512Vbmi,
        Avx512Vnni,
        Avx512,
        AvxVnni,
        Avx2,
        NeonI8mm,
        NeonDot,
        Neon,
        Portable,
        Armv7,
        Scalar,
        Dsp,
        Helium,
    )
}
