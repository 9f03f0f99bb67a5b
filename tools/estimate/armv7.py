"""Count the instructions of a run on 32-bit Arm: from a precompiled file, and on NumPy.

    python -m tools.estimate.armv7 MODEL... [--root FOLDER]

It needs qemu-user, gcc, and the Python that `tools/platforms.sh armv7` unpacks.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tools.estimate import HERE, PROJECT, Run, emulate, output_of, require

EMULATOR = "qemu-arm -cpu cortex-a7"  # a Raspberry Pi 2


def run_model(root: Path, model: Path) -> list[Run]:
    """Its native run, and then NumPy's."""
    libraries = root / "usr/lib/arm-linux-gnueabihf"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.qrtc")
        options = "--target=armv7-a", "--numerics=litert", "--threads=1", "-o", file
        output_of(sys.executable, "-m", "qrt", "compile", model, *options)
        search = os.pathsep.join([str(libraries), str(libraries / "openblas-serial")])
        python = (
            libraries / "ld-linux-armhf.so.3",
            "--library-path",
            search,
            root / "usr/bin/python3",
        )
        # A file that does not serve gives a warning, and NumPy would be counted twice.
        arguments = [*python, "-W", "error::RuntimeWarning", HERE / "guest.py", "numpy", model]
        return emulate(EMULATOR, arguments, {"PYTHONPATH": str(PROJECT), "QRT_COMPILED": str(file)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--root", type=Path, default=PROJECT / "build/platforms/armv7")
    options = parser.parse_args()
    if not (options.root / "ready").exists():
        parser.error(f"{options.root} has no Arm Python: tools/platforms.sh armv7 unpacks one")
    require("gcc", "qemu-arm")
    print(f"{'million instructions':32}{'native':>11}{'NumPy':>11}{'ratio':>8}")
    for model in options.models:
        native, numpy = (run.instructions / 1e6 for run in run_model(options.root.resolve(), model))
        print(f"{model.stem:32}{native:11.2f}{numpy:11.2f}{numpy / native:8.1f}", flush=True)


if __name__ == "__main__":
    main()
