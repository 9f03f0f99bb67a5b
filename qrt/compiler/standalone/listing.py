"""What the assembly of an object file tells: the stack that it takes, and what it links to."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from qrt.bundle.target import Architecture
from qrt.errors import UnsupportedError

HELPER_STACK_BYTES = 128
"""What is allowed for a call out of the object on bare metal. The deepest are soft doubles."""

LINUX_HELPER_STACK_BYTES = 4096
"""There, the first call goes through the dynamic linker, which saves every vector register."""

# memcpy and its kin, and the helpers of libgcc and compiler-rt, such as __muldi3 and __fixsfsi.
_ALLOWED_CALLS = re.compile(r"mem(cpy|move|set)|__aeabi_\w+|__\w+(si|di|sf|df)\d?")
_FUNCTION = re.compile(
    r"^\t\.type\t(\S+),[@%]function\b(.*?)^(?:\t\.size|\tend_function)", re.M | re.S
)
_GLOBAL = re.compile(r"^\t\.(?:globl|weak)\t(\S+)", re.M)
_WRITABLE_SECTION = re.compile(r"^\t(?:\.section\t)?\.(?:[st]?data|[st]?bss|l?comm)\b", re.M)
_ARM_FPU_INSTRUCTION = re.compile(r"^\tv[a-z]", re.M)  # Helium's are among them.


class _Syntax(NamedTuple):
    call: str  # the pattern of a mnemonic
    lowerings: Callable[[str], Iterator[int]]  # of the stack pointer in a function, in bytes


def _x86_lowerings(body: str) -> Iterator[int]:
    yield 8 * (1 + body.count("\tpushq\t"))  # with the return address
    yield from map(int, re.findall(r"\t(?:subq\t\$|addq\t\$-|andq\t\$-)(\d+), %rsp", body))


def _arm_lowerings(body: str) -> Iterator[int]:
    for is_float, registers in re.findall(r"\t(v?)push(?:\.w)?\t\{(.*)\}", body):
        yield (8 if is_float else 4) * len(registers.split(","))
    for amount, shift in re.findall(r"\tsub\.?w?\tsp, (?:sp, )?#(\d+)(?:, lsl #(\d+))?", body):
        yield int(amount) << int(shift or 0)
    yield from map(int, re.findall(r"\[sp, #-(\d+)\]!", body))
    # Armv6-M loads a large amount into a register. The directive for unwinding states it.
    yield from map(int, re.findall(r"\t\.pad\t#(\d+)\n\tadd\tsp, r\d", body))


def _risc_v_lowerings(body: str) -> Iterator[int]:
    yield from map(int, re.findall(r"\taddi\tsp, sp, -(\d+)", body))
    # One or two instructions put a large amount into a register.
    large = re.findall(
        r"\t(lui|li)\t\w+, (\d+)\n(?:\t(addi|slli)\t\w+, \w+, (-?\d+)\n)?\tsub\tsp, sp, ", body
    )
    assert len(large) == body.count("\tsub\tsp, ")
    for first, number, second, operand in large:
        amount = int(number) << (12 if first == "lui" else 0)
        yield amount << int(operand) if second == "slli" else amount + int(operand or 0)


def _wasm_lowerings(body: str) -> Iterator[int]:
    """Of the stack in linear memory. Locals and calls are on the engine's own."""
    return map(int, re.findall(r"__stack_pointer\n\ti32\.const\t(\d+)\n\ti32\.sub", body))


_SYNTAXES = {  # by the start of a triple
    ("x86_64",): _Syntax("callq", _x86_lowerings),
    ("aarch64", "arm", "thumb"): _Syntax(r"bl\w*", _arm_lowerings),
    ("riscv",): _Syntax("call", _risc_v_lowerings),
    ("wasm",): _Syntax("call", _wasm_lowerings),
}


class Listing:
    def __init__(self, assembly: str, architecture: Architecture) -> None:
        self._assembly, self._architecture = assembly, architecture
        (syntax,) = (x for starts, x in _SYNTAXES.items() if architecture.triple.startswith(starts))
        call = re.compile(rf"^\t{syntax.call}\t([A-Za-z_][\w.]*)", re.M)
        bodies = dict(_FUNCTION.findall(assembly))
        self._callees = {name: set(call.findall(body)) for name, body in bodies.items()}
        # No loop lowers the stack pointer without raising it again, so the sum is a bound.
        self._frames = {name: sum(syntax.lowerings(body)) for name, body in bodies.items()}

    @property
    def stack_bytes(self) -> int:
        """The most that any call takes. Interrupts come on top of it."""
        return max(map(self._stack_from, self._frames))

    def _stack_from(self, name: str) -> int:
        if name not in self._frames:
            return LINUX_HELPER_STACK_BYTES if self._architecture.is_linux else HELPER_STACK_BYTES
        return self._frames[name] + max(map(self._stack_from, self._callees[name]), default=0)

    @property
    def needs_cortex_m_fpu(self) -> bool:
        """Whether the program's start-up code must turn the FPU on."""
        is_cortex_m = self._architecture.triple.startswith("thumb")
        return is_cortex_m and bool(_ARM_FPU_INSTRUCTION.search(self._assembly))

    def require_freestanding(self, interface: Collection[str]) -> None:
        """It needs no library and no writable data, and defines only these names for others."""
        flaws = [
            f"its {name} calls {callee}"
            for name, callees in self._callees.items()
            for callee in sorted(callees)
            if callee not in self._frames and not _ALLOWED_CALLS.fullmatch(callee)
        ]
        flaws += [f"{x} is global" for x in _GLOBAL.findall(self._assembly) if x not in interface]
        if _WRITABLE_SECTION.search(self._assembly):
            flaws.append("it has writable data")
        if flaws:
            raise UnsupportedError(
                f"the code for this target would not stand alone: {'; '.join(flaws)}. "
                "That is a bug in qrt, which another target may not have"
            )
