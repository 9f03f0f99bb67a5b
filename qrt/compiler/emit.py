"""From Ops to machine code. Kernels that come out equal are compiled once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.target import Target
from qrt.cker.arithmetic.half import Half
from qrt.compiler import llvm
from qrt.compiler.ir.kernel import PARAMETERS, Kernel, Op
from qrt.compiler.memory.views import Buffer

LINES_PER_MODULE = 1500
"""Of IR, which takes LLVM some 40 ms. Modules compile side by side while later kernels are emitted,
with Ctrl-C between them."""

_LINES_PER_FUNCTION = 150  # which take LLVM as long as a function's own overhead


class Emitted(NamedTuple):
    """How to call an Op's kernel."""

    offset: int  # in the code
    arguments: Sequence[Buffer]
    scratch_bytes: int
    cycles: float
    tasks: int  # into how many shares the work can be split
    half: Half | None


def emit(
    ops: Sequence[Op], target: Target, extents: Buffer, cache: Cache = MEMORY
) -> tuple[bytes, dict[Op, Emitted]]:
    kernels = {op: Kernel(target, extents) for op in ops}
    names: dict[str, str] = {}  # by body
    name_of: dict[Op, str] = {}

    def modules() -> Iterator[str]:
        functions, declarations, lines = {}, set[str](), 0
        for done, (op, kernel) in enumerate(kernels.items(), 1):
            op.emit(kernel)
            if (body := kernel.finish()) not in names:
                names[body] = f"k{len(names)}"
                functions[f"void @{names[body]}{PARAMETERS}"] = body
                declarations.update(kernel.declarations.values())
                lines += body.count("\n") + _LINES_PER_FUNCTION
            name_of[op] = names[body]
            # Modules are small at both ends, so that the cores start early and finish together.
            to_an_end = min(done, len(ops) - done)
            if functions and lines >= min(LINES_PER_MODULE, to_an_end * _LINES_PER_FUNCTION):
                yield llvm.module_text(functions, declarations)
                functions, declarations, lines = {}, set(), 0

    code = llvm.compile(modules(), target.architecture, target.features, cache)
    return code.text, {
        op: Emitted(
            code.symbols[name_of[op]], k.arguments, k.scratch_bytes, k.cycles, k.tasks, k.half
        )
        for op, k in kernels.items()
    }
