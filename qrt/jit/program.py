"""Ops, compiled together and bound to their memory."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qrt.jit import compiler, memory
from qrt.jit.builder import I64
from qrt.jit.driver import MOST_THREADS, STEP, driver, usable_cores
from qrt.jit.isa import Isa, available
from qrt.jit.kernel import PARAMETERS, SHARE_BITS, Kernel, Op
from qrt.jit.memory import SLACK, Buffer

CYCLES_PER_PART = 4_000
"""Less work than this does not repay handing it to another core."""

CYCLES_FOR_THREADS = 500_000
"""Unless threads are asked for, a run shorter than this does not repay waking them."""

CYCLES_PER_CALL = 200_000_000
"""A longer run returns to Python in between, which lets Ctrl-C through."""

DEFAULT_MOST_THREADS = 4


class Program:
    def __init__(
        self, ops: Sequence[Op], arena: Mapping[Buffer, np.ndarray], isa: Isa, threads: int | None
    ) -> None:
        """`arena` has the memory of every buffer that is neither a constant nor state."""
        cores = min(threads or DEFAULT_MOST_THREADS, usable_cores(), MOST_THREADS)
        kernels, bodies, names = [Kernel(isa, cores) for _ in ops], dict[str, str](), []
        self._memory = _Memory(arena)
        for op, kernel in zip(ops, kernels):
            op.emit(kernel)
            names.append(bodies.setdefault(kernel.finish(), f"k{len(bodies)}"))
            self._memory.bind(kernel)
        if threads is None and sum(kernel.cycles for kernel in kernels) < CYCLES_FOR_THREADS:
            cores = 1
        functions = {f"void @{name}{PARAMETERS}": body for body, name in bodies.items()}
        declarations = {line for kernel in kernels for line in kernel.declarations.values()}
        self._library = compiler.load(compiler.module_text(functions, declarations), isa)
        self._driver = driver(available()[0])

        pitch = max(kernel.scratch_bytes for kernel in kernels)
        pitch += pitch and SLACK
        self._scratch = memory.allocate(pitch * cores)
        rows, self._cycles, self._first_rows = [], [], {}
        for op, kernel, name, arguments in zip(ops, kernels, names, self._memory.arguments):
            pieces = min(math.ceil(kernel.cycles / CYCLES_PER_CALL), kernel.tasks) or 1
            parts = max(min(cores, int(kernel.cycles / CYCLES_PER_PART), kernel.tasks), 1)
            self._first_rows[op] = range(len(rows), len(rows) + pieces)
            edges = [(piece << SHARE_BITS) // pieces for piece in range(pieces + 1)]
            for begin, end in itertools.pairwise(edges):
                function, scratch = self._library.address(name), self._scratch.ctypes.data
                rows.append((function, arguments.ctypes.data, begin, end, parts, scratch, pitch))
                self._cycles.append(kernel.cycles / pieces)
        self._steps = np.array(rows, STEP)

    def calls(self, first: Op, last: Op) -> list[Callable[[], None]]:
        """What runs the Ops from `first` through `last`. It is one call unless they take long."""
        start, stop = self._first_rows[first].start, self._first_rows[last].stop
        calls, cycles = [], 0.0
        for row in range(start, stop):
            cycles += self._cycles[row]
            if cycles >= CYCLES_PER_CALL or row == stop - 1:
                calls.append(self._call(start, row + 1))
                start, cycles = row + 1, 0.0
        return calls

    def _call(self, start: int, stop: int) -> Callable[[], None]:
        steps = self._steps[start:stop]
        bounds = [ctypes.c_int64(steps.ctypes.data + at) for at in (0, steps.nbytes)]
        if (threads := int(steps["parts"].max())) > 1:
            return functools.partial(self._driver.run_together, *bounds, threads)
        return functools.partial(self._driver.run_alone, *bounds)


class _Memory:
    """The addresses that each kernel takes, and whatever must live for them to stay valid."""

    def __init__(self, arena: Mapping[Buffer, np.ndarray]) -> None:
        self._arena = arena
        self._held: list[np.ndarray] = []
        self._addresses: dict[Buffer, int] = {}
        self.arguments: list[np.ndarray] = []

    def bind(self, kernel: Kernel) -> None:
        self.arguments.append(np.array([*map(self._address, kernel.arguments)], I64))
        kernel.lines.clear()

    def _address(self, buffer: Buffer) -> int:
        if buffer not in self._addresses:
            array = self._arena[buffer] if buffer.data is None else buffer.data
            if buffer.data is not None and not buffer.in_place:
                array = memory.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
                array[...] = buffer.data
                buffer.data = array
            self._held.append(array)
            self._addresses[buffer] = array.ctypes.data
        return self._addresses[buffer]
