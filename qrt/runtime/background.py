"""A compile that no run waits for."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
from collections.abc import Callable

from qrt.errors import Error
from qrt.runtime.bundles import Unlinked


class BackgroundCompile(threading.Thread):
    """Once it is no longer alive, it has a result unless it failed or a fork left it behind."""

    def __init__(self, compile: Callable[[], Unlinked]) -> None:
        super().__init__(name="qrt-background", daemon=True)
        self._compile = compile
        self.result: Unlinked | None = None

    def run(self) -> None:
        with contextlib.suppress(Error, MemoryError):  # The plan that serves goes on serving.
            self.result = self._compile()


def running() -> list[BackgroundCompile]:
    return [thread for thread in threading.enumerate() if isinstance(thread, BackgroundCompile)]


@atexit.register
def _abandon() -> None:
    """The process should not wait for a compile, and must not unload LLVM under one.

    The exception ends it at its next line of Python, as Ctrl-C ends one in the main thread.
    """
    threads = [thread for thread in running() if thread.is_alive()]
    for thread in threads:
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
    for thread in threads:
        thread.join()
