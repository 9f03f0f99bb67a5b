"""From the text of LLVM IR to machine code: cached, and on several cores."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterable, Mapping, Sequence

from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.image import Code
from qrt.bundle.keys import key_of
from qrt.bundle.target import ARCHITECTURES
from qrt.compiler import elf, libllvm
from qrt.host import usable_cores

# Apple and Windows keep a register for themselves. Their calls are otherwise alike on Arm.
_FOR_EVERY_SYSTEM = {"aarch64": ("reserve-x18",)}

_MOST_THREADS = 8

# Without the widths, LLVM may split 512-bit vectors in two.
_WHOLE_VECTORS = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'

_ATTRIBUTES = (
    "nounwind",
    _WHOLE_VECTORS,
    # Windows wants each page of a large frame touched in turn, and nothing kept below the stack.
    '"probe-stack"="inline-asm" noredzone',
    '"no-jump-tables"="true"',
    "alignstack=64",  # or a spilled vector may straddle two cache lines, or two pages
)


def standalone_attributes(architecture: str) -> Sequence[str]:
    """With these, an object's assembly shows each of its calls, and all the stack that it takes."""
    evident = '"disable-tail-calls"="true" noredzone'
    if architecture == "x86_64":  # It aligns the stack for wide vectors, by a plain `and`.
        return "nounwind", evident, _WHOLE_VECTORS
    return "nounwind", evident, '"no-realign-stack"'


def module_text(
    functions: Mapping[str, str],
    declarations: Iterable[str],
    attributes: Sequence[str] = _ATTRIBUTES,
) -> str:
    """`functions` maps each header, such as "void @f(i64 %x)", to its body."""
    definitions = (f"define {header} #0 {{\n{body}\n}}" for header, body in functions.items())
    group = f"attributes #0 = {{ {' '.join(attributes)} }}"
    return "\n".join([*sorted(declarations), *definitions, group])


def compile(
    modules: Iterable[str], architecture: str, features: Sequence[str], cache: Cache = MEMORY
) -> Code:
    """Each module starts to compile as soon as `modules` gives it."""
    with Compilation(architecture, features, cache) as compilation:
        for text in modules:
            compilation.add(text)
        return compilation.code()


class Compilation(contextlib.AbstractContextManager["Compilation"]):
    """Modules that compile on other threads while the caller goes on. No thread outlives it.

    Object files are cached too: models that differ only in their weights have the same code.
    A ThreadPoolExecutor would deadlock with a fork, which holds that class's lock while it waits
    for the compile.
    """

    def __init__(self, architecture: str, features: Sequence[str], cache: Cache = MEMORY) -> None:
        libllvm.initialize(architecture)
        self._machine, self._cache = _triple_and_features(architecture, features), cache
        self._objects: dict[str, bytes | None] = {}  # by key, in the order of the code
        self._waiting: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[tuple[str, bytes | Exception]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def add(self, text: str) -> None:
        key = key_of("object", libllvm.version(), *self._machine, text.encode())
        stored = self._cache.read(key)
        self._objects[key] = None if stored is None else stored.tobytes()
        if stored is not None:
            return
        # The caller keeps a core until it waits, or the threads would run out of modules.
        self._start_thread(cores=max(usable_cores() - 1, 1))
        if self._threads:
            self._waiting.put((key, text))
        else:
            self._compile(key, text)

    def code(self) -> Code:
        """Of all the modules, once they have compiled."""
        if not self._waiting.empty():
            self._start_thread(cores=usable_cores())
        while None in self._objects.values():
            key, outcome = self._finished.get()
            if isinstance(outcome, Exception):
                raise outcome
            self._objects[key] = outcome
            self._cache.write(key, [outcome])
        return elf.joined([elf.link(compiled) for compiled in self._objects.values() if compiled])

    def __exit__(self, *_: object) -> None:
        self._is_closed = True  # Ctrl-C waits only for the modules that started.
        for _thread in self._threads:
            self._waiting.put(None)
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _start_thread(self, cores: int) -> None:
        """Unless each of these cores has one."""
        if len(self._threads) >= min(cores, _MOST_THREADS):
            return
        self._threads.append(threading.Thread(target=self._work, name="qrt-compile"))
        try:
            self._threads[-1].start()
        except RuntimeError:  # The system has no more threads.
            self._threads.pop()

    def _work(self) -> None:
        while (module := self._waiting.get()) and not self._is_closed:
            self._compile(*module)

    def _compile(self, key: str, text: str) -> None:
        try:
            self._finished.put((key, libllvm.generate(text, *self._machine)))
        except Exception as error:
            self._finished.put((key, error))


def object_file(text: str, architecture: str, features: Sequence[str]) -> bytes:
    """For the linker of a C program."""
    libllvm.initialize(architecture)
    content = libllvm.generate(text, *_triple_and_features(architecture, features))
    system = ARCHITECTURES[architecture]
    return content if system.is_linux or system.is_wasm else elf.for_bare_metal(content)


def assembly(text: str, architecture: str, features: Sequence[str]) -> str:
    """What a module compiles to, for people and tools to read."""
    libllvm.initialize(architecture)
    machine = _triple_and_features(architecture, features)
    return libllvm.generate(text, *machine, as_object=False).decode()


def _triple_and_features(architecture: str, features: Sequence[str]) -> tuple[str, str]:
    names = *features, *_FOR_EVERY_SYSTEM.get(architecture, ())
    return ARCHITECTURES[architecture].triple, ",".join(f"+{name}" for name in names)
