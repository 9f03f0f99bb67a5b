"""For each target of `qrt export`: how its users build a program, and what can run that here."""

import platform
import shutil
from typing import NamedTuple

from qrt.bundle.target import Target, runnable

# Only the compiler's own helpers stand in for a C library.
_FREESTANDING = "-ffreestanding", "-nostdlib"

# qemu's board for each core, where it starts from, and where it has 16 MB of RAM or more.
_BOARDS = {
    "cortex-m0plus": (f"microbit -global nrf51-soc.sram-size={64 << 20}", 0, 0x2000_0000),
    "cortex-m3": ("mps2-an385", 0, 0x2100_0000),
    "cortex-m4": ("mps2-an386", 0, 0x2100_0000),
    "cortex-m7": ("mps2-an500", 0, 0x6000_0000),
    "cortex-m33": ("mps2-an505", 0x1000_0000, 0x8000_0000),
    "cortex-m55": ("mps3-an547", 0, 0x6000_0000),
}

_NODE = """
const fs = require("fs"), module = new WebAssembly.Module(fs.readFileSync(process.argv[1]));
const memory = () => new Uint8Array(exports.memory.buffer);
const moving = move => (file, start, count) => move(file, memory(), start, count);
const env = {read: moving(fs.readSync), write: moving(fs.writeSync)};
const {exports} = new WebAssembly.Instance(module, {env});
process.exitCode = exports.start();
"""


class Toolchain(NamedTuple):
    compiler: tuple[str, ...]  # with its flags
    emulator: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    memory_bytes: int = 1 << 30  # that it has for a model

    def lacking(self):
        """The programs that this machine does not have."""
        return [x for x in (*self.compiler[:1], *self.emulator[:1]) if not shutil.which(x)]

    def with_flags(self, *flags):
        return self._replace(compiler=(*self.compiler, *flags))


def _cortex_m(name):
    core, *options = name.split("+")
    has_fpu = core not in ("cortex-m0plus", "cortex-m3") and "nofp" not in options
    abi = "hard" if has_fpu else "softfp" if core == "cortex-m55" else "soft"
    board, vectors, ram = _BOARDS[core]
    layout = f"-Wl,--section-start=.vectors={vectors:#x},-Ttext={ram:#x}"
    flags = f"-mcpu={name}", "-mthumb", f"-mfloat-abi={abi}", *_FREESTANDING, layout
    machine = "-M", *board.split(), "-nodefaults", "-display", "none", "-semihosting", "-kernel"
    compiler, emulator = ("arm-none-eabi-gcc", *flags), ("qemu-system-arm", *machine)
    return Toolchain(compiler, emulator, ("-lgcc",), memory_bytes=15 << 20)


def _risc_v(name):
    has_fpu = "f" in name
    flags = f"-march={name}", f"-mabi=ilp32{'f' if has_fpu else ''}"
    return Toolchain(
        # Nothing sets the global pointer, which relaxed code would go by.
        ("riscv64-unknown-elf-gcc", *flags, *_FREESTANDING, "-Wl,--no-relax"),
        ("qemu-riscv32", "-cpu", "sifive-e34" if has_fpu else "lowrisc-ibex"),
        ("-lgcc",),
    )


def _linux(triple, cpu):
    emulator = f"qemu-{triple.partition('-')[0]}", "-L", f"/usr/{triple}", "-cpu", cpu
    return Toolchain((f"{triple}-gcc",), emulator)


def toolchain_for(target: Target):
    if target.name in (x.name for x in runnable()) and platform.system() == "Linux":
        return Toolchain(("gcc",))
    if target.name.startswith("cortex-m"):
        return _cortex_m(target.name)
    if target.name.startswith("rv32"):
        return _risc_v(target.name)
    if target.name == "wasm32":
        compiler = "clang-19", "--target=wasm32", *_FREESTANDING, "-Wl,--no-entry"
        return Toolchain(compiler, ("node", "-e", f"(() => {{{_NODE}}})()"))
    if target.architecture == "armv7":
        return _linux("arm-linux-gnueabihf", "cortex-a8")
    if target.architecture == "aarch64":
        cpu = "cortex-a76" if "dotprod" in target.features else "cortex-a72"
        return _linux("aarch64-linux-gnu", "max" if "i8mm" in target.features else cpu)
    return None  # qemu has no AVX-512.
