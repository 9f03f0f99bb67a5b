"""From the text of LLVM IR to machine code. The only module that calls LLVM to do it."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from qrt import on_demand
from qrt.image import cache
from qrt.image.image import Code
from qrt.image.keys import key_of
from qrt.jit import elf
from qrt.jit.targets import Isa, host_architecture

if TYPE_CHECKING:
    from llvmlite import binding
else:
    binding = on_demand.Module("llvmlite.binding")

# Code is compiled as for Linux on every system: for a Windows triple, LLVM probes the stack by a
# call to the C library. Only calls to and from the host follow the host's own convention.
HOST_CONVENTION = "win64cc" if sysconfig.get_platform() == "win-amd64" else "ccc"

_ATTRIBUTES = (
    "nounwind",
    # Without the widths, LLVM may split 512-bit vectors in two.
    '"min-legal-vector-width"="512" "prefer-vector-width"="512"',
    # Windows wants each page of a large frame touched in turn, and nothing kept below the stack.
    '"probe-stack"="inline-asm" noredzone',
    '"no-jump-tables"="true"',
)


def module_text(functions: Mapping[str, str], declarations: Iterable[str]) -> str:
    """`functions` maps each header, such as "void @f(i64 %x)", to its body."""
    definitions = (f"define {header} #0 {{\n{body}\n}}" for header, body in functions.items())
    attributes = f"attributes #0 = {{ {' '.join(_ATTRIBUTES)} }}"
    return "\n".join([*sorted(declarations), *definitions, attributes])


def compile(text: str, isa: Isa) -> Code:
    """Object files are cached too: models that differ only in their weights have the same code."""
    triple, features = target(isa)
    key = key_of("object", binding.llvm_version_info, triple, features, text.encode())
    if (stored := cache.read(key)) is not None:
        return elf.link(stored.tobytes())
    compiled = compile_object(text, triple, features)
    cache.write(key, [compiled])
    return elf.link(compiled)


def compile_object(text: str, triple: str, features: str) -> bytes:
    """No optimization passes run: the kernels are written as they should come out."""
    context = binding.create_context()  # of its own, so that its constants go when it does
    with context, binding.parse_assembly(text, context) as module:
        module.triple = triple
        module.verify()
        with machine(triple, features) as target_machine:
            return target_machine.emit_object(module)


def target(isa: Isa) -> tuple[str, str]:
    """LLVM's triple and features. It is ELF on every system, since qrt does the linking."""
    architecture = isa.architecture or host_architecture()
    features = isa.features or ""
    if architecture == "aarch64":
        # Apple and Windows keep a register for themselves. Their calls are otherwise alike here.
        return "aarch64-unknown-linux-gnu", features + ",+reserve-x18" * (sys.platform != "linux")
    if isa.features is None:
        features = binding.get_host_cpu_features().flatten()
    return f"{architecture}-unknown-linux-gnu", features


def machine(triple: str, features: str) -> Any:
    if triple.startswith(host_architecture()):
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        "generic", features, opt=2, reloc="pic", codemodel="small"
    )
