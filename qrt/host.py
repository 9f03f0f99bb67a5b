"""The machine that this process runs on. It asks no compiler, since a run may have none."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from qrt import executable

CALLING_CONVENTION = "win64cc" if sys.platform == "win32" and "(AMD64)" in sys.version else "ccc"
"""That of a C function, as LLVM names it."""

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}  # as Windows and macOS name them
# What the kernel may call its processor, where a 32-bit Python runs Armv7 code.
_RUN_ARMV7 = ("armv7l", "armv8l", "aarch64")

# x86-64 functions that take the address of four uint32, which are eax, ebx, ecx and edx.
_ADDRESS_TO_R8 = "4989c8" if sys.platform == "win32" else "4989f8"  # mov r8, rcx or rdi
_LOAD = "53 418b00 418b4808"  # push rbx; mov eax, [r8]; mov ecx, [r8 + 8]
_STORE = "418900 41895804 41894808 4189500c 5b c3"  # mov [r8], eax ... [r8 + 12], edx; pop rbx; ret
_CPUID, _XGETBV = "0fa2", "0f01d0"
_EAX, _EBX, _ECX = range(3)

_OSXSAVE = 27  # the bit of leaf 1's ecx that says that xgetbv exists
# The bits of XCR0 that say that the system saves these registers when it switches threads.
_XMM, _YMM, _ZMM = 0, 0b110, 0b1110_0110

# From Intel's manual, volume 2A, CPUID: the leaf, subleaf, register and bit, and what is saved.
_X86_FEATURES = {
    "sse4.1": (1, 0, _ECX, 19, _XMM),
    "fma": (1, 0, _ECX, 12, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "bmi2": (7, 0, _EBX, 8, _XMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vbmi": (7, 0, _ECX, 1, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512bf16": (7, 1, _EAX, 5, _ZMM),
}
_INTEL = int.from_bytes(b"Genu", "little")  # leaf 0's ebx, with which "GenuineIntel" starts

_MIDR = "/sys/devices/system/cpu/cpu0/regs/identification/midr_el1"  # where Linux shows it
_APPLE = 0x61  # as the implementer, in the MIDR's bits from 24 up

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARMV7_NEON = 12  # its bit of AT_HWCAP in a 32-bit process
# Linux's auxiliary vector and its bit (asm/hwcap.h), macOS's sysctl, and Windows' PF_ARM_ number.
_ARM_FEATURES = {
    "rdm": (_AT_HWCAP, 12, b"hw.optional.arm.FEAT_RDM", 43),  # The dot product came after it.
    "fullfp16": (_AT_HWCAP, 10, b"hw.optional.arm.FEAT_FP16", 43),  # It comes with the dot product.
    "dotprod": (_AT_HWCAP, 20, b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": (_AT_HWCAP2, 13, b"hw.optional.arm.FEAT_I8MM", 66),
    "bf16": (_AT_HWCAP2, 14, b"hw.optional.arm.FEAT_BF16", 68),
}


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def architecture() -> str:
    """That of this Python, which may differ from the system's. Empty for 32 bits, but on Arm."""
    if sys.maxsize < 2**32:
        return "armv7" if sys.platform == "linux" and os.uname().machine in _RUN_ARMV7 else ""
    if sys.platform == "win32":
        machine = "arm64" if "(ARM64)" in sys.version else "amd64"
    else:
        machine = os.uname().machine
    return _ARCHITECTURES.get(machine, machine)


@functools.cache
def features() -> frozenset[str]:
    """Those that a Target may need. There are none if generated code may not run."""
    if architecture() == "x86_64" and executable.is_allowed():
        return _x86_features()
    if architecture() == "aarch64" and executable.is_allowed():
        return frozenset(["neon", *(x for x, keys in _ARM_FEATURES.items() if _arm_has(*keys))])
    if architecture() == "armv7" and _linux_has(_AT_HWCAP, _ARMV7_NEON) and executable.is_allowed():
        return frozenset(["neon"])
    return frozenset()


@functools.cache
def has_slow_bfloat16() -> bool:
    """Intel's `vdpbf16ps` and Apple's `bfdot` multiply at about half the rate of float32."""
    if architecture() == "x86_64":
        return _ask(_CPUID, 0, 0)[_EBX] == _INTEL
    try:
        with open(_MIDR, encoding="ascii") as file:
            return int(file.read(), 16) >> 24 == _APPLE
    except OSError:
        return sys.platform == "darwin"


@functools.cache  # In a virtual machine, each cpuid takes tens of microseconds.
def _ask(instruction: str, eax: int, ecx: int) -> list[int]:
    code = executable.Executable(bytes.fromhex(_ADDRESS_TO_R8 + _LOAD + instruction + _STORE))
    registers = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)(registers)
    return list(registers)


def _x86_features() -> frozenset[str]:
    last_leaf = _ask(_CPUID, 0, 0)[_EAX]
    saved = _ask(_XGETBV, 0, 0)[_EAX] if _ask(_CPUID, 1, 0)[_ECX] >> _OSXSAVE & 1 else 0
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in _X86_FEATURES.items()
        if leaf <= last_leaf and saved & state == state
        if _ask(_CPUID, leaf, subleaf)[register] >> bit & 1
    )


def _arm_has(vector: int, bit: int, sysctl: bytes, windows_number: int) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(windows_number))
    if sys.platform == "darwin":
        value = ctypes.c_int()
        size = ctypes.c_size_t(ctypes.sizeof(value))
        ctypes.CDLL(None).sysctlbyname(
            sysctl, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t()
        )
        return bool(value.value)
    return sys.platform == "linux" and _linux_has(vector, bit)


def _linux_has(vector: int, bit: int) -> bool:
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(vector)) >> bit & 1)
