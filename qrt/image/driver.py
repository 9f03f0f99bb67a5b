"""The native loop that calls a program's kernels, and the threads that share their work.

Workers are Python threads inside a native call, which needs neither the GIL nor a platform's
thread API. Each has a mailbox. For a step in several parts, the running thread posts the step to
the mailboxes, does the first part, and then takes back whatever no worker has started. So a
worker that is asleep or has lost its core costs nothing but its help.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator

import numpy as np

from qrt.jit import compiler
from qrt.jit.ir.builder import BOOL, I64, Builder, Index, Pointer, Value
from qrt.jit.targets import Isa
from qrt.plan.memory import allocate

STEP = np.dtype(
    [(name, I64) for name in ("kernel", "arguments", "begin", "end", "parts", "scratch", "pitch")]
)
"""Part p of a step does its share of [begin, end), with scratch memory at scratch + p * pitch."""

MOST_THREADS = 64

_LINE = 16  # words between mailboxes, so that no two share a cache line or its neighbour
_TAKEN = 1  # set in a posted address while its worker is at it
_SPINS_PER_YIELD = 1024  # some tens of microseconds
_YIELDS_BEFORE_PARKING = 8

# The board's first line has the flag that a run holds the workers, and the address of the
# function that yields the core. Line p is the mailbox for part p.
_HELD, _YIELD = 0, 1


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Code(Builder):
    def __init__(self, isa: Isa) -> None:
        super().__init__()
        self.isa, self.board = isa, Pointer(self, "%board", I64)

    def at(self, address: Index) -> Pointer:
        return Pointer(self, self.name(f"inttoptr {address} to ptr"), I64)

    def field(self, step: Index, name: str) -> Value:
        return (self.at(step) + (STEP.names or ()).index(name)).load()

    def peek(self, word: Pointer) -> Value:
        return self.value(f"load atomic i64, {word} acquire, align 8", I64)

    def post(self, word: Pointer, value: Index) -> None:
        self.line(f"store atomic {self.alike(value)[0]}, {word} release, align 8")

    def exchange(self, word: Pointer, expected: Index, value: Index) -> Value:
        old, new = self.alike(expected, value)
        pair = self.name(f"cmpxchg {word}, {old}, {new} acq_rel acquire")
        return self.value(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)

    def do_part(self, step: Index, part: Index, parts: Index) -> None:
        begin = self.field(step, "begin")
        span = self.field(step, "end") - begin
        first, last = (begin + span * at / parts for at in (part, part + 1))
        scratch = self.at(self.field(step, "scratch") + self.field(step, "pitch") * part)
        kernel, arguments = (self.at(self.field(step, name)) for name in ("kernel", "arguments"))
        self.line(f"call void {kernel.base}({arguments}, {first}, {last}, {scratch})")

    def spin(self, count: Value) -> None:
        """Wait a moment. Now and then, offer the core to whoever else wants it."""
        self.isa.pause(self)
        with self.when((count & _SPINS_PER_YIELD - 1).equals(_SPINS_PER_YIELD - 1)):
            self.line(f"call i32 {self.at((self.board + _YIELD).load()).base}()")

    def steps(self) -> Iterator[Index]:
        return self.range(Value(self, "%first", I64), Value(self, "%last", I64), STEP.itemsize)


def _run_alone(k: _Code) -> None:
    for step in k.steps():
        k.do_part(step, 0, 1)


def _run_together(k: _Code) -> None:
    holds_workers = k.exchange(k.board + _HELD, 0, 1)
    with k.when(~holds_workers):
        _run_alone(k)
    with k.when(holds_workers):
        for step in k.steps():
            parts = k.field(step, "parts")
            with k.when(parts > 1):
                for part in k.range(1, parts):
                    k.post(k.board + part * _LINE, step)
            k.do_part(step, 0, parts)
            with k.when(parts > 1):
                for part in k.range(1, parts):
                    _collect(k, step, part, parts)
        k.post(k.board + _HELD, 0)


def _collect(k: _Code, step: Index, part: Index, parts: Value) -> None:
    mailbox = k.board + part * _LINE
    with k.when(k.peek(mailbox).equals(step)), k.when(k.exchange(mailbox, step, 0)):
        k.do_part(step, part, parts)
    spins = [k.constant(0, I64)]
    with k.repeat(spins) as again:
        busy = k.peek(mailbox).differs(0)
        with k.when(busy):
            k.spin(spins[0])
        spins[0] += 1
        again(busy)


def _serve(k: _Code) -> None:
    """Returns once no run has been under way for a while."""
    part = Value(k, "%part", I64)
    mailbox, idle = k.board + part * _LINE, [k.constant(0, I64)]
    with k.repeat(idle) as again:
        step = k.peek(mailbox)
        with k.when(step.equals(0)):
            k.spin(idle[0])
        with k.when(step.differs(0)), k.when(k.exchange(mailbox, step, step | _TAKEN)):
            k.do_part(step, part, k.field(step, "parts"))
            k.post(mailbox, 0)
        idle[0] = step.equals(0).select(idle[0] + 1, 0)
        again((idle[0] < _SPINS_PER_YIELD * _YIELDS_BEFORE_PARKING) | k.peek(k.board).differs(0))


class Driver:
    """There is one for the process, whose workers help one run at a time."""

    def __init__(self, isa: Isa) -> None:
        self._library = compiler.load(_driver_text(isa), isa)
        word = ctypes.c_int64
        self.run_alone = self._function("run_alone", word, word)
        self._run_together = self._function("run_together", word, word, word)
        self._serve = self._function("serve", word, word)
        self._board = allocate(MOST_THREADS * _LINE * I64.itemsize).view(I64)
        self._address = self._board.ctypes.data
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def run_together(self, threads: int, first: ctypes.c_int64, last: ctypes.c_int64) -> None:
        if threads > self._awake:
            self._wake(threads)
        self._run_together(first, last, self._address)

    def _function(self, name: str, *parameters: type) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *parameters)(self._library.address(name))

    def _forget_workers(self) -> None:
        """Threads do not survive a fork."""
        self._lock = threading.Lock()
        self._alarms: dict[int, threading.Semaphore] = {}
        self._serving: set[int] = set()
        self._awake = 1  # the workers of all parts below this one are serving
        self._board[:] = 0
        self._board[_YIELD] = ctypes.cast(_yield_function(), ctypes.c_void_p).value

    def _wake(self, threads: int) -> None:
        with self._lock:
            for part in set(range(1, threads)) - self._serving:
                if part not in self._alarms:
                    alarm = threading.Semaphore(0)
                    worker = threading.Thread(None, self._work, f"qrt-{part}", (part, alarm))
                    worker.daemon = True
                    try:
                        worker.start()
                    except RuntimeError:  # The system has no more threads: the others do its part.
                        continue
                    self._alarms[part] = alarm
                self._serving.add(part)
                self._alarms[part].release()
            self._awake = threads

    def _work(self, part: int, alarm: threading.Semaphore) -> None:
        while alarm.acquire():
            self._serve(part, self._address)
            with self._lock:
                self._serving.discard(part)
                self._awake = min(self._awake, part)


@functools.cache
def driver(isa: Isa) -> Driver:
    return Driver(isa)


def _driver_text(isa: Isa) -> str:
    functions, declarations = {}, set[str]()
    for header, write in (
        ("void @run_alone(i64 %first, i64 %last)", _run_alone),
        ("void @run_together(i64 %first, i64 %last, ptr %board)", _run_together),
        ("void @serve(i64 %part, ptr %board)", _serve),
    ):
        code = _Code(isa)
        write(code)
        functions[header] = code.body()
        declarations.update(code.declarations.values())
    return compiler.module_text(functions, declarations)


def _yield_function() -> ctypes._NamedFuncPointer:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield
