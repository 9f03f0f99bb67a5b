"""Estimate qrt's cycles beside XNNPACK's on an Arm core, by emulation. See docs/performance.md.

    python -m tools.estimate CORE MODEL... [--root FOLDER]

It needs qemu-user, gcc, llvm-19, and the Arm Python that tools/emulate.sh unpacks.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
DISASSEMBLER, SIMULATOR = "llvm-mc-19", "llvm-mca-19"
LITERT = "ai-edge-litert==2.4.1"


class Core(NamedTuple):
    emulator: str  # qemu's command
    part: int  # its number in /proc/cpuinfo, by which XNNPACK chooses kernels
    pipeline: str  # LLVM's model of it
    width: int  # how many instructions it decodes in a cycle, a limit that llvm-mca lacks


CORES = {
    "cortex-a72": Core("qemu-aarch64 -cpu cortex-a72", 0xD08, "cortex-a72", 3),
    # LLVM's own cortex-a76 has an A57's pipeline. The Neoverse N1 is an A76 for servers.
    "cortex-a76": Core("qemu-aarch64 -cpu cortex-a76", 0xD0B, "neoverse-n1", 4),
    # Graviton 3. qemu has no model of it, so this is its CPU with everything but SVE and SME.
    "neoverse-v1": Core("qemu-aarch64 -cpu max,sve=off,sme=off,pauth=off", 0xD40, "neoverse-v1", 5),
}


class Run(NamedTuple):
    instructions: int
    windows: list[bytes]  # samples of its machine code, in the order of execution


def require(*programs: str) -> None:
    """Before the emulation, which takes minutes."""
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"install {', '.join(missing)}: Debian's packages are gcc, qemu-user and llvm-19")


def output_of(*command: object, **options) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def emulate(emulator: str, arguments: list[object], environment: dict[str, str]) -> list[Run]:
    """The runs that a program marks. Of each pair, the first only tells the sampler the length."""
    with tempfile.TemporaryDirectory() as folder:
        plugin, samples = Path(folder, "sampler.so"), Path(folder, "samples")
        output_of("gcc", "-O2", "-shared", "-fPIC", "-o", plugin, HERE / "sampler.c")
        environment = {**os.environ, **environment, "SAMPLES": str(samples)}
        output_of(*emulator.split(), "-plugin", plugin, *arguments, env=environment)
        lines = map(str.split, samples.read_text().splitlines()[1::2])
    return [Run(int(count), [*map(bytes.fromhex, windows)]) for *windows, count in lines]


def cycles(core: Core, run: Run) -> float:
    """The run's instructions, at the rate at which its windows pass through the pipeline."""
    encoded = " ".join(map(hex, b"".join(run.windows)))
    listing = output_of(
        DISASSEMBLER, "-disassemble", "-triple=aarch64", "-mattr=+all", input=encoded
    )
    # llvm-mca would charge 100 cycles for a call, whose callee follows here anyway.
    listing = re.sub(r"(?m)^\t(bl|blr|svc)\t.*", "\tb 0", listing)
    lines, regions = iter(re.findall(r"(?m)^\t\w.*\n", listing)), ""
    for window in run.windows:
        code = "".join(next(lines) for _ in window[::4])
        regions += f"# LLVM-MCA-BEGIN\n{code}# LLVM-MCA-END\n"
    options = "-iterations=1 -all-views=false -summary-view -skip-unsupported-instructions=any"
    machine = "-mtriple=aarch64", f"-mcpu={core.pipeline}"
    report = output_of(SIMULATOR, *machine, *options.split(), input=regions)
    found = re.findall(r"Instructions: +(\d+)\nTotal Cycles: +(\d+)", report)
    sampled = sum(int(count) for count, _ in found)
    taken = sum(max(int(time), int(count) / core.width) for count, time in found)
    return run.instructions * taken / sampled


def run_models(core: Core, root: Path, models: list[Path]) -> list[Run]:
    """For each model, qrt's run and then LiteRT's."""
    if not (root / "site/ai_edge_litert").exists():
        wheels = "--only-binary=:all:", "--platform=manylinux_2_27_aarch64", "--python-version=3.11"
        install = "install", "--no-deps", f"--target={root}/site", *wheels, LITERT
        output_of(sys.executable, "-m", "pip", *install)
    with tempfile.TemporaryDirectory() as folder:
        # qemu looks for each file here first. Otherwise the guest would read of the host's CPU.
        overlay = Path(folder)
        for entry in root.iterdir():
            (overlay / entry.name).symlink_to(entry)
        (overlay / "proc").mkdir()
        identity = "CPU implementer : 0x41\nCPU architecture : 8\nCPU variant : 0x0\n"
        identity += f"CPU part : {core.part:#x}\nCPU revision : 0\nFeatures : fp asimd\n"
        processors = (f"processor : {n}\n{identity}\n" for n in range(os.cpu_count() or 1))
        (overlay / "proc/cpuinfo").write_text("".join(processors))
        # If the JIT fails, qrt warns, and NumPy would be measured in its place.
        python = ["-L", overlay, root / "usr/bin/python3.11", "-W", "error::RuntimeWarning"]
        guest = [*python, HERE / "guest.py", "litert", *models]
        paths = {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{root}/site:{PROJECT}"}
        return emulate(core.emulator, guest, {**paths, "OPENBLAS_NUM_THREADS": "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("core", choices=CORES)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--root", type=Path, default=PROJECT / "build/arm64", help="the Arm Python")
    options = parser.parse_args()
    if not (options.root / "ready").exists():
        parser.error(f"{options.root} has no Arm Python: tools/emulate.sh neon unpacks one")
    core, ratios = CORES[options.core], []
    require("gcc", "qemu-aarch64", DISASSEMBLER, SIMULATOR)
    runs = run_models(core, options.root.resolve(), options.models)
    print(f"{'':32}{'million instructions':>22}{'million cycles':>22}")
    print(f"{'':32}" + f"{'qrt':>11}{'XNNPACK':>11}" * 2 + f"{'ratio':>8}")
    for model, ours, theirs in zip(options.models, runs[::2], runs[1::2], strict=True):
        figures = ours.instructions, theirs.instructions, cycles(core, ours), cycles(core, theirs)
        ratios.append(figures[2] / figures[3])
        columns = "".join(f"{figure / 1e6:11.2f}" for figure in figures)
        print(f"{model.stem:32}{columns}{ratios[-1]:8.2f}")
    print(f"{'geometric mean':76}{statistics.geometric_mean(ratios):8.2f}")
