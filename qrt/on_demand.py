"""Importing on demand. A run from a cached Image needs no kernel, rule or compiler, so whatever
plans is imported by name, here, when it is first used.

PyInstaller sees only import statements. So each name also has one, under `if TYPE_CHECKING`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any


def lock_that_forks_wait_for() -> threading.RLock:
    """A child must not inherit work that is half done, from a thread that it does not have."""
    lock = threading.RLock()

    def release() -> None:
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have ended the wait.
            lock.release()

    if hasattr(os, "register_at_fork"):
        renew = lock._at_fork_reinit  # type: ignore[attr-defined]
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=renew)
    return lock


# Not `planning`: an import may finish a class while a thread that plans waits for that import.
# It comes first, because a fork takes the latest locks first, and planning takes this one.
_finishing_class = lock_that_forks_wait_for()

planning = lock_that_forks_wait_for()
"""Held to import and to plan."""

_has_frozen_objects = False


def _program_freezes() -> bool:
    """Counting frozen objects walks through them all, so a yes is remembered."""
    global _has_frozen_objects
    _has_frozen_objects = _has_frozen_objects or gc.get_freeze_count() > 0
    return _has_frozen_objects


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For imports, which keep what they make. Searching it for garbage is a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not _program_freezes():  # A program's own frozen objects must stay so.
            # This makes them old at once. Otherwise the next collections would search them all.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@functools.cache
def module(name: str) -> ModuleType:
    with planning, collector_paused():
        return importlib.import_module(name)


class Module:
    """Stands in for a module, which it imports when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(module(self._name), attribute)


if TYPE_CHECKING:
    from dataclasses import dataclass as dataclass
else:

    def dataclass(**options):
        """`dataclasses.dataclass`, put off until the class has its first instance.

        Generating the methods takes half a millisecond, and a model uses few of the many Params.
        It is not for public classes: until then it has no fields, which a plain dataclass would
        fail to inherit, and `inspect.signature` never shows them.
        """

        def put_off(cls):
            _unfinished[cls] = options
            cls.__new__ = staticmethod(_new_instance)
            return cls

        return put_off


_unfinished: dict[type, dict[str, bool]] = {}


def _new_instance(cls: type, /, *_args: object, **_kwargs: object) -> object:
    if not _unfinished.keys().isdisjoint(cls.__mro__):
        with _finishing_class:
            for base in filter(_unfinished.__contains__, reversed(cls.__mro__)):
                # An attempt that Ctrl-C ended may have left these, and dataclass would refuse them.
                for name in {"__setattr__", "__delattr__"} & vars(base).keys():
                    delattr(base, name)
                dataclasses.dataclass(**_unfinished[base])(base)
                del _unfinished[base]
    return object.__new__(cls)
