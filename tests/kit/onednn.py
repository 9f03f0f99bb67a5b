"""The real oneDNN 2.6 as an oracle, through ctypes. Tests that use it skip where it is missing.

forward = Primitive("eltwise_forward", TRAINING, 0x2F, src, 0.0, 0.0)
forward.run(src=src, dst=dst)
backward = Primitive("eltwise_backward", 0x2F, src, src, 0.0, 0.0, forward=forward)
backward.run(src=src, diff_dst=diff_dst, diff_src=diff_src)
"""

import ctypes
import ctypes.util
import functools
from ctypes import byref, c_float, c_int, c_int64, c_void_p

import numpy as np
import pytest

TRAINING, INFERENCE, BACKWARD = 64, 96, 128

_ARGUMENTS = {
    "src": 1,
    "src_layer": 1,
    "src_iter": 2,
    "src_iter_c": 3,
    "dst": 17,
    "dst_layer": 17,
    "dst_iter": 18,
    "dst_iter_c": 19,
    "weights_layer": 33,
    "weights_iter": 34,
    "weights_peephole": 35,
    "weights_projection": 36,
    "bias": 41,
}
_ARGUMENTS |= {f"diff_{name}": number + 128 for name, number in _ARGUMENTS.items()}
_WORKSPACE, _QUERY_WORKSPACE, _FLOAT32, _CPU, _IN_ORDER = 64, 135, 3, 1, 1
_ALLOCATE = c_void_p(-1)


class _Argument(ctypes.Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


@functools.cache
def _library():
    name = ctypes.util.find_library("dnnl")
    try:
        library = ctypes.CDLL(name) if name else None
    except OSError:  # the one that was found is for another processor
        return None
    if not hasattr(library, "dnnl_eltwise_forward_desc_init"):
        return None
    library.dnnl_primitive_desc_query_md.restype = c_void_p
    library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return library


def _call(function, *arguments):
    if _library() is None:
        pytest.skip("oneDNN 2.x is not installed (on Debian 12: apt-get install libdnnl2)")
    status = getattr(_library(), f"dnnl_{function}")(*arguments)
    assert status == 0, f"dnnl_{function} returned status {status}"


def _create(kind, *arguments):
    handle = c_void_p()
    _call(f"{kind}_create", byref(handle), *arguments)
    return handle


@functools.cache
def _engine_and_stream():
    engine = _create("engine", _CPU, ctypes.c_size_t(0))
    return engine, _create("stream", engine, _IN_ORDER)


def _describe(array):
    """An array's strides give its layout, so a transposed view serves for ldgoi and its kin."""
    assert array.dtype == np.float32
    description, vector = ctypes.create_string_buffer(1024), c_int64 * 12
    shape, strides = vector(*array.shape), vector(*(s // array.itemsize for s in array.strides))
    _call("memory_desc_init_by_strides", description, array.ndim, shape, _FLOAT32, strides)
    return description


def _to_c(argument):
    if isinstance(argument, np.ndarray):
        return _describe(argument)
    if isinstance(argument, float):
        return c_float(argument)
    return c_int64(argument) if isinstance(argument, int) else argument


class Primitive:
    """Made by dnnl_NAME_desc_init, with the arguments that follow the descriptor.

    An array stands for its memory descriptor, and None for a missing one. A versioned name is
    written "lstm_forward_v3". A backward primitive takes its `forward`, and shares its workspace.
    """

    def __init__(self, name, *arguments, forward=None):
        engine, _ = _engine_and_stream()
        stem, marker, version = name.partition("ward_v")
        function = f"{stem}ward_desc_init_v{version}" if marker else f"{name}_desc_init"
        operation = ctypes.create_string_buffer(2**14)
        _call(function, operation, *map(_to_c, arguments))
        hint = forward and forward._description
        self._description = _create("primitive_desc", operation, None, engine, hint)
        self._handle = _create("primitive", self._description)
        self._workspace = forward and forward._workspace
        wanted = _library().dnnl_primitive_desc_query_md(self._description, _QUERY_WORKSPACE, 0)
        if not self._workspace and _library().dnnl_memory_desc_get_size(c_void_p(wanted)):
            self._workspace = _create("memory", c_void_p(wanted), engine, _ALLOCATE)

    def run(self, **arrays):
        """Arrays go by oneDNN's argument names, and None is left out. Outputs are filled in."""
        engine, stream = _engine_and_stream()
        memories = {
            _ARGUMENTS[name]: _create("memory", _describe(x), engine, c_void_p(x.ctypes.data))
            for name, x in arrays.items()
            if x is not None
        }
        pairs = [*memories.items(), *([(_WORKSPACE, self._workspace)] if self._workspace else [])]
        arguments = (_Argument * len(pairs))(*pairs)
        _call("primitive_execute", self._handle, stream, len(pairs), arguments)
        _call("stream_wait", stream)
        for memory in memories.values():
            _call("memory_destroy", memory)
