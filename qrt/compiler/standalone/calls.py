"""From Ops to direct calls of their kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrt.bundle.target import Target
from qrt.compiler.ir.kernel import Op, Routine
from qrt.compiler.ir.values import U8
from qrt.compiler.kernels.copy import move_up
from qrt.compiler.memory.coalescing import Homes
from qrt.compiler.memory.tight_arena import TightArena
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.standalone.kernel import DirectKernel
from qrt.compiler.standalone.module import Module
from qrt.compiler.steps import Step


class KernelCall(NamedTuple):
    kernel: str
    arguments: Sequence[Buffer]


class Calls:
    def __init__(self, module: Module, target: Target, extents: Buffer) -> None:
        self._module, self._target, self._extents = module, target._replace(threads=1), extents
        self.by_step: dict[Step, KernelCall] = {}
        self.scratch: dict[Step, Buffer] = {}

    def add(self, op: Op) -> None:
        op.emit(kernel := DirectKernel(self._target, self._extents))
        name, arguments = self._module.add_kernel(op.kind, kernel), list(kernel.arguments)
        if kernel.scratch_bytes:
            self.scratch[op] = Buffer(U8, kernel.scratch_bytes)
            arguments.append(self.scratch[op])
        self.by_step[op] = KernelCall(name, arguments)

    def with_detours(
        self, steps: Sequence[Step], arena: TightArena, homes: Homes
    ) -> Iterator[Step]:
        """Point calls at where the arena has them write, and add the steps that move that up."""
        for step in steps:
            yield step
            for buffer, detour in arena.detours.get(step, {}).items():
                kernel, arguments = self.by_step[step]
                arguments = [detour if homes.get(x, x) is buffer else x for x in arguments]
                self.by_step[step] = KernelCall(kernel, arguments)
                source, target = (View.whole(x, (x.size,)) for x in (detour, buffer))
                self.add(move := Routine(move_up, [source], [target]))
                yield move
