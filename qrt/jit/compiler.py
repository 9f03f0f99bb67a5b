"""From the text of LLVM IR to functions in memory. The only module that calls LLVM to do it."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from qrt.image import cache
from qrt.jit.targets import Isa

# Without the widths, LLVM may split 512-bit vectors in two.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Library:
    """Loaded code, which stays in memory as long as this object does."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)


_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()


def module_text(functions: Mapping[str, str], declarations: Iterable[str]) -> str:
    """`functions` maps each header, such as "void @f(i64 %x)", to its body."""
    definitions = (f"define {header} #0 {{\n{body}\n}}" for header, body in functions.items())
    return "\n".join([*sorted(declarations), *definitions, f"attributes #0 = {{ {_ATTRIBUTES} }}"])


def load(text: str, isa: Isa) -> Library:
    from llvmlite import binding

    target = _target(isa)
    key = hashlib.sha256(f"{binding.llvm_version_info} {target}\n{text}".encode()).hexdigest()
    if library := _loaded.get(key):
        return library
    if (code := cache.read(key)) is None:
        code = compile_object(text, *target)
        cache.write(key, code)
    # llvmlite's own memory manager keeps code and constants within reach of each other.
    engine = binding.create_mcjit_compiler(
        binding.parse_assembly(""), _machine(*target), use_lmm=True
    )
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    library = _loaded[key] = Library(engine)
    return library


def compile_object(text: str, triple: str, cpu: str, features: str) -> bytes:
    """No optimization passes run: the kernels are written as they should come out."""
    from llvmlite import binding

    context = binding.create_context()  # of its own, so that its constants go when it does
    with context, binding.parse_assembly(text, context) as module:
        module.triple = triple
        module.verify()
        with _machine(triple, cpu, features) as machine:
            return machine.emit_object(module)


def _target(isa: Isa) -> tuple[str, str, str]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    if isa.features is not None:
        return triple, "generic", isa.features
    is_x86 = triple.startswith("x86_64")  # elsewhere LLVM may be unable to list the features
    return triple, "generic", binding.get_host_cpu_features().flatten() if is_x86 else ""


def _machine(triple: str, cpu: str, features: str) -> Any:
    from llvmlite import binding

    target = binding.Target.from_triple(triple)
    return target.create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small", jit=True
    )
