"""Native functions as Python builtins, which cost a sixth of a call through ctypes.

`qrt/compiler/builtin_code.py` has their code. It comes with the driver, so it needs no llvmlite.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_void_p, py_object
from typing import Any

import numpy as np

from qrt.bundle.builtins import PYTHON_FUNCTIONS, TABLE_FIELDS, TABLE_OFFSET
from qrt.bundle.spaces import aligned

_IS_NUMPY_1 = np.__version__.startswith("1.")
_FASTCALL = 0x80  # METH_FASTCALL
_COPY = "copy"
_NEW_LIKE_ARRAY = 277  # its place in NumPy's table of functions


def builtin(name: str, address: int, owner: object) -> Callable[..., Any]:
    """`owner` keeps the code at that address, and is never freed.

    A daemon thread may be in the code after the interpreter has cleared all that it holds.
    """
    c_name = name.encode()
    definition = _words(_address_of(c_name), address, _FASTCALL, 0)  # a PyMethodDef
    kept = owner, c_name, definition, _COPY
    _python_function("Py_IncRef", None, py_object)(kept)
    new = _python_function("PyCFunction_NewEx", py_object, c_char_p, py_object, c_void_p)
    return new(definition, _table(), None)


@functools.cache
def _table() -> bytes:
    """Each builtin's `self`."""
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
    bytes_header = _address_of(any_bytes := b"any") - id(any_bytes)
    return bytes(TABLE_OFFSET - bytes_header) + _words(*(fields[name] for name in TABLE_FIELDS))


def _itemsize_offset() -> int:
    """After the header come a pointer, four chars and an int, and in NumPy 2 a uint64."""
    offset = object.__basicsize__ + ctypes.sizeof(c_void_p) + 8
    return offset if _IS_NUMPY_1 else aligned(offset, 8) + 8


def _numpy_function(number: int) -> int:
    """As an extension finds it."""
    core = "core" if _IS_NUMPY_1 else "_core"
    capsule = sys.modules[f"numpy.{core}._multiarray_umath"]._ARRAY_API
    unwrap = _python_function("PyCapsule_GetPointer", ctypes.POINTER(c_void_p), py_object, c_char_p)
    return unwrap(capsule, None)[number]


def _python_function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """The attributes of `ctypes.pythonapi` are shared, and other libraries set their types."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, c_void_p).value or 0


def _words(*numbers: int) -> bytes:
    return np.array(numbers, np.uintp).tobytes()
