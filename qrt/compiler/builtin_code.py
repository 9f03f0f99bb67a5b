"""The two functions that each run calls from Python, written as builtins of CPython.

A call through ctypes, and the checks of an input in Python, each take as long as a small model.
`qrt/runtime/builtins.py` makes Python's objects of them.
"""

from __future__ import annotations

from qrt.bundle.builtins import TABLE_FIELDS, TABLE_OFFSET
from qrt.bundle.target import ARCHITECTURES
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.values import I32, I64, Pointer, Value, type_name

# The words after an array's header. NumPy compiles them into every extension, so they never move.
_ARRAY_FIELDS = ("data", "ndim", "shape", "strides", "base", "dtype", "flags")
_INT_FIELDS = ("ndim", "flags")
_C_CONTIGUOUS = 1  # a flag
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

    def argument(self, position: int) -> Value:
        return (Pointer(self, "%arguments", self.index_type) + position).load()

    def of_table(self, name: str) -> Value:
        table = Pointer(self, "%self", self.index_type, TABLE_OFFSET)
        return (table + TABLE_FIELDS.index(name)).load()

    def call_c(self, name: str, *arguments: Value) -> Value:
        """The result is a whole register, of which a C int is the low 32 bits."""
        function, result = self.words_at(self.of_table(name)), type_name(self.index_type)
        call = f"call {self._convention} {result} {function.base}({', '.join(map(str, arguments))})"
        return self.value(call, self.index_type)

    def class_of(self, item: Value) -> Value:
        return (self.words_at(item + self.of_table("header_bytes")) + -1).load()

    def of_array(self, array: Value, name: str) -> Value:
        field = self.words_at(array + self.of_table("header_bytes")) + _ARRAY_FIELDS.index(name)
        return (
            field.view(I32).load().astype(self.index_type) if name in _INT_FIELDS else field.load()
        )

    def return_if(self, condition: Value, result: Value) -> None:
        leave, stay = self.fresh(), self.fresh()
        self.line(f"br {condition}, label %{leave}, label %{stay}\n{leave}:\nret {result}")
        self._begin(stay)


def _run(k: _Builtin) -> Value:
    """`run(context, row)` is the driver's loop, during which other threads run."""
    context, row = (k.call_c("PyLong_AsVoidPtr", k.argument(at)).astype(I64) for at in range(2))
    thread = k.call_c("PyEval_SaveThread")
    rows_left = k.value(f"call i64 @run_ccc({context}, {row})", I64)
    k.call_c("PyEval_RestoreThread", thread)
    return k.call_c("PyLong_FromSsize_t", rows_left.astype(k.index_type))


def _fill(k: _Builtin) -> Value:
    """`fill(targets, values)`, which `qrt.runtime.builtins.fill` defines."""
    targets, values = k.argument(0), k.argument(1)
    count, position = k.call_c("PyTuple_Size", targets), [k.word(0)]
    fits = [k.call_c("PyTuple_Size", values).equals(count)]
    with k.when(fits[0] & (count > 0), fits), k.repeat(position, fits) as again:
        target, value = (k.call_c("PyTuple_GetItem", x, position[0]) for x in (targets, values))
        fits[0] = _is_like(k, value, target)
        with k.when(fits[0]):
            _copy(k, value, target)
        position[0] += 1
        again(fits[0] & (position[0] < count))
    return k.call_c("PyBool_FromLong", fits[0].astype(k.index_type))


def _is_like(k: _Builtin, value: Value, target: Value) -> Value:
    """Whether the value is a plain array of the target's shape and type."""
    ndim, is_like = k.of_array(target, "ndim"), [k.class_of(value).equals(k.of_table("ndarray"))]
    with k.when(is_like[0], is_like):
        dtypes = k.of_array(value, "dtype"), k.of_array(target, "dtype")
        equal = k.call_c("PyObject_RichCompareBool", *dtypes, k.word(_EQUAL)).astype(I32)
        k.return_if(equal < 0, k.word(0))  # with the exception
        is_like[0] = equal.equals(1) & k.of_array(value, "ndim").equals(ndim)
    with k.when(is_like[0] & (ndim > 0), is_like):
        ours, theirs = (k.words_at(k.of_array(x, "shape")) for x in (target, value))
        for axis in k.range(0, ndim, carry=is_like):
            is_like[0] &= (ours + axis).load().equals((theirs + axis).load())
    return is_like[0]


def _copy(k: _Builtin, value: Value, target: Value) -> None:
    ndim, flags = k.of_array(target, "ndim"), k.of_array(target, "flags")
    are_dense = (flags & k.of_array(value, "flags") & _C_CONTIGUOUS).differs(0)
    nbytes = [k.word(_MOST_BYTES_MOVED + 1)]
    with k.when(are_dense & (ndim > 0), nbytes):
        shape, strides = (k.words_at(k.of_array(target, name)) for name in ("shape", "strides"))
        nbytes[0] = (strides + (ndim - 1)).load()
        for axis in k.range(0, ndim, carry=nbytes):
            nbytes[0] *= (shape + axis).load()
    with k.when(nbytes[0] <= _MOST_BYTES_MOVED):
        k.call_c("memmove", k.of_array(target, "data"), k.of_array(value, "data"), nbytes[0])
    with k.when(nbytes[0] > _MOST_BYTES_MOVED):
        status = k.call_c("PyObject_SetItem", target, k.of_table("Ellipsis"), value).astype(I32)
        k.return_if(status < 0, k.word(0))  # with the exception


def builtin_functions(architecture: str, convention: str) -> dict[str, str]:
    """Each one's header and body, for the driver's module."""
    functions = {}
    for name, write in (("run", _run), ("fill", _fill)):
        k = _Builtin(architecture, convention)
        header = (
            f"{type_name(k.index_type)} @builtin_{name}_{convention}(ptr %self, ptr %arguments)"
        )
        functions[f"{convention} {header}"] = k.body(write(k))
    return functions
