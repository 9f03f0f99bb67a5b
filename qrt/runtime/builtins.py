"""Native functions as Python builtins, which cost a sixth of a call through ctypes.

`qrt/compiler/builtin_code.py` has their code. It comes with the driver, so it needs no llvmlite.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from qrt.bundle.builtins import PYTHON_FUNCTIONS, TABLE_FIELDS, TABLE_OFFSET

Fill = Callable[[tuple[np.ndarray, ...], tuple[Any, ...]], bool]

_FASTCALL = 0x80  # METH_FASTCALL
_NAME = b"qrt"


def fill(targets: tuple[np.ndarray, ...], values: tuple[Any, ...]) -> bool:
    """Copy each value into its target, or stop at one that is no array of that shape and type.

    The driver has this as a builtin. For that, a target holds no objects, and has no gaps along its
    last axis.
    """
    if len(values) != len(targets):
        return False
    for target, x in zip(targets, values):
        if type(x) is not np.ndarray or x.shape != target.shape or x.dtype != target.dtype:
            return False
        target[...] = x
    return True


def builtin(address: int) -> Callable[..., Any]:
    """The code must stay at that address. It trusts the number and the types of its arguments."""
    fields = {name: _address_of(getattr(ctypes.pythonapi, name)) for name in PYTHON_FUNCTIONS}
    fields |= {
        "memmove": _address_of(ctypes.memmove),
        "ndarray": id(np.ndarray),
        "Ellipsis": id(...),
        "header_bytes": object.__basicsize__,
    }
    table = _words(*(fields[name] for name in TABLE_FIELDS))
    padding = bytes(TABLE_OFFSET - (_address_of(_NAME) - id(_NAME)))
    # A PyMethodDef must outlive its function, which nothing but the function's `self` does.
    holder = padding + table + _words(_address_of(_NAME), address, _FASTCALL, 0)
    definition = id(holder) + TABLE_OFFSET + len(table)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(definition, holder, None)


def _address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _words(*numbers: int) -> bytes:
    return np.array(numbers, np.uintp).tobytes()
