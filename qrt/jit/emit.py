"""From Ops to machine code. Kernels that come out equal are compiled once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qrt.jit import compiler, elf
from qrt.jit.ir.kernel import PARAMETERS, Kernel, Op
from qrt.jit.targets import Isa
from qrt.plan.memory import Buffer

KERNELS_PER_MODULE = 64
"""LLVM cannot be interrupted, so it gets a large graph in pieces, with Ctrl-C in between."""


class Emitted(NamedTuple):
    """How to call an Op's kernel."""

    offset: int  # in the code
    arguments: Sequence[Buffer]
    scratch_bytes: int
    cycles: float
    tasks: int  # into how many shares the work can be split


def emit(
    ops: Sequence[Op], isa: Isa, threads: int, extents: Buffer
) -> tuple[bytes, dict[Op, Emitted]]:
    kernels = {op: Kernel(isa, threads, extents) for op in ops}
    names: dict[str, str] = {}  # by body
    name_of, declarations = {}, set[str]()
    for op, kernel in kernels.items():
        op.emit(kernel)
        name_of[op] = names.setdefault(kernel.finish(), f"k{len(names)}")
        declarations.update(kernel.declarations.values())
    functions = [(f"void @{name}{PARAMETERS}", body) for body, name in names.items()]
    modules = (
        compiler.module_text(dict(functions[at : at + KERNELS_PER_MODULE]), declarations)
        for at in range(0, len(functions), KERNELS_PER_MODULE)
    )
    code = elf.joined([compiler.compile(module, isa) for module in modules])
    return code.text, {
        op: Emitted(code.symbols[name_of[op]], k.arguments, k.scratch_bytes, k.cycles, k.tasks)
        for op, k in kernels.items()
    }
