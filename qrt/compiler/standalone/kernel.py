"""Kernels that are called directly, by one thread."""

from __future__ import annotations

import math
from collections.abc import Iterator

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import Index
from qrt.graph.extents import capacities


class DirectKernel(Kernel):
    """It takes a pointer to each of its buffers, and does all of its work in one call."""

    def _address(self, argument: int) -> str:
        return f"%buffer{argument}"

    @property
    def parameters(self) -> str:
        names = [*map(self._address, range(len(self.arguments)))]
        names += ["%scratch"] if self.scratch_bytes else []
        return ", ".join(f"ptr {name}" for name in names)

    def share(self, *shape: int, cycles: float) -> Iterator[list[Index]]:
        """Nested loops, since a small core divides slowly."""
        self.cycles += math.prod(capacities(shape)) * cycles
        return self._grid(shape)

    def _grid(self, shape: tuple[int, ...]) -> Iterator[list[Index]]:
        if not shape:
            yield []
            return
        for at in self.range(0, shape[0]):
            yield from ([at, *inner] for inner in self._grid(shape[1:]))
