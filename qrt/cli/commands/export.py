"""Export a model as an object file and a header, for a C program or firmware.

It writes NAME.o and NAME.h. The code needs no Python, heap, threads or libm, and its weights
stay in flash. It gives the bytes of `qrt run` under the same numerics.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from qrt.bundle.target import EXPORTED, Target
from qrt.cli import deploying, options, terminal
from qrt.deploy.export import Choices, Export, export
from qrt.deploy.header import fault_text
from qrt.errors import InputError
from qrt.format.files import file_at
from qrt.io.files import check_destination
from qrt.numerics import PROFILES
from qrt.writing import writing

EXAMPLES = """
qrt export model.tflite --name net -o build
qrt export model.tflite --target cortex-m4 --name net -o build
qrt export --list-targets
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, nargs="?", metavar="MODEL")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER")
    parser.add_argument("--name", help="of the two files, and the start of each C name")
    parser.add_argument(
        "--target", default="native", metavar="NAME", help="a processor (default: this one)"
    )
    parser.add_argument("--list-targets", action="store_true", help="list the processors")
    summary = "whose arithmetic to reproduce (default: micro on a microcontroller)"
    parser.add_argument("--numerics", choices=list(PROFILES), help=summary)
    parser.add_argument("--signature", metavar="NAME", help="the entry point, if there are several")
    for option, metavar, summary in (
        ("--shape", "INPUT=SIZES", "an input's name or position, and its sizes: 0=1,128"),
        ("--tensor", "NAME", "a name or an index to give in place of the model's outputs"),
        ("--feedback", "OUTPUT=INPUT", "an output that the next run gets as an input"),
    ):
        parser.add_argument(option, action="append", default=[], metavar=metavar, help=summary)
    summary = "multiplies the capacities that have to be guessed (default: 1)"
    parser.add_argument(
        "--capacity-scale", type=options.positive, default=1, metavar="N", help=summary
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.list_targets:
        _list_targets(as_json=arguments.json)
        return 0
    if not (arguments.model and arguments.name and arguments.output):
        raise InputError("give a model, --name and -o: qrt export model.tflite --name net -o build")
    if arguments.output.exists() and not arguments.output.is_dir():
        raise InputError(f"{arguments.output} is not a folder: -o names the one for both files")
    if arguments.target == "native" and sys.platform != "linux":
        raise InputError("this system's linker takes no ELF object: name a --target to export for")
    target = deploying.target(arguments.target, EXPORTED)
    choices = Choices(
        arguments.numerics,
        arguments.signature,
        deploying.tensors(arguments),
        deploying.feedback(arguments),
        deploying.shapes(arguments),
        arguments.capacity_scale,
    )
    deploying.require_llvm()
    exported = export(arguments.model, target, arguments.name, choices)
    arguments.output.mkdir(parents=True, exist_ok=True)
    paths = [arguments.output / f"{arguments.name}.{suffix}" for suffix in "oh"]
    for path in paths:
        check_destination(path, [file_at(arguments.model)])
    with writing(paths[0]) as object_file, writing(paths[1]) as header_file:
        object_file.write(exported.code.content)
        object_file.flush()  # If the disk is full, the old object must keep its own header.
        header_file.write(exported.header.encode())
    terminal.tell_all(exported.notes, ())
    _report(exported, target, paths, as_json=arguments.json)
    return 0


def _report(exported: Export, target: Target, paths: list[Path], *, as_json: bool) -> None:
    code = exported.code
    flash, ram = code.code_bytes + code.constant_bytes, code.arena_bytes + code.stack_bytes
    if as_json:
        terminal.show_json(
            {
                "object": paths[0],
                "header": paths[1],
                "target": target.name,
                "numerics": exported.numerics,
                "flash_bytes": flash,
                "code_bytes": code.code_bytes,
                "constant_bytes": code.constant_bytes,
                "ram_bytes": ram,
                "arena_bytes": code.arena_bytes,
                "stack_bytes": code.stack_bytes,
                "faults": [*map(fault_text, code.faults)],
            }
        )
        return
    terminal.show(f"{paths[0]}, {paths[1]}: for {target.name}, with {exported.numerics} numerics")
    terminal.show(
        f"flash: {flash:,} bytes, of which {code.code_bytes:,} code "
        f"and {code.constant_bytes:,} constants"
    )
    terminal.show(
        f"RAM: {ram:,} bytes, of which {code.arena_bytes:,} arena "
        f"and at most {code.stack_bytes:,} stack"
    )


def _list_targets(*, as_json: bool) -> None:
    rows = [{"name": x.name, "architecture": x.architecture, "also": x.aliases} for x in EXPORTED]
    if as_json:
        terminal.show_json({"targets": rows})
    else:
        cells = [(x.name, x.architecture, " ".join(x.aliases)) for x in EXPORTED]
        terminal.show_table(["target", "architecture", "also for"], cells)
