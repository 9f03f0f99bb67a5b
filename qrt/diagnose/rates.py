"""How fast this machine multiplies and reads, measured with the simplest native loops."""

from __future__ import annotations

import ctypes
import functools
import operator
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qrt.bundle.spaces import allocate
from qrt.bundle.target import ARCHITECTURES, Target
from qrt.compiler import llvm
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import I32, I64, U8, Pointer, Value
from qrt.compiler.kernels.products import dot_for
from qrt.compiler.targets import INSTRUCTION_SETS, Isa
from qrt.compiler.targets.portable import Dot
from qrt.executable import Executable
from qrt.host import CALLING_CONVENTION

_TRIALS = 7  # The fastest counts, since other work can only slow a loop down.
_DOTS_PER_TRIAL, _BYTES_PER_TRIAL = 6_000_000, 64 << 20  # a few milliseconds of each
_TILE_ROWS, _TILE_REGISTERS = 6, 2  # accumulators enough to hide any latency, in 16 registers
_LOADS_PER_ITERATION = 8
_LEAST_BYTES, _MOST_BYTES = 16 << 10, 256 << 20  # within any L1 cache, and beyond most last levels


class Rates:
    """Of all the threads together. Each is measured when it is first asked for."""

    def __init__(self, target: Target) -> None:
        self._target, self._threads = target, target.threads
        self._isa = INSTRUCTION_SETS[target.isa]
        self.multiply_adds_per_second: dict[str, float] = {}  # by the operands' type
        self.bytes_per_second: dict[int, float] = {}  # by the size of what is read repeatedly

    def arithmetic(self, dtype: np.dtype) -> float:
        dot, dots = dot_for(self._isa, dtype), _TILE_ROWS * _TILE_REGISTERS
        name = dot.half.value if dot.half else dtype.name
        if name not in self.multiply_adds_per_second:
            if self._isa.matrix_dot and dtype.itemsize == 1:
                dot = self._isa.matrix_dot
            count = _DOTS_PER_TRIAL // dots
            seconds = self._time(functools.partial(_multiply, self._isa, dot), _LEAST_BYTES, count)
            work = self._threads * count * dots * self._isa.lanes * dot.depth * dot.pixels
            self.multiply_adds_per_second[name] = work / seconds
        return self.multiply_adds_per_second[name]

    def memory(self, working_set: int) -> float:
        """For the power of two below it, which fits the same caches or faster ones."""
        size = min(1 << (max(working_set, _LEAST_BYTES).bit_length() - 1), _MOST_BYTES)
        if size not in self.bytes_per_second:
            step = _LOADS_PER_ITERATION * self._isa.vector_bytes
            share = max(size // (self._threads * step), 1) * step
            count = max(_BYTES_PER_TRIAL // share, 1)
            seconds = self._time(functools.partial(_read, self._isa, share), share, count)
            self.bytes_per_second[size] = self._threads * share * count / seconds
        return self.bytes_per_second[size]

    def _time(
        self, write: Callable[[Builder, Pointer, Value], None], nbytes: int, count: int
    ) -> float:
        """The seconds in which every thread repeats a loop `count` times, on memory of its own."""
        code = Builder(ARCHITECTURES[self._target.architecture])
        write(code, Pointer(code, "%data", U8), Value(code, "%count", I64))
        header = f"{CALLING_CONVENTION} void @loop(ptr %data, i64 %count)"
        module = llvm.module_text({header: code.body()}, code.declarations.values())
        compiled = llvm.compile([module], self._target.architecture, self._target.features)
        executable = Executable(compiled.text)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        loop = prototype(executable.address + compiled.symbols["loop"])
        blocks = [allocate(nbytes) for _ in range(self._threads)]
        for block in blocks:
            block[:] = 0  # Pages that were never written would all be one page of zeros.

        def trial(pool: ThreadPoolExecutor) -> float:
            start = time.perf_counter()
            others = [pool.submit(loop, block.ctypes.data, count) for block in blocks[1:]]
            loop(blocks[0].ctypes.data, count)
            for other in others:
                other.result()
            return time.perf_counter() - start

        with ThreadPoolExecutor(self._threads) as pool:
            return min(trial(pool) for _ in range(_TRIALS))


def _multiply(isa: Isa, dot: Dot, code: Builder, data: Pointer, count: Value) -> None:
    """A product's tile. Its operands' addresses vary, or LLVM would take work out of the loop."""
    width, stride = isa.lanes * dot.depth, isa.vector_bytes
    sums = [
        (data + at * stride).view(dot.accumulator_type).load(isa.lanes * dot.pixels)
        for at in range(_TILE_ROWS * _TILE_REGISTERS)
    ]
    for iteration in code.range(0, count, 1, sums):
        first = data + (iteration & stride)
        weights = [
            (first + at * stride).view(dot.weight_type).load(width) for at in range(_TILE_REGISTERS)
        ]
        for row in range(_TILE_ROWS):
            x = (
                (first + (_TILE_REGISTERS + row) * stride)
                .view(dot.input_type)
                .load(width // dot.pixels)
            )
            for at, factor in enumerate(weights, row * _TILE_REGISTERS):
                sums[at] = dot.accumulate(sums[at], x, factor)
    data.view(dot.accumulator_type).store(functools.reduce(operator.add, sums))


def _read(isa: Isa, nbytes: int, code: Builder, data: Pointer, count: Value) -> None:
    words, sums = data.view(I32), [code.constant(0, I32, isa.lanes)] * _LOADS_PER_ITERATION
    for _ in code.range(0, count, 1, sums):
        for start in code.range(0, nbytes // I32.itemsize, len(sums) * isa.lanes, sums):
            first = words + start
            sums[:] = [x + (first + at * isa.lanes).load(isa.lanes) for at, x in enumerate(sums)]
    words.store(functools.reduce(operator.add, sums))
