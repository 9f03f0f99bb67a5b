"""What the driver's Python builtins and the process that loads them agree on.

Their code calls nothing by name. A builtin's `self` is a bytes object with a table of the
addresses that it needs, which are of CPython's stable ABI, of NumPy's, and of the C library.
"""

TABLE_OFFSET = 64
"""From the address of `self`. The header of an object is shorter than this in every build."""

PYTHON_FUNCTIONS = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "Py_DecRef", "PyErr_BadArgument"),
    *("PyLong_AsVoidPtr", "PyLong_FromSsize_t", "PyBool_FromLong"),
    *("PyTuple_Size", "PyTuple_GetItem"),
    *("PyObject_RichCompareBool", "PyObject_SetItem", "PyObject_GetAttr", "PyObject_CallNoArgs"),
)

TABLE_FIELDS = (
    *(*PYTHON_FUNCTIONS, "PyArray_NewLikeArray", "memmove"),
    *("ndarray", "Ellipsis", "'copy'"),  # objects
    "header_bytes",  # of any object. Its last word is the object's class.
    "itemsize_offset",  # in a dtype
)
"""Each is as wide as an address."""
