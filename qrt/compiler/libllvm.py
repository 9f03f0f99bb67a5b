"""The few calls into llvmlite's LLVM that turn the text of IR into an object file.

`llvmlite.binding` would take 25 ms to import, and holds one lock around every call. LLVM itself is
safe on threads that share no context and no target machine.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from qrt import host, on_demand

_Message = ctypes.POINTER(c_char_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "GetVersionInfo": (c_uint,),
    "InitializeNativeTarget": (None,),
    "InitializeNativeAsmPrinter": (None,),
    "InitializeAllTargetInfos": (None,),
    "InitializeAllTargets": (None,),
    "InitializeAllTargetMCs": (None,),
    "InitializeAllAsmPrinters": (None,),
    "ContextCreate": (c_void_p,),
    "ContextDispose": (None, c_void_p),
    "ParseAssembly": (c_void_p, c_void_p, c_char_p, _Message),
    "SetTarget": (None, c_void_p, c_char_p),
    "VerifyModule": (c_bool, c_void_p, _Message),
    "GetTargetFromTriple": (c_void_p, c_char_p, _Message),
    "CreateTargetMachine": (
        *(c_void_p, c_void_p, c_char_p, c_char_p, c_char_p),
        *(c_int, c_char_p, c_char_p, c_int, c_int, c_char_p),
    ),
    "DisposeTargetMachine": (None, c_void_p),
    "TargetMachineEmitToMemory": (c_void_p, c_void_p, c_void_p, c_int, _Message),
    "GetBufferStart": (c_void_p, c_void_p),
    "GetBufferSize": (c_size_t, c_void_p),
    "DisposeMemoryBuffer": (None, c_void_p),
    "DisposeString": (None, c_char_p),
}
# The others keep the GIL: beside a thread that emits kernels, it takes 5 ms to get back.
_LONG_CALLS = ("ParseAssembly", "TargetMachineEmitToMemory")

_OPTIMIZATION_LEVEL = 2  # of code generation. No passes over the IR run.


@functools.cache
def functions() -> Mapping[str, Callable[..., Any]]:
    """Loads the library, which raises if it is damaged."""
    with on_demand.planning:
        from llvmlite import utils

    folder = os.path.join(os.path.dirname(utils.__file__), "binding")
    library, found = ctypes.CDLL(os.path.join(folder, utils.get_library_name())), {}
    for name, signature in _SIGNATURES.items():
        prototype = ctypes.CFUNCTYPE if name in _LONG_CALLS else ctypes.PYFUNCTYPE
        found[name] = prototype(*signature)((f"LLVMPY_{name}", library))
    return found


def version() -> int:
    return int(functions()["GetVersionInfo"]())


@functools.cache
def initialize(architecture: str) -> None:
    """Before any thread generates code for it."""
    native = ("NativeTarget", "NativeAsmPrinter")
    every = ("AllTargetInfos", "AllTargets", "AllTargetMCs", "AllAsmPrinters")
    for part in native if architecture == host.architecture() else every:
        functions()[f"Initialize{part}"]()


def generate(text: str, triple: str, features: str, *, as_object: bool = True) -> bytes:
    """Position-independent code, as an object file or else as assembly."""
    llvm = functions()
    with contextlib.ExitStack() as cleanup:
        context = llvm["ContextCreate"]()
        cleanup.callback(llvm["ContextDispose"], context)  # with its module
        module = _checked("ParseAssembly", context, text.encode())
        llvm["SetTarget"](module, triple.encode())
        _checked("VerifyModule", module)
        target = _checked("GetTargetFromTriple", triple.encode())
        processor = triple.encode(), b"generic", features.encode()
        prints_code, is_jit, abi = False, False, b""
        machine = llvm["CreateTargetMachine"](
            target, *processor, _OPTIMIZATION_LEVEL, b"pic", b"small", prints_code, is_jit, abi
        )
        cleanup.callback(llvm["DisposeTargetMachine"], machine)
        buffer = _checked("TargetMachineEmitToMemory", machine, module, as_object)
        cleanup.callback(llvm["DisposeMemoryBuffer"], buffer)
        return ctypes.string_at(llvm["GetBufferStart"](buffer), llvm["GetBufferSize"](buffer))


def _checked(name: str, *arguments: object) -> Any:
    """Call a function whose last parameter receives the message of an error."""
    message = c_char_p()
    result = functions()[name](*arguments, ctypes.byref(message))
    problem = message.value
    functions()["DisposeString"](message)
    if problem:
        raise RuntimeError(f"LLVM: {problem.decode()}")
    return result
