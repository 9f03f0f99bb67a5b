"""Whether this process can compile for itself, and the lock that it holds to do so."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

from qrt import on_demand
from qrt.bundle.target import Target
from qrt.executable import warn_of_fallback

if TYPE_CHECKING:
    from qrt.compiler import libllvm
else:
    libllvm = on_demand.Module("qrt.compiler.libllvm")

LLVMLITE_RELEASE = "0.50"
"""The one that pyproject.toml asks for. With another, an unknown intrinsic may end the process."""

compiling = on_demand.lock_that_forks_wait_for()
"""Apart from `on_demand.planning`, so that a compile in the background holds up no planning."""

on_compile: list[Callable[[], None]] = []
"""Each is called before a compile that a run has to wait for."""


def jit_target() -> Target | None:
    """None where the JIT cannot run. It imports no LLVM, so `llvm_serves` has the last word."""
    return Target.host() if _is_installed() else None


@functools.cache
def _is_installed() -> bool:
    with on_demand.planning:
        return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def llvm_serves() -> bool:
    if problem := llvm_problem():
        warn_of_fallback(problem)
    return not problem


def llvm_problem() -> str | None:
    """Why nothing can be compiled here, with the way out."""
    way_out = f'pip install --force-reinstall "llvmlite=={LLVMLITE_RELEASE}.*"'
    if not _is_installed():
        return f"llvmlite is not installed. For the compiler: {way_out}"
    try:
        version = on_demand.module("llvmlite").__version__
        if not version.startswith(f"{LLVMLITE_RELEASE}."):
            return f"llvmlite {version} is installed. For the compiler: {way_out}"
        libllvm.functions()
    except Exception as error:  # Loading a native library fails in many ways.
        return f"llvmlite does not load ({error}). For the compiler: {way_out}"
    return None
