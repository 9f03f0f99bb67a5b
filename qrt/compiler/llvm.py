"""From the text of LLVM IR to machine code. The only module that calls LLVM to do it."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qrt import on_demand
from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.image import Code
from qrt.bundle.keys import key_of
from qrt.compiler import elf
from qrt.host import usable_cores

if TYPE_CHECKING:
    from llvmlite import binding
else:
    binding = on_demand.Module("llvmlite.binding")

# It is ELF for Linux on every system, since qrt does the linking. For a Windows triple, LLVM would
# also probe the stack by a call to the C library.
_SYSTEM = "unknown-linux-gnu"
# Apple and Windows keep a register for themselves. Their calls are otherwise alike on Arm.
_FOR_EVERY_SYSTEM = {"aarch64": ("reserve-x18",)}

_MOST_THREADS = 8

_ATTRIBUTES = (
    "nounwind",
    # Without the widths, LLVM may split 512-bit vectors in two.
    '"min-legal-vector-width"="512" "prefer-vector-width"="512"',
    # Windows wants each page of a large frame touched in turn, and nothing kept below the stack.
    '"probe-stack"="inline-asm" noredzone',
    '"no-jump-tables"="true"',
    "alignstack=64",  # or a spilled vector may straddle two cache lines, or two pages
)


def module_text(functions: Mapping[str, str], declarations: Iterable[str]) -> str:
    """`functions` maps each header, such as "void @f(i64 %x)", to its body."""
    definitions = (f"define {header} #0 {{\n{body}\n}}" for header, body in functions.items())
    attributes = f"attributes #0 = {{ {' '.join(_ATTRIBUTES)} }}"
    return "\n".join([*sorted(declarations), *definitions, attributes])


def compile(
    modules: Sequence[str], architecture: str, needed: Sequence[str], cache: Cache = MEMORY
) -> Code:
    """Object files are cached too: models that differ only in their weights have the same code."""
    triple, features = triple_and_features(architecture, needed)
    keys = [
        key_of("object", binding.llvm_version_info, triple, features, x.encode()) for x in modules
    ]
    objects = {key: stored.tobytes() for key in keys if (stored := cache.read(key)) is not None}
    missing = {key: text for key, text in zip(keys, modules) if key not in objects}
    for key, compiled in zip(missing, _compile_all(list(missing.values()), triple, features)):
        objects[key] = compiled
        cache.write(key, [compiled])
    return elf.joined([elf.link(objects[key]) for key in keys])


def _compile_all(modules: Sequence[str], triple: str, features: str) -> list[bytes]:
    """On several cores, since LLVM takes most of a first start.

    A ThreadPoolExecutor would deadlock with a fork, which holds that class's lock while it waits
    for `on_demand.planning`.
    """
    _initialize(triple)
    waiting, compiled = collections.deque(modules), dict[str, bytes]()

    def work() -> None:
        # It ends when none is waiting. A module that fails is tried again below, for its error.
        with contextlib.suppress(IndexError, RuntimeError):
            while True:
                text = waiting.popleft()
                compiled[text] = compile_object(text, triple, features)

    count = min(len(modules), usable_cores(), _MOST_THREADS)
    helpers = [threading.Thread(target=work, name="qrt-compile") for _ in range(count - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # The system may have no more threads.
            for helper in helpers:
                helper.start()
        work()
    finally:
        waiting.clear()  # Ctrl-C waits only for the modules that started.
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return [compiled.get(text) or compile_object(text, triple, features) for text in modules]


def compile_object(text: str, triple: str, features: str) -> bytes:
    """No optimization passes run: the kernels are written as they should come out."""
    context = binding.create_context()  # of its own, so that threads share nothing
    with context, binding.parse_assembly(text, context) as module:
        module.triple = triple
        module.verify()
        with machine(triple, features) as target_machine:
            return _emit_object(target_machine, module)


def _emit_object(target_machine: Any, module: Any) -> bytes:
    """`TargetMachine.emit_object`, without llvmlite's lock around every call into LLVM.

    LLVM itself is safe on threads that share no context and no target machine.
    """
    library = binding.ffi.lib
    with binding.ffi.OutputString() as problem:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(target_machine, module, 1, problem)
        if not buffer:
            raise RuntimeError(str(problem))
    try:
        return ctypes.string_at(
            library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        )
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def triple_and_features(architecture: str, features: Sequence[str]) -> tuple[str, str]:
    names = *features, *_FOR_EVERY_SYSTEM.get(architecture, ())
    return f"{architecture}-{_SYSTEM}", ",".join(f"+{name}" for name in names)


def machine(triple: str, features: str) -> Any:
    _initialize(triple)
    return binding.Target.from_triple(triple).create_target_machine(
        "generic", features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _initialize(triple: str) -> None:
    if triple.partition("-")[0] == binding.get_process_triple().partition("-")[0]:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
