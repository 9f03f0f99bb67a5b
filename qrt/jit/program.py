"""Ops, compiled together and bound to their memory."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qrt.image.driver import MOST_THREADS, STEP, driver, usable_cores
from qrt.jit import compiler
from qrt.jit.ir.builder import I64
from qrt.jit.ir.kernel import PARAMETERS, SHARE_BITS, Kernel, Op
from qrt.jit.targets import Isa, available
from qrt.plan import memory
from qrt.plan.memory import SLACK, Buffer

CYCLES_PER_PART = 4_000
"""Less work than this does not repay handing it to another core."""

CYCLES_FOR_THREADS = 500_000
"""Unless threads are asked for, a run shorter than this does not repay waking them."""

CYCLES_PER_CALL = 200_000_000
"""A longer run returns to Python in between, which lets Ctrl-C through."""

KERNELS_PER_LIBRARY = 64
"""LLVM cannot be interrupted either, so it gets a large graph in pieces."""

DEFAULT_MOST_THREADS = 4


class Code:
    """The Ops' kernels, compiled. Equal kernels stand once."""

    def __init__(self, ops: Sequence[Op], isa: Isa, threads: int | None) -> None:
        self.threads = min(threads or DEFAULT_MOST_THREADS, usable_cores(), MOST_THREADS)
        self.kernels = {op: Kernel(isa, self.threads) for op in ops}
        bodies: dict[str, int] = {}
        numbers, declarations = {}, set[str]()
        for op, kernel in self.kernels.items():
            op.emit(kernel)
            numbers[op] = bodies.setdefault(kernel.finish(), len(bodies))
            declarations.update(kernel.declarations.values())
        if threads is None and sum(k.cycles for k in self.kernels.values()) < CYCLES_FOR_THREADS:
            self.threads = 1
        size = KERNELS_PER_LIBRARY
        functions = [(f"void @k{n}{PARAMETERS}", body) for body, n in bodies.items()]
        self.libraries = [
            compiler.load(compiler.module_text(dict(functions[at : at + size]), declarations), isa)
            for at in range(0, len(functions), size)
        ]
        self.addresses = {
            op: self.libraries[n // size].address(f"k{n}") for op, n in numbers.items()
        }
        self.driver = driver(available()[0])


class BoundCode:
    """Code bound to memory, as the table of steps that the driver walks."""

    def __init__(self, code: Code, arena: Mapping[Buffer, np.ndarray]) -> None:
        """`arena` has the memory of every buffer that is neither a constant nor state."""
        self._libraries, self._driver = code.libraries, code.driver
        self._arrays = dict(arena)  # which must live as long as their addresses are in use
        self._arguments: list[np.ndarray] = []
        pitch = max(kernel.scratch_bytes for kernel in code.kernels.values())
        pitch += pitch and SLACK
        self._scratch = memory.allocate(pitch * code.threads)
        scratch = self._scratch.ctypes.data, pitch
        steps: list[tuple[int, ...]] = []
        self._cycles: list[float] = []
        self._rows: dict[Op, range] = {}
        for op, kernel in code.kernels.items():
            self._arguments.append(np.array([*map(self._address, kernel.arguments)], I64))
            pieces = min(math.ceil(kernel.cycles / CYCLES_PER_CALL), kernel.tasks) or 1
            parts = min(code.threads, int(kernel.cycles / CYCLES_PER_PART), kernel.tasks) or 1
            self._rows[op] = range(len(steps), len(steps) + pieces)
            edges = [(piece << SHARE_BITS) // pieces for piece in range(pieces + 1)]
            function = code.addresses[op], self._arguments[-1].ctypes.data
            steps += [(*function, *share, parts, *scratch) for share in itertools.pairwise(edges)]
            self._cycles += [kernel.cycles / pieces] * pieces
        self._steps = np.array(steps, STEP)

    def _address(self, buffer: Buffer) -> int:
        if buffer not in self._arrays:
            assert buffer.data is not None
            if not buffer.in_place:
                copy = memory.allocate(buffer.data.nbytes).view(buffer.data.dtype)
                copy.reshape(buffer.data.shape)[...] = buffer.data
                buffer.data = copy
            self._arrays[buffer] = buffer.data
        return self._arrays[buffer].ctypes.data

    def calls(self, first: Op, last: Op) -> list[Callable[[], None]]:
        """What runs the Ops from `first` through `last`. It is one call unless they take long."""
        start, stop = self._rows[first].start, self._rows[last].stop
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
            return functools.partial(self._driver.run_together, threads, *bounds)
        return functools.partial(self._driver.run_alone, *bounds)
