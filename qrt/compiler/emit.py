"""From Ops to machine code. Kernels that come out equal are compiled once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.target import Target
from qrt.compiler import llvm
from qrt.compiler.ir.kernel import PARAMETERS, Kernel, Op
from qrt.compiler.memory.views import Buffer
from qrt.compiler.targets import INSTRUCTION_SETS

CHARACTERS_PER_MODULE = 150_000
"""Of IR, which takes LLVM some 50 ms. Modules compile side by side, with Ctrl-C between them."""


class Emitted(NamedTuple):
    """How to call an Op's kernel."""

    offset: int  # in the code
    arguments: Sequence[Buffer]
    scratch_bytes: int
    cycles: float
    tasks: int  # into how many shares the work can be split


def emit(
    ops: Sequence[Op], target: Target, extents: Buffer, cache: Cache = MEMORY
) -> tuple[bytes, dict[Op, Emitted]]:
    kernels = {op: Kernel(INSTRUCTION_SETS[target.isa], target.threads, extents) for op in ops}
    names: dict[str, str] = {}  # by body
    name_of, declarations = {}, set[str]()
    for op, kernel in kernels.items():
        op.emit(kernel)
        name_of[op] = names.setdefault(kernel.finish(), f"k{len(names)}")
        declarations.update(kernel.declarations.values())
    functions = {f"void @{name}{PARAMETERS}": body for body, name in names.items()}
    modules = [llvm.module_text(some, declarations) for some in _in_modules(functions)]
    code = llvm.compile(modules, target.architecture, target.features, cache)
    return code.text, {
        op: Emitted(code.symbols[name_of[op]], k.arguments, k.scratch_bytes, k.cycles, k.tasks)
        for op, k in kernels.items()
    }


def _in_modules(functions: Mapping[str, str]) -> Iterator[dict[str, str]]:
    module: dict[str, str] = {}
    for header, body in functions.items():
        module[header] = body
        if sum(map(len, module.values())) >= CHARACTERS_PER_MODULE:
            yield module
            module = {}
    if module:
        yield module
