"""The functions that each run calls from Python, written as builtins of CPython.

A call through ctypes, and checks and copies in Python, each take as long as a small model.
`qrt/runtime/builtins.py` makes Python's objects of them.
"""

from __future__ import annotations

from qrt.bundle.builtins import TABLE_FIELDS, TABLE_OFFSET
from qrt.bundle.target import ARCHITECTURES
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import I32, I64, U8, Pointer, Value, type_name

# The words after an array's header. NumPy compiles them into every extension, so they never move.
_ARRAY_FIELDS = ("data", "ndim", "shape", "strides", "base", "dtype", "flags")
_INT_FIELDS = ("ndim", "flags")
_CLASS_FIELD = -1  # of any object
_KIND_FIELD = 1  # of a dtype: a letter
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400  # flags
_EQUAL = 2  # Py_EQ

_MOST_BYTES_MOVED = 1 << 14
"""NumPy copies a larger array, since it lets other threads run meanwhile."""


class _Builtin(Builder):
    """A function of the form METH_FASTCALL. An object is its address, as an integer."""

    def __init__(self, architecture: str, convention: str) -> None:
        super().__init__(ARCHITECTURES[architecture])
        self._convention = convention

    def word(self, number: int) -> Value:
        return self.constant(number, self.index_type)

    def words_at(self, address: Value) -> Pointer:
        return Pointer(self, self.name(f"inttoptr {address} to ptr"), self.index_type)

    def arguments(self, count: int) -> list[Value]:
        """Any other number of them raises TypeError."""
        with self.when(Value(self, "%count", self.index_type).differs(count)):
            self.call_c("PyErr_BadArgument")
            self.leave(self.word(0))
        return [(Pointer(self, "%arguments", self.index_type) + at).load() for at in range(count)]

    def of_table(self, name: str) -> Value:
        table = Pointer(self, "%self", self.index_type, TABLE_OFFSET)
        return (table + TABLE_FIELDS.index(name)).load()

    def call_c(self, name: str, *arguments: Value) -> Value:
        """The result is a whole register, of which a C int is the low 32 bits."""
        function, result = self.words_at(self.of_table(name)), type_name(self.index_type)
        call = f"call {self._convention} {result} {function.base}({', '.join(map(str, arguments))})"
        return self.value(call, self.index_type)

    def status_of(self, name: str, *arguments: Value) -> Value:
        """Of a function whose int is negative if it has raised an exception, which is passed on."""
        status = self.call_c(name, *arguments).astype(I32)
        with self.when(status < 0):
            self.leave(self.word(0))
        return status

    def new(self, name: str, *arguments: Value) -> Value:
        """The same for a function that gives an object, or else null."""
        result = self.call_c(name, *arguments)
        with self.when(result.equals(0)):
            self.leave(result)
        return result

    def leave(self, result: Value) -> None:
        self.line(f"ret {result}")
        self._begin(self.fresh())  # which nothing reaches

    def fields_of(self, item: Value) -> Pointer:
        """The words after an object's header."""
        return self.words_at(item + self.of_table("header_bytes"))

    def of_array(self, array: Value, name: str) -> Value:
        field = self.fields_of(array) + _ARRAY_FIELDS.index(name)
        return (field.view(I32) if name in _INT_FIELDS else field).load().astype(self.index_type)

    def is_array(self, item: Value) -> Value:
        """A subclass does not count."""
        return (self.fields_of(item) + _CLASS_FIELD).load().equals(self.of_table("ndarray"))

    def has_flag(self, array: Value, flag: int) -> Value:
        return (self.of_array(array, "flags") & flag).differs(0)


def _run(k: _Builtin) -> Value:
    """`run(context, row)` is the driver's loop, during which other threads run. It trusts both."""
    context, row = (k.call_c("PyLong_AsVoidPtr", x).astype(I64) for x in k.arguments(2))
    thread = k.call_c("PyEval_SaveThread")
    rows_left = k.value(f"call i64 @run_ccc({context}, {row})", I64)
    k.call_c("PyEval_RestoreThread", thread)
    return k.call_c("PyLong_FromSsize_t", rows_left.astype(k.index_type))


def _fill(k: _Builtin) -> Value:
    """`fill(targets, values)`, as `qrt.runtime.copying` defines it."""
    targets, values = k.arguments(2)
    count, position = k.call_c("PyTuple_Size", targets), [k.word(0)]
    fits = [k.call_c("PyTuple_Size", values).equals(count)]
    with k.when(fits[0] & (count > 0), fits), k.repeat(position, fits) as again:
        target, value = (k.call_c("PyTuple_GetItem", x, position[0]) for x in (targets, values))
        fits[0] = _is_like(k, value, target)
        with k.when(fits[0]):
            _assign(k, target, value)
        position[0] += 1
        again(fits[0] & (position[0] < count))
    return k.call_c("PyBool_FromLong", fits[0].astype(k.index_type))


def _is_like(k: _Builtin, value: Value, target: Value) -> Value:
    """Whether both are plain arrays, of one shape and type."""
    is_like = [k.is_array(value) & k.is_array(target)]
    with k.when(is_like[0], is_like):
        dtypes = k.of_array(value, "dtype"), k.of_array(target, "dtype")
        equal = k.status_of("PyObject_RichCompareBool", *dtypes, k.word(_EQUAL))
        ndim = k.of_array(target, "ndim")
        is_like[0] = equal.equals(1) & k.of_array(value, "ndim").equals(ndim)
        with k.when(is_like[0] & (ndim > 0), is_like):
            ours, theirs = (k.words_at(k.of_array(x, "shape")) for x in (target, value))
            for axis in k.range(0, ndim, carry=is_like):
                is_like[0] &= (ours + axis).load().equals((theirs + axis).load())
    return is_like[0]


def _copy(k: _Builtin) -> Value:
    """`copy(result)`, as `qrt.runtime.copying` defines it."""
    (source,) = k.arguments(1)
    with k.when(k.is_array(source)):
        nbytes = _bytes_to_move(k, source)
        with k.when(nbytes >= 0):
            c_order = same_dtype = no_subclass = k.word(0)
            result = k.new("PyArray_NewLikeArray", source, c_order, same_dtype, no_subclass)
            k.call_c("memmove", k.of_array(result, "data"), k.of_array(source, "data"), nbytes)
            k.leave(result)
    method = k.new("PyObject_GetAttr", source, k.of_table("'copy'"))
    result = k.call_c("PyObject_CallNoArgs", method)
    k.call_c("Py_DecRef", method)
    return result


def _assign(k: _Builtin, target: Value, value: Value) -> None:
    """`target[...] = value`, for arrays that are alike."""
    nbytes = _bytes_to_move(k, target)
    can_move = (nbytes >= 0) & k.has_flag(value, _C_CONTIGUOUS) & k.has_flag(target, _WRITEABLE)
    with k.when(can_move):
        k.call_c("memmove", k.of_array(target, "data"), k.of_array(value, "data"), nbytes)
    with k.when(~can_move):
        k.status_of("PyObject_SetItem", target, k.of_table("Ellipsis"), value)


def _bytes_to_move(k: _Builtin, array: Value) -> Value:
    """Its size, or -1 if copying it is NumPy's job."""
    ndim, dtype = k.of_array(array, "ndim"), k.of_array(array, "dtype")
    itemsize = k.words_at(dtype + k.of_table("itemsize_offset")).view(I32).load()
    nbytes = [itemsize.astype(k.index_type)]
    with k.when(ndim > 0, nbytes):
        shape = k.words_at(k.of_array(array, "shape"))
        for axis in k.range(0, ndim, carry=nbytes):
            nbytes[0] *= (shape + axis).load()
    kind = (k.fields_of(dtype) + _KIND_FIELD).view(U8).load()
    holds_numbers = kind >= ord("a")  # Objects, text and records have capitals.
    is_small = nbytes[0] <= _MOST_BYTES_MOVED
    return (k.has_flag(array, _C_CONTIGUOUS) & holds_numbers & is_small).select(nbytes[0], -1)


def builtin_functions(architecture: str, convention: str) -> dict[str, str]:
    """Each one's header and body, for the driver's module."""
    functions = {}
    for name, write in (("run", _run), ("fill", _fill), ("copy", _copy)):
        k = _Builtin(architecture, convention)
        word = type_name(k.index_type)
        header = f"{convention} {word} @builtin_{name}_{convention}"
        functions[f"{header}(ptr %self, ptr %arguments, {word} %count)"] = k.body(write(k))
    return functions
