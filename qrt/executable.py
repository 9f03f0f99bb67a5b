"""Machine code in memory that can run. No page is ever writable and executable at once."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import warnings
import weakref

import numpy as np

# Windows' MEM_COMMIT | MEM_RESERVE, MEM_RELEASE, PAGE_READWRITE and PAGE_EXECUTE_READ
_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
_ARM_CACHE_FLUSH = 0x0F0002  # the number of a system call of 32-bit Arm Linux


class Executable:
    """The code stays at `address` for as long as this object lives."""

    address: int

    def __init__(self, code: bytes) -> None:
        self._load(code, len(code) + -len(code) % mmap.PAGESIZE or mmap.PAGESIZE)

    if sys.platform == "win32":

        def _load(self, code: bytes, nbytes: int) -> None:
            """Not by mmap: a mapping there cannot gain rights that it was not created with."""
            system, size = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.c_size_t(nbytes)
            system.VirtualAlloc.restype = ctypes.c_void_p
            self.address = system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.address:
                raise MemoryError
            start = ctypes.c_void_p(self.address)
            release = weakref.finalize(self, system.VirtualFree, start, ctypes.c_size_t(), _RELEASE)
            release.atexit = False  # Other threads may be in the code until the process ends.
            ctypes.memmove(start, code, len(code))
            old_rights = ctypes.byref(ctypes.c_ulong())
            if not system.VirtualProtect(start, size, _EXECUTE_READ, old_rights):
                raise ctypes.WinError(ctypes.get_last_error())
            system.FlushInstructionCache(ctypes.c_void_p(-1), start, size)  # of this process

    else:

        def _load(self, code: bytes, nbytes: int) -> None:
            self._memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            self._memory.write(code)
            self.address = np.frombuffer(self._memory, np.uint8).ctypes.data
            start, size = ctypes.c_void_p(self.address), ctypes.c_size_t(nbytes)
            system = ctypes.CDLL(None, use_errno=True)
            if system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), "mprotect failed")
            # On x86 and on 64-bit Arm Linux, the instruction cache follows by itself.
            if sys.platform == "darwin":
                system.sys_icache_invalidate(start, size)
            elif sys.maxsize < 2**32 and os.uname().machine.startswith(("arm", "aarch64")):
                system.syscall(_ARM_CACHE_FLUSH, start, ctypes.c_void_p(self.address + nbytes), 0)


@functools.cache
def is_allowed() -> bool:
    """A policy such as systemd's MemoryDenyWriteExecute may forbid generated code."""
    if sys.implementation.name != "cpython":  # Generated code is called as its builtins are.
        warn_of_fallback("this Python is not CPython")
        return False
    try:
        Executable(b"")
    except OSError:
        warn_of_fallback("this process may not make memory executable")
        return False
    return True


def warn_of_fallback(cause: str) -> None:
    """For a JIT that is installed, but cannot serve."""
    message = f"qrt runs its slower NumPy kernels, since {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
