"""From Ops to machine code. Kernels that come out equal are compiled once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.target import Target
from qrt.compiler import llvm
from qrt.compiler.ir.kernel import PARAMETERS, Kernel, Op
from qrt.compiler.memory.views import Buffer

LINES_PER_MODULE = 800
"""Of IR, which takes LLVM some 25 ms. Modules compile side by side while later kernels are emitted,
with Ctrl-C between them."""


class Emitted(NamedTuple):
    """How to call an Op's kernel."""

    offset: int  # in the code
    arguments: Sequence[Buffer]
    scratch_bytes: int
    cycles: float
    tasks: int  # into how many shares the work can be split


class _Function(NamedTuple):
    header: str
    body: str
    declarations: Iterable[str]


def emit(
    ops: Sequence[Op], target: Target, extents: Buffer, cache: Cache = MEMORY
) -> tuple[bytes, dict[Op, Emitted]]:
    kernels = {op: Kernel(target, extents) for op in ops}
    name_of: dict[Op, str] = {}

    def distinct_functions() -> Iterator[_Function]:
        names: dict[str, str] = {}  # by body
        for op, kernel in kernels.items():
            op.emit(kernel)
            if (body := kernel.finish()) not in names:
                names[body] = f"k{len(names)}"
                header = f"void @{names[body]}{PARAMETERS}"
                yield _Function(header, body, kernel.declarations.values())
            name_of[op] = names[body]

    modules = map(_module_text, _in_modules(distinct_functions()))
    code = llvm.compile(modules, target.architecture, target.features, cache)
    return code.text, {
        op: Emitted(code.symbols[name_of[op]], k.arguments, k.scratch_bytes, k.cycles, k.tasks)
        for op, k in kernels.items()
    }


def _in_modules(functions: Iterable[_Function]) -> Iterator[list[_Function]]:
    module, lines = [], 0
    for function in functions:
        module.append(function)
        lines += function.body.count("\n")
        if lines >= LINES_PER_MODULE:
            yield module
            module, lines = [], 0
    if module:
        yield module


def _module_text(functions: Sequence[_Function]) -> str:
    declarations = {text for function in functions for text in function.declarations}
    return llvm.module_text({header: body for header, body, _ in functions}, declarations)
