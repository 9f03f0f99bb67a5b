"""Machine code in memory that can run. No page is ever writable and executable at once."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import warnings

import numpy as np

_PAGE_EXECUTE_READ = 0x20


class Executable:
    """The code stays at `address` for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        size = len(code) + -len(code) % mmap.PAGESIZE or mmap.PAGESIZE
        if sys.platform == "win32":
            self._memory = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE)
        else:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self._memory.write(code)
        self.address = np.frombuffer(self._memory, np.uint8).ctypes.data
        _protect(ctypes.c_void_p(self.address), ctypes.c_size_t(size))


def _protect(start: ctypes.c_void_p, size: ctypes.c_size_t) -> None:
    """Linux brings the instruction cache up to date when a page becomes executable."""
    if sys.platform == "win32":
        system, old = ctypes.windll.kernel32, ctypes.c_ulong()
        if not system.VirtualProtect(start, size, _PAGE_EXECUTE_READ, ctypes.byref(old)):
            raise ctypes.WinError()
        system.FlushInstructionCache(ctypes.c_void_p(-1), start, size)  # of this process
        return
    system = ctypes.CDLL(None, use_errno=True)
    if system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "mprotect failed")
    if sys.platform == "darwin":
        system.sys_icache_invalidate(start, size)


@functools.cache
def is_allowed() -> bool:
    """A policy such as systemd's MemoryDenyWriteExecute may forbid generated code."""
    try:
        Executable(b"")
    except OSError:
        warnings.warn(
            "this process may not make memory executable, so qrt runs its slower NumPy kernels",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True
