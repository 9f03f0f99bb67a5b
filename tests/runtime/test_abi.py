"""What the builtins assume of CPython and NumPy, against the headers of the installed ones."""

import ctypes
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from qrt.bundle.builtins import PYTHON_FUNCTIONS, TABLE_OFFSET
from qrt.compiler import builtin_code as code
from qrt.runtime import builtins

WORD, HEADER = ctypes.sizeof(ctypes.c_void_p), object.__basicsize__
PYTHON_HEADERS, NUMPY_HEADERS = Path(sysconfig.get_path("include")), Path(np.get_include())
C_NAMES = {"ndim": "nd", "shape": "dimensions", "dtype": "descr"}

PRELUDE = """
#include <Python.h>
#include <stddef.h>
#define NPY_TARGET_VERSION NPY_API_VERSION
#include <numpy/ndarraytypes.h>
#define FIELD(type, name, offset, size) \\
    (offsetof(type, name) == offset && sizeof(((type *)0)->name) == size)
"""


def assumptions():
    for at, name in enumerate(code._ARRAY_FIELDS):
        offset, size = HEADER + at * WORD, 4 if name in code._INT_FIELDS else WORD
        yield f"FIELD(PyArrayObject_fields, {C_NAMES.get(name, name)}, {offset}, {size})"
    for at, name in enumerate(["ml_name", "ml_meth", "ml_flags", "ml_doc"]):
        yield f"offsetof(PyMethodDef, {name}) == {at * WORD}"
    yield f"FIELD(PyObject, ob_type, {HEADER + code._CLASS_FIELD * WORD}, {WORD})"
    yield f"FIELD(PyArray_Descr, kind, {HEADER + code._KIND_FIELD * WORD}, 1)"
    yield f"offsetof(PyArray_Descr, elsize) == {builtins._itemsize_offset()}"
    yield f"offsetof(PyBytesObject, ob_sval) <= {TABLE_OFFSET}"
    yield f"offsetof(PyBytesObject, ob_sval) % {WORD} == 0"
    yield f"sizeof(npy_intp) == {WORD} && sizeof(Py_ssize_t) == {WORD}"
    yield f"NPY_ARRAY_C_CONTIGUOUS == {code._C_CONTIGUOUS}"
    yield f"NPY_ARRAY_WRITEABLE == {code._WRITEABLE}"
    yield f"Py_EQ == {code._EQUAL} && METH_FASTCALL == {builtins._FASTCALL} && NPY_CORDER == 0"
    yield from (f"sizeof(&{name})" for name in PYTHON_FUNCTIONS)


@pytest.mark.skipif(
    not (shutil.which("cc") and (PYTHON_HEADERS / "Python.h").exists()),
    reason="needs a C compiler and Python's headers",
)
def test_offsets_and_constants():
    source = PRELUDE + "".join(f'_Static_assert({x}, "{x}");\n' for x in assumptions())
    command = ["cc", "-fsyntax-only", f"-I{PYTHON_HEADERS}", f"-I{NUMPY_HEADERS}", "-xc", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_numpys_function_and_its_place_in_the_table():
    header = (NUMPY_HEADERS / "numpy" / "__multiarray_api.h").read_text()
    pattern = r"#define PyArray_NewLikeArray\b.*?\(\*\)\((.*?)\).*?PyArray_API\[(\d+)\]"
    parameters, place = re.search(pattern, header, re.DOTALL).groups()
    assert parameters == "PyArrayObject *, NPY_ORDER, PyArray_Descr *, int"
    assert int(place) == builtins._NEW_LIKE_ARRAY


def test_no_type_whose_bytes_are_moved_holds_references():
    types = [np.dtype(letter) for letter in np.typecodes["All"]]
    types += [np.dtype("i1,O"), *([] if builtins._IS_NUMPY_1 else [np.dtype("T")])]
    assert {x.kind for x in types if x.kind >= "a"} == set("biufcm")
    assert all(x.kind < "a" for x in types if x.hasobject)
