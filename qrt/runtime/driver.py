"""The process's copy of the native loop that walks a table of steps, and its worker threads.

Workers are Python threads inside a native call, which needs neither the GIL nor a platform's
thread API. `qrt/compiler/driver_code.py` has the native side.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from qrt import host
from qrt.bundle.image import Code
from qrt.bundle.spaces import zeros
from qrt.bundle.table import BOARD_CONTEXT, BOARD_LINE, BOARD_YIELD, MOST_THREADS
from qrt.executable import Executable
from qrt.runtime import copying
from qrt.runtime.builtins import builtin


class Driver:
    """It lasts as long as the process. Its workers help one run at a time."""

    def __init__(self, code: Code) -> None:
        self._executable = Executable(code.text)
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
        start, entry = self._executable.address, host.CALLING_CONVENTION
        self.run, self.fill, self.copy = (
            builtin(name, start + code.symbols[f"builtin_{name}_{entry}"], self)
            for name in ("run", "fill", "copy")
        )
        self._serve = function(start + code.symbols[f"serve_{entry}"])
        self._board = zeros(((1 + MOST_THREADS) * BOARD_LINE,), np.dtype(np.int64))
        self.board = self._board.ctypes.data
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def run_on_threads(self, threads: int, context: int, row: int) -> int:
        if threads > self._awake:
            self._wake(threads)
        return self.run(context, row)

    def _forget_workers(self) -> None:
        """Threads do not survive a fork."""
        self._lock = threading.Lock()
        self._workers: dict[int, _Worker] = {}
        self._serving: set[int] = set()
        self._awake = 1  # the workers of all parts below this one are serving
        self._board[:] = 0
        self._board[BOARD_YIELD] = ctypes.cast(_yield_function(), ctypes.c_void_p).value

    def _wake(self, threads: int) -> None:
        with self._lock:
            for part in set(range(1, threads)) - self._serving:
                if part not in self._workers:
                    try:
                        self._workers[part] = _Worker(part, self._work)
                    except RuntimeError:  # The system has no more threads: the others do its part.
                        continue
                self._workers[part].wake()  # first, since Ctrl-C may come in between
                self._serving.add(part)
            self._awake = threads

    def _work(self, part: int) -> None:
        """A run may begin while the worker, on its way to sleep, still waits for the GIL."""
        while True:
            self._serve(self.board, part)
            with self._lock:
                if not self._board[BOARD_CONTEXT]:
                    self._serving.discard(part)
                    self._awake = min(self._awake, part)
                    return


class _Worker(threading.Thread):
    """It does its work once each time that it is woken."""

    def __init__(self, part: int, work: Callable[[int], None]) -> None:
        import queue  # A run on one thread starts without it.

        super().__init__(name=f"qrt-{part}", daemon=True)
        self._part, self._work, self._alarms = part, work, queue.SimpleQueue[bool]()
        self.start()

    def run(self) -> None:
        while self._alarms.get():
            self._work(self._part)

    def wake(self) -> None:
        """On another core. Linux tends to choose the caller's, above all in a virtual machine.

        The cores are those that the caller or the main thread may use now, so a worker follows
        when the process is confined.
        """
        is_apart = self.native_id != threading.get_native_id()  # which a green thread is not
        if sys.platform == "linux" and self.native_id and is_apart:
            with contextlib.suppress(OSError):  # It may not choose.
                cores = os.sched_getaffinity(0) | os.sched_getaffinity(os.getpid())
                os.sched_setaffinity(self.native_id, cores - {_c_library().sched_getcpu()} or cores)
        self._alarms.put(True)


_drivers: dict[bytes, Driver] = {}  # `setdefault` is atomic, so racing threads need no lock


def driver(code: Code) -> Driver:
    """All the Bundles of one release and architecture have the same, and so share its workers."""
    shared = _drivers.get(code.text) or _drivers.setdefault(code.text, Driver(code))
    copying.fill, copying.copy = shared.fill, shared.copy
    return shared


def _yield_function() -> ctypes._NamedFuncPointer:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return _c_library().sched_yield


@functools.cache
def _c_library() -> ctypes.CDLL:
    """Its functions keep the GIL, which a waking worker would take."""
    return ctypes.PyDLL(None)
