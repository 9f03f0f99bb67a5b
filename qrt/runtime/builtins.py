"""Native functions as Python builtins, which cost a sixth of a call through ctypes.

`qrt/compiler/builtin_code.py` has their code. It comes with the driver, so it needs no llvmlite.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from qrt.bundle.builtins import PYTHON_FUNCTIONS, TABLE_FIELDS, TABLE_OFFSET
from qrt.bundle.spaces import aligned

_IS_NUMPY_1 = np.__version__.startswith("1.")
_FASTCALL = 0x80  # METH_FASTCALL
_NAME, _COPY = b"qrt", "copy"
_NEW_LIKE_ARRAY = 277  # its place in NumPy's table of functions


def builtin(address: int) -> Callable[..., Any]:
    """The code must stay at that address. It trusts the number and the types of its arguments."""
    padding = bytes(TABLE_OFFSET - (_address_of(_NAME) - id(_NAME)))
    # A PyMethodDef must outlive its function, which nothing but the function's `self` does.
    holder = padding + _table() + _words(_address_of(_NAME), address, _FASTCALL, 0)
    definition = id(holder) + TABLE_OFFSET + len(_table())
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(definition, holder, None)


@functools.cache
def _table() -> bytes:
    fields = {name: _address_of(ctypes.pythonapi[name]) for name in PYTHON_FUNCTIONS}
    fields |= {
        "PyArray_NewLikeArray": _numpy_function(_NEW_LIKE_ARRAY),
        "memmove": _address_of(ctypes.memmove),
        "ndarray": id(np.ndarray),
        "Ellipsis": id(...),
        "'copy'": id(_COPY),
        "header_bytes": object.__basicsize__,
        "itemsize_offset": _itemsize_offset(),
    }
    return _words(*(fields[name] for name in TABLE_FIELDS))


def _itemsize_offset() -> int:
    """After the header come a pointer, four chars and an int, and in NumPy 2 a uint64."""
    offset = object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p) + 8
    return offset if _IS_NUMPY_1 else aligned(offset, 8) + 8


def _numpy_function(number: int) -> int:
    """As an extension finds it."""
    core = "core" if _IS_NUMPY_1 else "_core"
    capsule = sys.modules[f"numpy.{core}._multiarray_umath"]._ARRAY_API
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[number]


def _address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _words(*numbers: int) -> bytes:
    return np.array(numbers, np.uintp).tobytes()
