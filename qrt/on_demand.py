"""Importing on demand. A run from a cached Image needs no kernel, rule or compiler, so whatever
plans is imported by name, here, when it is first used.

PyInstaller sees only import statements. So each name also has one, under `if TYPE_CHECKING`.
"""

from __future__ import annotations

import functools
import importlib
import os
import threading
from types import ModuleType
from typing import Any

planning = threading.RLock()
"""Held to import, to plan and to compile. A fork waits for it: the child would otherwise inherit
Python's lock on a half-imported module, or LLVM's, from a thread that it does not have."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=planning.acquire, after_in_parent=planning.release, after_in_child=planning.release
    )


@functools.cache
def module(name: str) -> ModuleType:
    with planning:
        return importlib.import_module(name)


class Module:
    """Stands in for a module, which it imports when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(module(self._name), attribute)
